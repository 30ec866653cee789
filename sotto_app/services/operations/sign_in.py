"""Slowing down those who guess passwords, without letting them lock the owner out."""

from datetime import timedelta
from ipaddress import IPv6Address, ip_address, ip_network
from unicodedata import normalize

from django.utils import timezone
from django.utils.crypto import salted_hmac

from sotto_app.models import SignInAttempt

WINDOW = timedelta(minutes=5)
MOST_FOR_ACCOUNT_FROM_SOURCE = 5
MOST_FROM_SOURCE = 20
MOST_FOR_ACCOUNT = 20  # Addresses are cheap, so past this only a known browser may try.


def account_of(username: str) -> str:
    name = normalize("NFKC", username[:1000].strip()).casefold().encode(errors="replace")
    return salted_hmac("sotto sign-in", name, algorithm="sha256").hexdigest()


def source_of(address: str) -> str:
    """Whoever has one IPv6 address has its whole /64."""
    try:
        parsed = ip_address(address)
    except ValueError:
        return "unknown"
    if isinstance(parsed, IPv6Address):
        return str(parsed.ipv4_mapped or ip_network((int(parsed), 64), strict=False))
    return str(parsed)


def may_try(account: str, source: str, is_known: bool = False) -> bool:
    """The attempt is stored before it is counted, so attempts made at once see each other."""
    attempts = SignInAttempt.objects
    attempts.filter(made_at__lt=timezone.now() - WINDOW).delete()
    attempt = attempts.create(account=account, source=source)
    from_source = attempts.filter(source=source)
    if (
        from_source.filter(account=account).count() > MOST_FOR_ACCOUNT_FROM_SOURCE
        or from_source.count() > MOST_FROM_SOURCE
        or (not is_known and attempts.filter(account=account).count() > MOST_FOR_ACCOUNT)
    ):
        attempt.delete()  # A refusal does not lengthen the wait.
        return False
    return True


def succeeded(account: str, source: str) -> None:
    SignInAttempt.objects.filter(account=account, source=source).delete()
