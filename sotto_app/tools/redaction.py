"""Keeping a tool's credentials out of its results, even when its server echoes them."""

import base64
import html
import json
import re
from collections.abc import Collection, Mapping
from urllib.parse import parse_qsl, quote, unquote, urlsplit

MASK = "[redacted]"
# Masking a value such as "2" or "true" would wreck results and protect nothing.
MIN_SECRET_LENGTH = 6

_PUBLIC_HEADERS = {"accept", "accept-language", "content-type", "user-agent"}
_SECRET_NAME = re.compile("key|token|secret|pass|auth|sig|credential|code", re.IGNORECASE)
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+(?=@)")


def find_request_secrets(url: str, headers: Mapping[str, str]) -> set[str]:
    """Return a request's secrets: header values, also without `Bearer`, and URL credentials."""
    values = {v.strip() for name, v in headers.items() if name.lower() not in _PUBLIC_HEADERS}
    secrets = values | {value.partition(" ")[2] for value in values}
    try:
        parts = urlsplit(url)
    except ValueError:  # No request can be made to it, so nothing can echo it.
        return secrets
    if parts.username is not None:
        user, password = unquote(parts.username), unquote(parts.password or "")
        secrets |= {password or user, base64.b64encode(f"{user}:{password}".encode()).decode()}
    return secrets | find_named_secrets(dict(parse_qsl(parts.query)))


def find_named_secrets(values: Mapping[str, str]) -> set[str]:
    """Return the query parameters or environment values whose names suggest a credential."""
    return {value for name, value in values.items() if _SECRET_NAME.search(name)}


def redact(text: str, secrets: Collection[str], *, cut_off: bool = False) -> str:
    """Return `text` with the secrets masked.

    Text that was `cut_off` may end in the first part of a secret, so its end is dropped.
    """
    spellings = {spelling for secret in secrets for spelling in _list_spellings(secret)}
    for spelling in sorted(spellings, key=len, reverse=True):
        text = text.replace(spelling, MASK)
    if cut_off and spellings:
        return text[: -max(map(len, spellings))]
    return text


def redact_error(message: str, secrets: Collection[str]) -> str:
    """Mask the secrets, and the credentials of any URL, as in a database driver's exception."""
    return _URL_CREDENTIALS.sub(MASK, redact(message, secrets))


def _list_spellings(secret: str) -> set[str]:
    """Return the secret as it would appear in plain text, JSON, HTML and URLs."""
    if len(secret) < MIN_SECRET_LENGTH:
        return set()
    in_json = json.dumps(secret)[1:-1]
    in_url = {quote(secret), quote(secret, safe="")}
    return {secret, in_json, in_json.replace("/", r"\/"), html.escape(secret), *in_url}
