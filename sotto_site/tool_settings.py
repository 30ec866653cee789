"""Reading the settings that declare tools, and say where they may be reached."""

import json
import re
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from sotto_app.tools.addresses import AddressPolicy
from sotto_site import environment as env

_EXAMPLE = '{"files": {"command": "mcp-files", "args": ["/srv/docs"], "env": {"LANG": "C"}}}'
_FIELDS = {"command": str, "args": list, "env": dict, "cwd": str}


def networks(name: str) -> list[str]:
    try:
        AddressPolicy.allowing(env.names(name))
    except ValueError as error:
        raise ImproperlyConfigured(f"{name}: {error}") from None
    return env.names(name)


def functions(name: str) -> list[str]:
    """Dotted paths. `module:function`, as uvicorn and entry points write it, means the same."""
    paths = [path.replace(":", ".") for path in env.names(name)]
    for path in paths:
        if "." not in path or not all(map(str.isidentifier, path.split("."))):
            raise ImproperlyConfigured(f"{name}: write '{path}' as module.function.")
    return list(dict.fromkeys(paths))


def commands(name: str) -> dict[str, dict[str, Any]]:
    """The `mcpServers` of other MCP clients. No error quotes a value, which may be a secret."""
    try:
        servers = json.loads(env.text(name, "{}"))
    except ValueError:
        servers = None
    if isinstance(servers, dict):
        servers = servers.get("mcpServers", servers)
    if not isinstance(servers, dict):
        raise ImproperlyConfigured(f"{name} must be JSON such as {_EXAMPLE}.")
    for server, fields in servers.items():
        if fault := _fault(server, fields):
            raise ImproperlyConfigured(f"{name}: {server!r} {fault}.")
        fields.pop("type", None)
    return servers


def _fault(server: str, fields: Any) -> str | None:
    if not re.fullmatch(r"[a-zA-Z0-9_-]{1,32}", server):
        return "needs a name of at most 32 letters, digits, _ and -"
    if not isinstance(fields, dict) or not fields.get("command"):
        return 'needs a "command". A server with a URL is added in the admin'
    for field in fields.keys() - {"type"}:
        if field not in _FIELDS:
            return f"has the unknown field {field!r}. The fields are {', '.join(_FIELDS)}"
        value = fields[field]
        parts = value.values() if isinstance(value, dict) else value
        if not isinstance(value, _FIELDS[field]) or not all(isinstance(p, str) for p in parts):
            return f"has a wrong {field!r}. Write it as in {_EXAMPLE}"
    return None
