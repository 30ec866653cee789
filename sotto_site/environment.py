"""Reading settings from the environment and `.env`. A wrong value is one line that names it."""

import os
import secrets
from collections.abc import Collection
from ipaddress import ip_network
from pathlib import Path
from tempfile import NamedTemporaryFile
from urllib.parse import urlsplit

from django.core.exceptions import ImproperlyConfigured
from dotenv import load_dotenv

try:
    load_dotenv(Path(".env"), encoding="utf-8-sig", interpolate=False)
except (OSError, ValueError) as fault:  # The fault's text may quote the file.
    message = f".env must be a readable UTF-8 file, but gave {type(fault).__name__}."
    raise ImproperlyConfigured(message) from None


def text(name: str, default: str = "") -> str:
    """An empty variable counts as unset, as it does in a copy of `.env.example`."""
    return os.environ.get(name, "").strip() or default


def names(name: str, default: str = "") -> list[str]:
    return text(name, default).replace(",", " ").split()


def hosts(name: str, default: str) -> list[str]:
    for host in names(name):
        if "/" in host or host.count(":") == 1:
            raise ImproperlyConfigured(f"{name} takes names with no scheme or port, not '{host}'.")
    return names(name, default)


def networks(name: str, default: str) -> list[str]:
    try:
        return [str(ip_network(each, strict=False)) for each in names(name, default)]
    except ValueError as error:
        raise ImproperlyConfigured(f"{name}: {error}.") from None


def number(name: str, default: float) -> float:
    if not text(name):
        return default
    try:
        value = float(text(name))
    except ValueError:
        value = 0
    if not 0 < value < float("inf"):
        raise ImproperlyConfigured(f"{name} must be a number above 0, not '{text(name)}'.")
    return value


def count(name: str, default: int) -> int:
    value = number(name, default)
    if value != int(value):
        raise ImproperlyConfigured(f"{name} must be a whole number, not '{text(name)}'.")
    return int(value)


def choice(name: str, choices: Collection[str], default: str = "") -> str:
    value = text(name, default).lower()
    if value and value not in choices:
        raise ImproperlyConfigured(f"{name} must be one of {', '.join(choices)}, not '{value}'.")
    return value


def url(name: str, schemes: Collection[str] = ("http", "https")) -> str:
    """The value is not quoted in the error, since a URL may hold a password."""
    value = text(name)
    try:
        parts = urlsplit(value)
        # A database's URL may name only a file or a socket.
        place = parts.hostname if parts.scheme.startswith("http") else parts.netloc or parts.path
        sound = parts.scheme in schemes and bool(place) and parts.port != 0
    except ValueError:
        sound = False
    if value and not sound:
        starts = " or ".join(f"{scheme}://" for scheme in schemes)
        raise ImproperlyConfigured(f"{name} must be a URL that starts with {starts}.")
    return value


def data_dir() -> Path:
    folder = Path(text("SOTTO_DATA_DIR", ".sotto")).expanduser().resolve()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ImproperlyConfigured(f"SOTTO_DATA_DIR cannot be created: {error}.") from None
    return folder


def generated_secret(file: Path) -> str:
    """The secret in a file, made on first use. Linking lets only one of two first starts win."""
    try:
        if not file.exists():
            with NamedTemporaryFile("w", dir=file.parent) as draft:
                draft.write(secrets.token_urlsafe(48))
                draft.flush()
                os.link(draft.name, file)
    except FileExistsError:
        pass
    except OSError as error:
        raise ImproperlyConfigured(f"SOTTO_DATA_DIR cannot be written to: {error}.") from None
    return file.read_text().strip()
