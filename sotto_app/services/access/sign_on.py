"""From what an identity provider says of a person to their user, teams and roles."""

import re
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from django.conf import settings
from django.contrib.auth.models import Group, User
from django.db import transaction

from sotto_app.core.codec import make_storable
from sotto_app.models import Identity, ProviderGroup, Team


@transaction.atomic
def admit(claims: Mapping[str, Any]) -> User | None:
    """Give a person the teams and roles of their groups, and return their user if they have any.

    The claims must be verified already. Someone who has lost every group loses what they had.
    """
    sent = claims.get(settings.SOTTO_OIDC_GROUPS_CLAIM)
    names = [
        make_storable(str(name)) for name in (sent if isinstance(sent, list) else [sent]) if name
    ]
    mapped = ProviderGroup.objects.filter(name__in=names)
    teams = list(Team.objects.filter(provider_groups__in=mapped))
    roles = list(Group.objects.filter(provider_groups__in=mapped))
    known = {"issuer": claims["iss"], "subject": claims["sub"]}
    if identity := Identity.objects.filter(**known).first():
        user = identity.user
    elif teams or roles:
        user = _find_by_address(claims) or User(username=_choose_username(claims))
        user.email = user.email or _read_verified_address(claims)
        user.set_unusable_password()  # A password would outlast their account at the provider.
        user.save()
        Identity.objects.create(user=user, **known)
    else:
        return None
    user.teams.set(teams)
    user.groups.set(roles)
    user.is_staff = bool(teams or roles)
    user.save(update_fields=["is_staff"])
    return user if user.is_staff and user.is_active else None


def _read_verified_address(claims: Mapping[str, Any]) -> str:
    if claims.get("email_verified") not in (True, "true"):
        return ""
    return make_storable(str(claims.get("email") or ""))[:254]


def _find_by_address(claims: Mapping[str, Any]) -> User | None:
    """Return the local user who has the verified address. A superuser always stays local."""
    address = _read_verified_address(claims)
    # Beyond ASCII, two different addresses can be equal when case is ignored.
    if not address or not address.isascii():
        return None
    found = list(User.objects.filter(email__iexact=address, identity=None, is_superuser=False)[:2])
    return found[0] if len(found) == 1 else None


def _choose_username(claims: Mapping[str, Any]) -> str:
    wanted = claims.get("preferred_username") or _read_verified_address(claims) or claims["sub"]
    name = re.sub(r"[^\w.@+-]", "-", str(wanted))[:130]
    # `sotto resetpassword` makes whoever is called admin a superuser.
    if name.lower() == "admin" or User.objects.filter(username__iexact=name).exists():
        name += "-" + sha256(f"{claims['iss']} {claims['sub']}".encode()).hexdigest()[:8]
    return name
