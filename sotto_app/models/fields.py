"""Column types, encrypted secrets, and the validators that the admin, API and commands share."""

import json
import re
from base64 import urlsafe_b64encode
from hashlib import sha256
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, urlsplit

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import models

from sotto_app.core import codec
from sotto_app.core.errors import RequestError
from sotto_app.core.plan import Profile
from sotto_app.core.providers import override_profile
from sotto_app.core.thinking import read_thinking

if TYPE_CHECKING:
    from cryptography.fernet import MultiFernet


MAX_DOLLARS = 10**9
MAX_PATTERNS = 1000
MAX_TIMEOUT_SECONDS = 86_400

_CREDENTIAL = re.compile(r"key|token|secret|passw|auth|credential|^sig|^code$", re.I)
_ROUTE = re.compile(r"/(chat/completions|responses|embeddings)/?$")
_ESCAPED_NUL = re.compile(r"(?<!\\)(\\\\)*\\u0000")


class JSONTextField(models.Field):
    """JSON in a text column. Its escapes keep what `jsonb` refuses, and keys keep their order."""

    def get_internal_type(self) -> str:
        return "TextField"

    def from_db_value(self, value: str | None, expression: object, connection: object) -> Any:
        if value is None:
            return None
        return codec.loads(value)

    def get_prep_value(self, value: Any) -> str | None:
        if value is None:
            return None
        return codec.dumps(value).decode()

    def value_to_string(self, obj: models.Model) -> Any:
        return self.get_prep_value(self.value_from_object(obj))

    def to_python(self, value: Any) -> Any:
        """Parse a string as JSON, since the column holds only objects and lists."""
        if isinstance(value, str):
            return codec.loads(value)
        return value


def encrypt_secret(secret: str) -> str:
    """Encrypt a secret for storage. Rows hold only this form, so no dump or page can leak it."""
    if not secret:
        return ""
    return _build_cipher().encrypt(secret.encode()).decode()


def decrypt_secret(sealed: str) -> str:
    if not sealed:
        return ""
    from cryptography.fernet import InvalidToken

    try:
        return _build_cipher().decrypt(sealed).decode()
    except InvalidToken:
        raise UnreadableSecret from None


def update_secret(sealed: str, entered: str | None, old_url: str, new_url: str) -> str:
    """Return the encrypted key to store for a server. If `entered` is None, keep the saved key.

    Whoever could change the URL and keep its key could read the key at their own server.
    """
    if entered is not None:
        return encrypt_secret(entered)
    if sealed and _strip_query(old_url) != _strip_query(new_url):
        raise ValidationError(
            "The saved key is not sent to a new URL. Enter it again, or remove it."
        )
    return sealed


def _strip_query(url: str) -> str:
    return url.partition("?")[0].rstrip("/")


class UnreadableSecret(Exception):
    def __str__(self) -> str:
        return (
            "A stored secret was encrypted under another SECRET_KEY. "
            "Add that key to SECRET_KEY_FALLBACKS, or enter the secret again."
        )


def _build_cipher() -> "MultiFernet":
    from cryptography.fernet import Fernet, MultiFernet  # 5 MB, and many store no secret

    secrets = (settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS)
    digests = (sha256(f"sotto secrets {secret!s}".encode()).digest() for secret in secrets)
    return MultiFernet([Fernet(urlsafe_b64encode(digest)) for digest in digests])


def validate_base_url(url: str) -> None:
    """Check an upstream's URL without quoting it in a message, since it may hold a secret."""
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna")
        is_valid = parts.scheme in ("http", "https") and bool(host) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable() or re.search(r"[ #\\]", url):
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
    if not 0.1 <= seconds <= MAX_TIMEOUT_SECONDS:  # Unlike Django's bounds, this refuses NaN.
        raise ValidationError(f"Enter from 0.1 to {MAX_TIMEOUT_SECONDS:,} seconds.")


def validate_dollars(amount: float) -> None:
    if not 0 <= amount <= MAX_DOLLARS:
        raise ValidationError(f"Enter an amount from 0 to {MAX_DOLLARS:,}.")


def validate_line(text: str) -> None:
    if re.search("[\0-\x1f\x7f\ud800-\udfff]", text):
        raise ValidationError("Enter one line of text, without control characters.")


def validate_patterns(patterns: object) -> None:
    if not isinstance(patterns, list) or len(patterns) > MAX_PATTERNS:
        raise ValidationError(f"Give a list of at most {MAX_PATTERNS:,} names.")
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
        override_profile(Profile(), overrides)
    except ValueError as error:
        raise ValidationError(str(error)) from None


def _check_storable(value: object) -> None:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    except ValueError:
        raise ValidationError("NaN and half a surrogate pair cannot be stored.") from None
    if _ESCAPED_NUL.search(text):
        raise ValidationError("NUL cannot be stored.")


def describe_validation_error(error: ValidationError) -> str:
    """Return the errors that `clean_fields` found, on one line."""
    return " ".join(f"{name}: {' '.join(texts)}" for name, texts in error.message_dict.items())
