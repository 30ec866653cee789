"""Django's users and groups in the admin's theme, and the throttled sign-in page."""

import secrets
from collections.abc import Iterable
from datetime import timedelta
from ipaddress import IPv6Address, ip_address, ip_network
from typing import Any
from unicodedata import normalize

from django.conf import settings
from django.contrib import admin
from django.contrib.auth import admin as auth
from django.contrib.auth.models import Group, User
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils import timezone
from django.utils.crypto import salted_hmac
from unfold import forms, widgets
from unfold.admin import ModelAdmin

from sotto_app.models import SignInAttempt

admin.site.unregister([User, Group])


def _leaves_no_superuser(users: Iterable[User]) -> bool:
    """Return whether these are the last superusers who can sign in."""
    able = User.objects.filter(is_superuser=True, is_active=True, is_staff=True)
    return able.exists() and not able.exclude(pk__in=[user.pk for user in users]).exists()


class UserForm(forms.UserChangeForm):
    def clean(self) -> None:
        super().clean()
        for flag in ("is_active", "is_staff", "is_superuser"):
            if self.cleaned_data.get(flag) is False and _leaves_no_superuser([self.instance]):
                self.add_error(flag, "This is the only superuser. Make another one first.")


@admin.register(User)
class UserAdmin(auth.UserAdmin, ModelAdmin):
    """Only a superuser makes another, or touches one's account."""

    form = UserForm
    add_form = forms.UserCreationForm
    change_password_form = forms.AdminPasswordChangeForm
    list_display = ("username", "email", "roles", "is_active", "is_staff", "last_login")
    filter_horizontal = ("user_permissions",)
    add_fieldsets = (
        (None, {"fields": ("username", "password1", "password2", "is_staff", "groups")}),
    )

    def get_queryset(self, request: HttpRequest) -> QuerySet[User]:
        users = super().get_queryset(request).prefetch_related("groups")
        if request.user.is_superuser:
            return users
        return users.filter(is_superuser=False)

    def get_readonly_fields(self, request: HttpRequest, obj: User | None = None) -> list[str]:
        if request.user.is_superuser:
            return ["last_login", "date_joined"]
        return ["last_login", "date_joined", "is_superuser"]

    def get_changeform_initial_data(self, request: HttpRequest) -> dict[str, Any]:
        """Make a new user staff, since an account is only for signing in to the admin."""
        return {"is_staff": True, **super().get_changeform_initial_data(request)}

    def formfield_for_manytomany(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        if db_field.name == "groups":
            kwargs["widget"] = widgets.UnfoldAdminCheckboxSelectMultipleWidget
        return super().formfield_for_manytomany(db_field, request, **kwargs)

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        deleted, counts, lacking, protected = super().get_deleted_objects(objs, request)
        if _leaves_no_superuser(objs):
            protected = ["The only superuser. Make another one first.", *protected]
        return deleted, counts, lacking, protected

    def roles(self, user: User) -> str:
        if user.is_superuser:
            return "Superuser"
        return ", ".join(map(str, user.groups.all()))


@admin.register(Group)
class GroupAdmin(auth.GroupAdmin, ModelAdmin):
    pass


WINDOW = timedelta(minutes=5)
MAX_FOR_ACCOUNT_FROM_SOURCE = 5
MAX_FROM_SOURCE = 20
MAX_FOR_ACCOUNT = 20  # Addresses are cheap, so past this only a known browser may try.

# A browser that has signed in before is counted apart from its address, which a stranger may share.
COOKIE = "sotto_browser"
COOKIE_AGE = timedelta(days=365)


def sign_in(request: HttpRequest) -> HttpResponse:
    """Serve the sign-in page. Guessing is slowed down, but cannot lock the owner out."""
    context = {"has_sign_on": bool(settings.SOTTO_OIDC_ISSUER)}
    if request.method in ("GET", "HEAD"):
        return admin.site.login(request, context)
    account = hash_username(request.POST.get("username", ""))
    browser = request.get_signed_cookie(COOKIE, None, salt=account, max_age=COOKIE_AGE)
    source = browser or group_address(request.META.get("REMOTE_ADDR", ""))
    if not admit_attempt(account, source, is_known=bool(browser)):
        return _render_refusal(request)
    response = admin.site.login(request, context)
    if response.status_code == 302:
        SignInAttempt.objects.filter(account=account, source=source).delete()
        flags = {"max_age": COOKIE_AGE, "secure": True, "httponly": True, "samesite": "Lax"}
        response.set_signed_cookie(COOKIE, secrets.token_hex(16), account, **flags)
    return response


def _render_refusal(request: HttpRequest) -> HttpResponse:
    seconds = WINDOW.seconds
    context = admin.site.each_context(request) | {"minutes": seconds // 60}
    response = render(request, "sotto/too_many_sign_ins.html", context, status=429)
    response["Retry-After"] = seconds
    return response


def hash_username(username: str) -> str:
    name = normalize("NFKC", username[:1000].strip()).casefold().encode(errors="replace")
    return salted_hmac("sotto sign-in", name, algorithm="sha256").hexdigest()


def group_address(address: str) -> str:
    """Return the address, or for IPv6 its /64, since one holder has all of that."""
    try:
        parsed = ip_address(address)
    except ValueError:
        return "unknown"
    if isinstance(parsed, IPv6Address):
        return str(parsed.ipv4_mapped or ip_network((int(parsed), 64), strict=False))
    return str(parsed)


def admit_attempt(account: str, source: str, is_known: bool = False) -> bool:
    """Store an attempt and then count it, so that attempts made at once see each other."""
    attempts = SignInAttempt.objects
    attempts.filter(made_at__lt=timezone.now() - WINDOW).delete()
    attempt = attempts.create(account=account, source=source)
    from_source = attempts.filter(source=source)
    if (
        from_source.filter(account=account).count() > MAX_FOR_ACCOUNT_FROM_SOURCE
        or from_source.count() > MAX_FROM_SOURCE
        or (not is_known and attempts.filter(account=account).count() > MAX_FOR_ACCOUNT)
    ):
        attempt.delete()  # A refusal does not lengthen the wait.
        return False
    return True
