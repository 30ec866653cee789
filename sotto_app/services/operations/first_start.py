"""What `sotto serve` sees to before it listens: an administrator, and a key to call with."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from ipaddress import ip_address

from django.conf import settings
from django.contrib.auth.models import User
from django.contrib.auth.password_validation import validate_password
from django.core.exceptions import ImproperlyConfigured, ValidationError
from django.core.files import locks
from django.db import connection, transaction
from django.utils import timezone

from sotto_app.models import ApiKey
from sotto_app.services.gateway.keys import create_key, digest_of

ADMIN = "admin"
STRONG_KEY_LENGTH = 24
STRONG_PASSWORD_LENGTH = 12
_START_LOCK = 0x536F74746F02


@dataclass(frozen=True, slots=True)
class Credentials:
    """Only what was generated just now, which is the one time that it can be shown."""

    password: str | None
    api_key: str | None


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def refuse_weak_secrets(host: str) -> None:
    if is_loopback(host):
        return
    key, password = settings.SOTTO_API_KEY, settings.SOTTO_ADMIN_PASSWORD
    if key and (len(key) < STRONG_KEY_LENGTH or len(set(key)) < 8):
        raise ImproperlyConfigured(
            f"SOTTO_API_KEY is too weak for a server that listens on {host}. "
            f"Use at least {STRONG_KEY_LENGTH} random characters, or unset it to have one made."
        )
    if password and not _is_strong(password):
        raise ImproperlyConfigured(
            f"SOTTO_ADMIN_PASSWORD is too weak for a server that listens on {host}. Use at least "
            f"{STRONG_PASSWORD_LENGTH} characters, no common ones, or unset it to have one made."
        )


def _is_strong(password: str) -> bool:
    try:
        validate_password(password)
    except ValidationError:
        return False
    return len(password) >= STRONG_PASSWORD_LENGTH and len(set(password)) >= 5


@contextmanager
def one_start_at_a_time() -> Iterator[None]:
    """Servers that start together would each migrate, and each make an administrator."""
    if connection.vendor == "postgresql":
        # Not from the pool, so that closing it frees the lock.
        with connection.wrap_database_errors:
            own = connection.Database.connect(**connection.get_connection_params(), autocommit=True)  # type: ignore[attr-defined]
        with own:
            own.execute("SELECT pg_advisory_lock(%s)", [_START_LOCK])
            yield
    else:
        with (settings.SOTTO_DATA_DIR / "start.lock").open("w") as file:
            locks.lock(file, locks.LOCK_EX)
            yield
    connection.close()


@transaction.atomic
def ensure_access() -> Credentials:
    return Credentials(_ensure_admin(), _ensure_key())


def _ensure_admin() -> str | None:
    given = settings.SOTTO_ADMIN_PASSWORD
    admin = User.objects.filter(username=ADMIN).first()
    if admin is None and (given or not User.objects.filter(is_superuser=True).exists()):
        password = given or secrets.token_urlsafe(15)
        User.objects.create_superuser(ADMIN, password=password)
        return None if given else password
    if admin and given and not admin.check_password(given):
        admin.set_password(given)
        admin.save()
    return None


def _ensure_key() -> str | None:
    """The key from the environment works only for as long as the variable holds it."""
    given = settings.SOTTO_API_KEY
    key = ApiKey.objects.filter(from_environment=True).first()
    if given and not ApiKey.objects.filter(digest=digest_of(given)).exists():
        key = key or ApiKey(name="SOTTO_API_KEY", is_admin=True, from_environment=True)
        key.digest, key.revoked_at = digest_of(given), None
        key.save()
    elif key and key.digest != digest_of(given) and key.revoked_at is None:
        key.digest, key.revoked_at = secrets.token_hex(32), timezone.now()
        key.save()
    if given or ApiKey.objects.filter(from_environment=False, is_admin=True).exists():
        return None
    return create_key("First key", is_admin=True)[1]
