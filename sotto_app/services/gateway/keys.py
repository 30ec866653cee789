"""API keys: making them, and telling who is calling."""

import secrets
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatchcase
from hashlib import sha256
from typing import Any

from django.utils import timezone

from sotto_app.core.errors import RequestError
from sotto_app.models import ApiKey
from sotto_app.services.cache import Cached

PREFIX = "sk-sotto-"


@dataclass(frozen=True, slots=True)
class Allowance:
    counter: str  # unlike the key's id, never the same in two installations that share a Redis
    requests_per_minute: int | None
    tokens_per_minute: int | None
    monthly_budget: float | None

    @classmethod
    def of(cls, key: ApiKey) -> "Allowance | None":
        limits = (key.requests_per_minute, key.tokens_per_minute, key.monthly_budget)
        if all(limit is None for limit in limits):
            return None
        return cls(f"{key.pk}-{key.created_at.timestamp()}", *limits)


@dataclass(frozen=True, slots=True)
class Caller:
    """What a key may do. `Caller()` is Sotto itself, acting for someone in the admin."""

    key_id: int | None = None
    is_admin: bool = False
    expires_at: datetime | None = None
    allowed_models: tuple[str, ...] = ()
    allowed_tools: tuple[str, ...] = ()
    hide_reasoning: bool = False
    allowance: Allowance | None = None
    keeps_text: bool = True

    @classmethod
    def of(cls, key: ApiKey) -> "Caller":
        return cls(
            key.pk,
            key.is_admin,
            key.expires_at,
            tuple(key.allowed_models),
            tuple(key.allowed_tools),
            key.hide_reasoning,
            Allowance.of(key),
            not key.keep_no_text,
        )

    def may_use_model(self, name: str) -> bool:
        return _allows(self.allowed_models, name)

    def may_use_tool(self, name: str) -> bool:
        return _allows(self.allowed_tools, name)


def _allows(patterns: tuple[str, ...], name: str) -> bool:
    return not patterns or any(name == each or fnmatchcase(name, each) for each in patterns)


def digest_of(secret: str) -> str:
    return sha256(secret.encode(errors="replace")).hexdigest()


def _load() -> dict[str, Caller]:
    return {key.digest: Caller.of(key) for key in ApiKey.objects.filter(revoked_at=None)}


keyring = Cached(_load, "keys")


def identify(callers: dict[str, Caller], authorization: str) -> Caller:
    scheme, _, secret = authorization.strip().partition(" ")
    if scheme.lower() != "bearer" or not secret:
        raise _refused("No API key was sent. Send one as 'Authorization: Bearer KEY'.")
    caller = callers.get(digest_of(secret.strip()))
    if caller is None:
        raise _refused("This API key is wrong, or has been revoked.")
    if caller.expires_at and caller.expires_at <= timezone.now():
        raise _refused("This API key has expired.")
    return caller


def _refused(message: str) -> RequestError:
    return RequestError(message, 401, code="invalid_api_key")


def create_key(name: str, **fields: Any) -> tuple[ApiKey, str]:
    """The stored key, and its secret, which cannot be had again."""
    key = ApiKey(name=name, **fields)
    return key, issue(key)


def issue(key: ApiKey) -> str:
    """Store a new key, and return its secret."""
    secret = PREFIX + secrets.token_hex(24)
    key.prefix, key.digest = secret[: len(PREFIX) + 4], digest_of(secret)
    key.save()
    return secret


def revoke(key: ApiKey) -> None:
    if key.revoked_at is None:
        key.revoked_at = timezone.now()
        key.save(update_fields=["revoked_at"])


def save_changes(key: ApiKey) -> None:
    """An edit that began before the key was revoked must not bring it back."""
    fields = (field for field in ApiKey._meta.concrete_fields if not field.primary_key)
    key.save(update_fields={field.name for field in fields} - {"revoked_at", "digest"})
