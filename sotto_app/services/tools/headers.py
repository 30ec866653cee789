"""The rules for entering secret headers, in the admin and the API alike."""

import re

from django.core.exceptions import ValidationError

from sotto_app.models.tools import Addressed

_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SET_BY_SOTTO = {"content-length", "content-type", "host", "idempotency-key", "transfer-encoding"}


def checked_headers(given: list[tuple[str, str]]) -> dict[str, str]:
    """No message quotes what was typed, since a slip can put the secret in a name's place."""
    headers = {name.strip(): value.strip() for name, value in given}
    names = {name.lower() for name in headers}
    if not all(map(_NAME.fullmatch, headers)):
        raise ValidationError("A header's name may hold only letters, digits and hyphens.")
    if not all(value and value.isascii() and value.isprintable() for value in headers.values()):
        raise ValidationError("Each header needs a value, of ASCII characters on one line.")
    if len(names) < len(given):
        raise ValidationError("A header is given twice.")
    if own := names & _SET_BY_SOTTO:
        raise ValidationError(f"Sotto sets {min(own).title()} itself. Leave it out.")
    return headers


def check_kept_headers(saved: Addressed, url: str) -> None:
    """Whoever could repoint a URL and keep its headers could read them at their own server."""
    if saved.sealed_headers and url != saved.url:
        raise ValidationError(
            "The saved headers are not sent to a new URL. Enter them again, or remove them."
        )
