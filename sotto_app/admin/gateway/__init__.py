"""What an operator sets up: upstreams, models, API keys, users and teams."""

from sotto_app.admin.gateway import audit, keys, models, sign_on, teams, users  # noqa: F401
