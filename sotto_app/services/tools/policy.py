"""Where this installation's tools and webhooks may be reached."""

from functools import cache

from django.conf import settings

from sotto_app.services.operations.first_start import is_loopback
from sotto_app.tools.addresses import AddressPolicy

_is_loopback = cache(is_loopback)


def listens_on_loopback() -> bool:
    """Known only to the web process, so a run records it for whichever worker takes it up."""
    return _is_loopback(settings.SOTTO_HOST)


def address_policy(loopback: bool) -> AddressPolicy:
    """`loopback` is a run's `loopback_only`, or `listens_on_loopback()` outside of a run."""
    return AddressPolicy.allowing(settings.SOTTO_ALLOWED_NETWORKS, loopback=loopback)
