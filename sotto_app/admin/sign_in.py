"""The admin's sign-in page, throttled."""

import secrets
from datetime import timedelta

from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from sotto_app.services.operations import sign_in

# A browser that has signed in before is counted apart from its address, which a stranger may share.
COOKIE = "sotto_browser"
COOKIE_AGE = timedelta(days=365)


def throttled_sign_in(request: HttpRequest) -> HttpResponse:
    if request.method in ("GET", "HEAD"):
        return admin.site.login(request)
    account = sign_in.account_of(request.POST.get("username", ""))
    browser = request.get_signed_cookie(COOKIE, None, salt=account, max_age=COOKIE_AGE)
    source = browser or sign_in.source_of(request.META.get("REMOTE_ADDR", ""))
    if not sign_in.may_try(account, source, is_known=bool(browser)):
        return _too_many(request)
    response = admin.site.login(request)
    if response.status_code == 302:
        sign_in.succeeded(account, source)
        flags = {"max_age": COOKIE_AGE, "secure": True, "httponly": True, "samesite": "Lax"}
        response.set_signed_cookie(COOKIE, secrets.token_hex(16), account, **flags)
    return response


def _too_many(request: HttpRequest) -> HttpResponse:
    seconds = sign_in.WINDOW.seconds
    context = admin.site.each_context(request) | {"minutes": seconds // 60}
    response = render(request, "sotto/too_many_sign_ins.html", context, status=429)
    response["Retry-After"] = seconds
    return response
