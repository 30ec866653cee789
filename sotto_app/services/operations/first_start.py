"""Setting up an installation: an administrator and a first API key."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from django.conf import settings
from django.contrib.auth.models import User
from django.contrib.auth.password_validation import validate_password
from django.core.exceptions import ImproperlyConfigured, ValidationError
from django.core.files import locks
from django.db import connection, transaction
from django.utils import timezone

from sotto_app.models import ApiKey
from sotto_app.services.access.keys import create_key, hash_secret
from sotto_app.services.platform.process import is_loopback

logger = logging.getLogger(__name__)

ADMIN = "admin"
STRONG_KEY_LENGTH = 24
STRONG_PASSWORD_LENGTH = 12
_START_LOCK = 0x536F74746F02


@dataclass(frozen=True, slots=True)
class Credentials:
    """The secrets generated just now. They cannot be shown again."""

    password: str | None
    api_key: str | None


def refuse_weak_secrets(host: str) -> None:
    """Stop a server with a weak key or password if others can reach it, also through a proxy."""
    if is_loopback(host) and not settings.SOTTO_HAS_PUBLIC_NAME:
        return
    reach = "has a name in ALLOWED_HOSTS" if is_loopback(host) else f"listens on {host}"
    key, password = settings.SOTTO_API_KEY, settings.SOTTO_ADMIN_PASSWORD
    if key and (len(key) < STRONG_KEY_LENGTH or len(set(key)) < 8):
        raise ImproperlyConfigured(
            f"SOTTO_API_KEY is too weak for a server that {reach}. "
            f"Use at least {STRONG_KEY_LENGTH} random characters, or unset it to have one made."
        )
    if password and not _is_strong(password):
        raise ImproperlyConfigured(
            f"SOTTO_ADMIN_PASSWORD is too weak for a server that {reach}. Use at least "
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
    """Hold a lock, so that servers starting together do not each migrate and create users."""
    if connection.vendor == "postgresql":
        # A transaction on a connection of its own holds the lock. A session's lock would outlive
        # this process behind PgBouncer, which keeps the session open.
        with connection.wrap_database_errors:
            own = connection.Database.connect(**connection.get_connection_params())  # type: ignore[attr-defined]
        with own:
            own.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
            own.execute("SELECT pg_advisory_xact_lock(%s)", [_START_LOCK])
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
    """Create the administrator if there is none, and return the password if it was generated."""
    given = settings.SOTTO_ADMIN_PASSWORD
    admin = User.objects.filter(username=ADMIN).first()
    if admin is None and not User.objects.filter(is_superuser=True).exists():
        return reset_admin_password()
    if admin and given and not admin.check_password(given):
        logger.warning(
            "The password of admin is not SOTTO_ADMIN_PASSWORD, which sets only the first one. "
            "To make it so, run `sotto resetpassword`."
        )
    return None


def reset_admin_password() -> str | None:
    """Give `admin` SOTTO_ADMIN_PASSWORD, or else a new password, which is then returned.

    The user is created, or made an active superuser again, so that an operator can always get in.
    """
    given = settings.SOTTO_ADMIN_PASSWORD
    password = given or secrets.token_urlsafe(15)
    admin = User.objects.filter(username=ADMIN).first() or User(username=ADMIN)
    admin.is_active = admin.is_staff = admin.is_superuser = True
    admin.set_password(password)
    admin.save()
    return None if given else password


def _ensure_key() -> str | None:
    """Make SOTTO_API_KEY work while it is set. Otherwise create a first key, and return it."""
    given = settings.SOTTO_API_KEY
    key = ApiKey.objects.filter(from_environment=True).first()
    if given and not ApiKey.objects.filter(digest=hash_secret(given)).exists():
        key = key or ApiKey(name="SOTTO_API_KEY", is_admin=True, from_environment=True)
        key.digest, key.revoked_at = hash_secret(given), None
        key.save()
    elif key and key.digest != hash_secret(given) and key.revoked_at is None:
        key.digest, key.revoked_at = secrets.token_hex(32), timezone.now()
        key.save()
    if given or ApiKey.objects.filter(from_environment=False, is_admin=True).exists():
        return None
    return create_key("First key", is_admin=True)[1]
