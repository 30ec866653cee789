"""The Django project: settings, routes and entry points."""
