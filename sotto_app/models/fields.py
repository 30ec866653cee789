"""Columns for text that a database would refuse, and for secrets."""

import re
from base64 import urlsafe_b64encode
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.db import models

from sotto_app.runtime import codec

if TYPE_CHECKING:
    from cryptography.fernet import MultiFernet

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def storable(text: str) -> str:
    """For a plain column or a page: NUL and half a surrogate pair become U+FFFD."""
    return _UNSTORABLE.sub("\ufffd", text)


class JSONTextField(models.Field):
    """JSON in a text column. Its escapes keep what `jsonb` refuses, and keys keep their order."""

    def get_internal_type(self) -> str:
        return "TextField"

    def from_db_value(self, value: str | None, expression: object, connection: object) -> Any:
        return None if value is None else codec.loads(value)

    def get_prep_value(self, value: Any) -> str | None:
        return None if value is None else codec.dumps(value).decode()

    def value_to_string(self, obj: models.Model) -> Any:
        return self.get_prep_value(self.value_from_object(obj))

    def to_python(self, value: Any) -> Any:
        """The column holds only objects and lists, so a string is one of them, serialised."""
        return codec.loads(value) if isinstance(value, str) else value


def seal(secret: str) -> str:
    """Encrypt a secret for storage. Rows hold only this form, so no dump or page can leak it."""
    return _cipher().encrypt(secret.encode()).decode() if secret else ""


def unseal(sealed: str) -> str:
    if not sealed:
        return ""
    from cryptography.fernet import InvalidToken

    try:
        return _cipher().decrypt(sealed).decode()
    except InvalidToken:
        raise UnreadableSecret from None


class UnreadableSecret(Exception):
    def __str__(self) -> str:
        return (
            "A stored secret was encrypted under another SECRET_KEY. "
            "Add that key to SECRET_KEY_FALLBACKS, or enter the secret again."
        )


def _cipher() -> "MultiFernet":
    from cryptography.fernet import Fernet, MultiFernet  # 5 MB, and many store no secret

    secrets = (settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS)
    digests = (sha256(f"sotto secrets {secret!s}".encode()).digest() for secret in secrets)
    return MultiFernet([Fernet(urlsafe_b64encode(digest)) for digest in digests])
