"""What an upstream, a model and a key may hold, in the admin, the API and commands alike."""

import json
import re
from urllib.parse import parse_qsl, urlsplit

from django.conf import settings
from django.core.exceptions import ValidationError

from sotto_app.core.errors import RequestError
from sotto_app.core.profiles import Profile
from sotto_app.core.thinking import read_thinking

MOST_DOLLARS = 10**9
MOST_PATTERNS = 1000
LONGEST_TIMEOUT = 86_400

_CREDENTIAL = re.compile(r"key|token|secret|passw|auth|credential|^sig|^code$", re.I)
_ROUTE = re.compile(r"/(chat/completions|responses|embeddings)/?$")
_ESCAPED_NUL = re.compile(r"(?<!\\)(\\\\)*\\u0000")


def validate_base_url(url: str) -> None:
    """No message quotes the URL, since it may hold a secret."""
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna")
        is_sound = parts.scheme in ("http", "https") and host and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound or not url.isprintable() or re.search(r"[ #\\]", url):
        raise ValidationError("Enter a URL such as https://api.openai.com/v1.")
    names = [name for name, _ in parse_qsl(parts.query)]
    if "@" in parts.netloc or any(map(_CREDENTIAL.search, names)):
        raise ValidationError("Keep credentials out of the URL. Enter the key as the API key.")
    if route := _ROUTE.search(parts.path):
        raise ValidationError(f"Leave /{route[1]} off the URL. Sotto adds it.")


def validate_upstream_key(key: str) -> None:
    if not re.fullmatch(r"[!-~]{0,8192}", key):
        raise ValidationError("A key is one line of ASCII without spaces. Leave out 'Bearer'.")


def validate_timeout(seconds: float) -> None:
    if not 0.1 <= seconds <= LONGEST_TIMEOUT:  # Unlike Django's bounds, this refuses NaN.
        raise ValidationError(f"Enter from 0.1 to {LONGEST_TIMEOUT:,} seconds.")


def validate_dollars(amount: float) -> None:
    if not 0 <= amount <= MOST_DOLLARS:
        raise ValidationError(f"Enter an amount from 0 to {MOST_DOLLARS:,}.")


def validate_line(text: str) -> None:
    if re.search("[\0-\x1f\x7f\ud800-\udfff]", text):
        raise ValidationError("Enter one line of text, without control characters.")


def validate_patterns(patterns: object) -> None:
    if not isinstance(patterns, list) or len(patterns) > MOST_PATTERNS:
        raise ValidationError(f"Give a list of at most {MOST_PATTERNS:,} names.")
    if not all(type(each) is str and each.isprintable() and each.strip() for each in patterns):
        raise ValidationError("Each name must be one line of text.")


def validate_thinking(defaults: object) -> None:
    if not isinstance(defaults, dict):
        raise ValidationError('Give an object, such as {"effort": "low"}.')
    _check_storable(defaults)
    try:
        read_thinking(defaults, settings.SOTTO_MAX_TOOL_ROUNDS)
    except RequestError as error:
        raise ValidationError(str(error)) from None


def validate_profile(overrides: object) -> None:
    if not isinstance(overrides, dict):
        raise ValidationError('Give an object, such as {"refused": ["seed"]}.')
    _check_storable(overrides)
    try:
        Profile().overridden(overrides)
    except ValueError as error:
        raise ValidationError(str(error)) from None


def _check_storable(value: object) -> None:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    except ValueError:
        raise ValidationError("NaN and half a surrogate pair cannot be stored.") from None
    if _ESCAPED_NUL.search(text):
        raise ValidationError("NUL cannot be stored.")


def faults_in(error: ValidationError) -> str:
    """What `clean_fields` found, on one line."""
    return " ".join(f"{name}: {' '.join(texts)}" for name, texts in error.message_dict.items())
