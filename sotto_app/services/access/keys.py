"""API keys: creating and revoking them, and identifying the caller."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatchcase
from hashlib import sha256
from typing import Any

from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.db.models import Q, QuerySet
from django.utils import timezone

from sotto_app.core.errors import RequestError
from sotto_app.models import ApiKey, Team
from sotto_app.models.keys import match_suspended
from sotto_app.services.platform.cache import Cached, invalidate

PREFIX = "sk-sotto-"

Teams = tuple[int | None, ...]  # None stands for the things of no team. Empty means all teams.


@dataclass(frozen=True, slots=True)
class KeyLimits:
    counter: str  # unlike the key's id, never the same in two installations that share a Redis
    requests_per_minute: int | None
    tokens_per_minute: int | None
    has_budget: bool

    @classmethod
    def from_key(cls, key: ApiKey) -> "KeyLimits | None":
        rates = (key.requests_per_minute, key.tokens_per_minute)
        if not any(rates) and not has_budget(key):
            return None
        return cls(f"{key.pk}-{key.created_at.timestamp()}", *rates, has_budget(key))


def has_budget(key: ApiKey) -> bool:
    if key.team and key.team.monthly_budget is not None:
        return True
    return key.monthly_budget is not None


@dataclass(frozen=True, slots=True)
class Caller:
    """What a key, or a person in the admin, may do. `Caller()` is Sotto itself."""

    key_id: int | None = None
    is_admin: bool = False
    expires_at: datetime | None = None
    allowed_models: tuple[str, ...] = ()
    allowed_tools: tuple[str, ...] = ()
    hide_reasoning: bool = False
    limits: KeyLimits | None = None
    keeps_text: bool = True
    team_id: int | None = None  # the team that its new runs belong to
    team_models: tuple[str, ...] = ()
    user_id: int | None = None  # the person, or the key's owner
    teams: Teams = ()  # whose things it may use
    skill_matching: bool = True
    masks_text: bool = False

    @classmethod
    def from_key(cls, key: ApiKey) -> "Caller":
        return cls(
            key.pk,
            key.is_admin,
            key.expires_at,
            tuple(key.allowed_models),
            tuple(key.allowed_tools),
            key.hide_reasoning,
            KeyLimits.from_key(key),
            not key.keep_no_text,
            key.team_id,
            tuple(key.team.allowed_models) if key.team else (),
            key.owner_id,
            () if key.is_admin else (key.team_id,),
            skill_matching=key.skill_matching,
            masks_text=key.mask_personal_data or bool(key.team and key.team.mask_personal_data),
        )

    def may_use_model(self, name: str) -> bool:
        if self.team_models and not matches(self.team_models, name):
            return False
        return not self.allowed_models or matches(self.allowed_models, name)

    def may_use_tool(self, name: str) -> bool:
        """Return whether the key is granted a tool. An administrator's empty list grants all."""
        if not self.allowed_tools:
            return self.is_admin or self.key_id is None
        return matches(self.allowed_tools, name)


def matches(patterns: Iterable[str], name: str) -> bool:
    return any(name == each or fnmatchcase(name, each) for each in patterns)


def hash_secret(secret: str) -> str:
    return sha256(secret.encode(errors="replace")).hexdigest()


def _load_callers() -> dict[str, Caller]:
    keys = ApiKey.objects.exclude(pk__in=_list_stopped()).select_related("team")
    return {key.digest: Caller.from_key(key) for key in keys}


def _load_revoked() -> frozenset[int]:
    return frozenset(_list_stopped().values_list("pk", flat=True))


def _list_stopped() -> QuerySet[ApiKey]:
    return ApiKey.objects.filter(Q(revoked_at__isnull=False) | match_suspended())


def check_owner(team: Team | None, owner: User | None) -> None:
    """Raise ValidationError for a team and an owner with which a key would not work."""
    if team and owner and not team.members.contains(owner):
        raise ValidationError({"owner": f"{owner} is not a member of {team}."})


def expire_owned_keys(update_fields: frozenset[str] | None = None, **details: Any) -> None:
    """Receive a user's `post_save`, since the user may have been deactivated."""
    if update_fields is None or "is_active" in update_fields:
        invalidate(ApiKey.cache_topic)


active_keys = Cached(_load_callers, "keys")
revoked_keys = Cached(_load_revoked, "keys")


def authenticate(callers: dict[str, Caller], authorization: str) -> Caller:
    scheme, _, secret = authorization.strip().partition(" ")
    if scheme.lower() != "bearer" or not secret:
        raise _make_key_error("No API key was sent. Send one as 'Authorization: Bearer KEY'.")
    caller = callers.get(hash_secret(secret.strip()))
    if caller is None:
        raise _make_key_error("This API key is wrong, or has been revoked or suspended.")
    if caller.expires_at and caller.expires_at <= timezone.now():
        raise _make_key_error("This API key has expired.")
    return caller


def _make_key_error(message: str) -> RequestError:
    return RequestError(message, 401, code="invalid_api_key")


def create_key(name: str, **fields: Any) -> tuple[ApiKey, str]:
    """Store a new key, and return it with its secret, which cannot be read again."""
    key = ApiKey(name=name, **fields)
    return key, issue_secret(key)


def issue_secret(key: ApiKey) -> str:
    """Store a new key, and return its secret."""
    secret = PREFIX + secrets.token_hex(24)
    key.prefix, key.digest = secret[: len(PREFIX) + 4], hash_secret(secret)
    key.save()
    return secret


def issue_catalog_path(key: ApiKey) -> str:
    """Give a key a new private address for the catalogue, and return the address's path."""
    token = secrets.token_hex(24)
    key.catalog_digest = hash_secret(token)
    key.save(update_fields=["catalog_digest"])
    return f"/catalog/{token}"


def withdraw_catalog_path(key: ApiKey) -> None:
    key.catalog_digest = ""
    key.save(update_fields=["catalog_digest"])


def authenticate_catalog(token: str) -> Caller:
    """Return the caller whose private address this is. It stops working with its key."""
    key = ApiKey.objects.filter(catalog_digest=hash_secret(token)).first()
    if key and key.status == "active" and (caller := active_keys.now().get(key.digest)):
        return caller
    raise RequestError("This address is wrong, or has been withdrawn.", 404)


def revoke(key: ApiKey) -> None:
    if key.revoked_at is None:
        key.revoked_at = timezone.now()
        key.save(update_fields=["revoked_at"])


def save_changes(key: ApiKey) -> None:
    """Save an edited key, without undoing a revocation made since the edit began."""
    fields = (field for field in ApiKey._meta.concrete_fields if not field.primary_key)
    key.save(
        update_fields={field.name for field in fields} - {"revoked_at", "digest", "catalog_digest"}
    )
