"""What an operator sets up: upstreams, models, API keys and people."""

from sotto_app.admin.gateway import keys, models, people, upstreams  # noqa: F401
