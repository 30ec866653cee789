"""The reader of environment variables and `.env`, and the types that settings.py gives them.

Each `parse_` function is a django-environ cast. Its ValueError completes a sentence that begins
with the variable's name. The library's own casts are too lenient: its `float` reads "1e3" as 13.
"""

import json
import os
import re
import secrets
from collections.abc import Collection
from contextlib import suppress
from ipaddress import ip_network
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any
from urllib.parse import urlsplit

import environ
from django.core.exceptions import ImproperlyConfigured
from dotenv import load_dotenv

from sotto_app.tools.addresses import AddressPolicy

_MCP_EXAMPLE = '{"files": {"command": "mcp-files", "args": ["/srv/docs"], "env": {"LANG": "C"}}}'
_MCP_FIELDS = {"command": str, "args": list, "env": dict, "cwd": str}


class Environment(environ.Env):
    """The process's variables, then those in `.env`. An empty value counts as unset."""

    def __init__(self) -> None:
        super().__init__()
        # django-environ's own file reader mishandles `A = 1` and trailing comments, and logs the
        # lines that it cannot read, secrets included.
        try:
            load_dotenv(Path(".env"), encoding="utf-8-sig", interpolate=False)
        except (OSError, ValueError) as error:  # The error's text may quote the file.
            message = f".env must be a readable UTF-8 file, but gave {type(error).__name__}."
            raise ImproperlyConfigured(message) from None
        # Unescaped, a password that begins with `$` would be read as another variable's name.
        self.escape_proxy = True
        self.ENVIRON = {
            name: value.strip().replace("$", r"\$")
            for name, value in os.environ.items()
            if value.strip()
        }

    def get_value(self, var: str, *args: Any, **kwargs: Any) -> Any:
        """Return a variable's value, or raise ImproperlyConfigured with one line that names it."""
        try:
            return super().get_value(var, *args, **kwargs)
        except ValueError as error:
            raise ImproperlyConfigured(f"{var} {error}") from None


def parse_positive_number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = 0
    if not 0 < number < float("inf"):
        raise ValueError(f"must be a number above 0, not {text!r}.")
    return number


def parse_count(text: str) -> int:
    """Parse a whole number above 0, which may be written as 1e6 or 1_000."""
    number = parse_positive_number(text)
    if not number.is_integer():
        raise ValueError(f"must be a whole number, not {text!r}.")
    return int(number)


def parse_choice(choices: Collection[str], text: str) -> str:
    """Return the text in lower case, if it is among the choices."""
    choice = text.lower()
    if choice not in choices:
        raise ValueError(f"must be one of {', '.join(choices)}, not {choice!r}.")
    return choice


def parse_url(text: str, schemes: Collection[str] = ("http", "https")) -> str:
    """Return the URL if it is valid. The error does not quote it, since it may hold a password."""
    if not _is_url(text, schemes):
        starts = " or ".join(f"{scheme}://" for scheme in schemes)
        raise ValueError(f"must be a URL that starts with {starts}.")
    return text


def _is_url(text: str, schemes: Collection[str]) -> bool:
    try:
        parts = urlsplit(text)
        if parts.scheme not in schemes or parts.port == 0:
            return False
    except ValueError:
        return False
    if parts.scheme.startswith("http"):
        return bool(parts.hostname)
    return bool(parts.netloc or parts.path)  # A database's URL may name only a file or a socket.


def parse_webhook_secret(text: str) -> str:
    if not re.fullmatch(r"whsec_([A-Za-z0-9+/]{4}){8,}([A-Za-z0-9+/]{2}[A-Za-z0-9+/=]=)?", text):
        raise ValueError("must be whsec_ followed by the output of `openssl rand -base64 32`.")
    return text


def parse_list(text: str) -> list[str]:
    """Split the text at commas and white space."""
    return text.replace(",", " ").split()


def parse_hosts(text: str) -> list[str]:
    hosts = parse_list(text)
    for host in hosts:
        if "/" in host or host.count(":") == 1:
            raise ValueError(f"takes names with no scheme or port, not {host!r}.")
    return hosts


def parse_networks(text: str) -> list[str]:
    """Return a list of IP addresses and networks, each in CIDR form."""
    try:
        return [str(ip_network(entry, strict=False)) for entry in parse_list(text)]
    except ValueError as error:
        raise ValueError(f"is wrong: {error}.") from None


def parse_tool_addresses(text: str) -> list[str]:
    """Return a list of the private hosts and networks that tools may reach."""
    addresses = parse_list(text)
    try:
        AddressPolicy.allowing(addresses)
    except ValueError as error:
        raise ValueError(f"is wrong: {error}") from None
    return addresses


def parse_function_paths(text: str) -> list[str]:
    """Return a list of dotted paths. `module:function`, as uvicorn writes it, means the same."""
    paths = parse_list(text.replace(":", "."))
    for path in paths:
        if "." not in path or not all(part.isidentifier() for part in path.split(".")):
            raise ValueError(f"is wrong: write {path!r} as module.function.")
    return list(dict.fromkeys(paths))


def parse_mcp_servers(text: str) -> dict[str, dict[str, Any]]:
    """Parse the `mcpServers` JSON of other MCP clients into each server's command, by name.

    No error quotes a value, which may be a secret.
    """
    try:
        servers = json.loads(text)
    except ValueError:
        servers = None
    if isinstance(servers, dict):
        servers = servers.get("mcpServers", servers)
    if not isinstance(servers, dict):
        raise ValueError(f"must be JSON such as {_MCP_EXAMPLE}.")
    for name, fields in servers.items():
        if mistake := _find_mcp_server_mistake(name, fields):
            raise ValueError(f"is wrong: {name!r} {mistake}.")
        fields.pop("type", None)
    return servers


def _find_mcp_server_mistake(name: str, fields: Any) -> str | None:
    if not re.fullmatch(r"[a-zA-Z0-9_-]{1,32}", name):
        return "needs a name of at most 32 letters, digits, _ and -"
    if not isinstance(fields, dict) or not fields.get("command"):
        return 'needs a "command". A server with a URL is added in the admin'
    for field in fields.keys() - {"type"}:
        if field not in _MCP_FIELDS:
            return f"has the unknown field {field!r}. The fields are {', '.join(_MCP_FIELDS)}"
        value = fields[field]
        parts = value.values() if isinstance(value, dict) else value
        if not isinstance(value, _MCP_FIELDS[field]) or not all(isinstance(p, str) for p in parts):
            return f"has a wrong {field!r}. Write it as in {_MCP_EXAMPLE}"
    return None


def create_data_dir(path: str) -> Path:
    """Create the data folder if it is missing, and return its absolute path."""
    folder = Path(path).expanduser().resolve()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ImproperlyConfigured(f"SOTTO_DATA_DIR cannot be created: {error}.") from None
    return folder


def create_private_database(name: str | Path) -> None:
    """Create a missing SQLite file for its owner alone. SQLite's other files copy its mode."""
    if not str(name).startswith((":memory:", "file:")):
        with suppress(OSError):  # It exists, or else opening it will report what is wrong.
            Path(name).touch(0o600, exist_ok=False)


def read_or_create_secret(file: Path) -> str:
    """Return the secret in a file, after generating the file if it is missing."""
    try:
        if not file.exists():
            with NamedTemporaryFile("w", dir=file.parent) as draft:
                draft.write(secrets.token_urlsafe(48))
                draft.flush()
                os.link(draft.name, file)  # Linking lets only one of two first starts win.
    except FileExistsError:
        pass
    except OSError as error:
        raise ImproperlyConfigured(f"SOTTO_DATA_DIR cannot be written to: {error}.") from None
    return file.read_text().strip()
