"""Use cases over the models, shared by the API, the admin, tasks and commands."""
