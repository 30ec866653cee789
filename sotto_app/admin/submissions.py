"""Makes every form of the admin act once, however often it is sent.

Django masks the CSRF token afresh for each page, so the same token with the same fields is the same
submission. A repeat gets the reply of the first, which after a double click nobody has seen.
"""

import asyncio
from base64 import urlsafe_b64encode
from collections.abc import Awaitable, Callable
from datetime import timedelta
from hashlib import sha256
from typing import TYPE_CHECKING

from asgiref.sync import markcoroutinefunction, sync_to_async
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.http.response import HttpResponseBase
from django.middleware.csrf import CSRF_TOKEN_LENGTH
from django.utils import timezone

from sotto_app.admin.pages import render_problem
from sotto_app.core import codec
from sotto_app.models import FormSubmission
from sotto_app.services.platform.database import OUTAGE_ERRORS

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

LIFETIME = timedelta(days=1)
MAX_WAIT = timedelta(minutes=2)
POLL_SECONDS = 0.1


class SubmitOnce:
    """Middleware. A page's script that may repeat a request opts out with `X-Requested-With`."""

    sync_capable = False
    async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Awaitable[HttpResponseBase]]) -> None:
        self.get_response = get_response
        markcoroutinefunction(self)

    async def __call__(self, request: HttpRequest) -> HttpResponseBase:
        is_form = request.method == "POST" and "X-Requested-With" not in request.headers
        if not is_form or not request.path_info.startswith("/admin/"):
            return await self.get_response(request)
        # A second click drops the first connection, which would cancel its view half way.
        work = asyncio.ensure_future(self._submit(request))
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            await work
            raise

    async def _submit(self, request: HttpRequest) -> HttpResponseBase:
        try:
            digest = await sync_to_async(_hash_form)(request)
            repeat = await _claim(request, digest) if digest else None
        except OUTAGE_ERRORS:
            message = "Sotto's database is unavailable. Try again in a moment."
            return HttpResponse(message, "text/plain; charset=utf-8", status=503)
        if repeat is not None:
            return repeat
        response = await self.get_response(request)
        if digest:
            await sync_to_async(_record_reply)(digest, response)
        return response


def _hash_form(request: HttpRequest) -> bytes | None:
    """Return what identifies the submission, or None if it came from no page of the admin."""
    if not request.user.is_staff:
        return None
    if len(request.POST.get("csrfmiddlewaretoken", "")) != CSRF_TOKEN_LENGTH:
        return None
    form = [request.user.pk, request.get_full_path(), list(request.POST.lists())]
    hashed = sha256(codec.dumps(form))
    for name, uploads in request.FILES.lists():
        for upload in uploads:
            hashed.update(codec.dumps([name, upload.name, upload.size]))
            for chunk in upload.chunks():
                hashed.update(chunk)
            upload.seek(0)
    return hashed.digest()


async def _claim(request: HttpRequest, digest: bytes) -> HttpResponse | None:
    """Claim the submission and return None, or return the reply to a repeat."""
    await FormSubmission.objects.filter(created_at__lt=timezone.now() - LIFETIME).adelete()
    while True:
        first, is_new = await FormSubmission.objects.aget_or_create(id=_compute_id(digest))
        if is_new:
            return None
        if first.sealed_reply:
            return _replay(request, _build_cipher(digest).decrypt(first.sealed_reply))
        if timezone.now() > first.created_at + MAX_WAIT:
            return await sync_to_async(_explain_unknown_outcome)(request)
        await asyncio.sleep(POLL_SECONDS)


def _record_reply(digest: bytes, response: HttpResponseBase) -> None:
    """Keep a page or a redirect for repeats. A refusal, a file or a stream is made anew."""
    submission = FormSubmission.objects.filter(id=_compute_id(digest))
    is_page = response.get("Content-Type", "").startswith("text/html")
    is_refusal = 400 <= response.status_code < 500
    if not isinstance(response, HttpResponse) or not is_page or is_refusal:
        submission.delete()
        return
    reply = codec.dumps([response.status_code, dict(response.headers), response.text])
    submission.update(sealed_reply=_build_cipher(digest).encrypt(reply).decode())


def _replay(request: HttpRequest, reply: bytes) -> HttpResponse:
    status, headers, content = codec.loads(reply)
    if "Location" in headers:
        messages.info(request, "That form was sent more than once. It took effect once.")
    return HttpResponse(content, status=status, headers=headers)


def _explain_unknown_outcome(request: HttpRequest) -> HttpResponse:
    text = "It has not finished, so it was not done again. Check its result before you repeat it."
    return render_problem(request, 409, "This form was sent already", text)


def _compute_id(digest: bytes) -> str:
    return sha256(digest).hexdigest()


def _build_cipher(digest: bytes) -> "Fernet":
    """Return a cipher that only the same form opens, since a reply can show a new key's secret."""
    from cryptography.fernet import Fernet

    return Fernet(urlsafe_b64encode(digest))
