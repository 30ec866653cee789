"""Keys, models, skills and tools, held in the process so that a request queries nothing.

A change is in force at once in the process that saved it, and within a second in the others.
"""

import asyncio
import secrets
import threading
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any, Generic, TypeVar

from django.db import models, transaction
from django.db.models import signals

from sotto_app.models import Revision
from sotto_app.services.platform import database

T = TypeVar("T")

CHECK_SECONDS = 0.5


class _Revisions:
    def __init__(self) -> None:
        self.tokens: dict[str, str] = {}
        self._read_at = self._changed_at = float("-inf")
        self._reading: asyncio.Future[None] | None = None

    @property
    def are_fresh(self) -> bool:
        return self._read_at > max(self._changed_at, monotonic() - CHECK_SECONDS)

    def expire(self) -> None:
        self._changed_at = monotonic()

    def read(self) -> None:
        began = monotonic()
        tokens = dict(Revision.objects.values_list("topic", "token"))
        if began > self._read_at:
            self.tokens, self._read_at = tokens, began

    async def refresh(self) -> None:
        """Read the revisions. Callers share a query, unless it began before a local change."""
        needed = max(self._changed_at, monotonic() - CHECK_SECONDS)
        while self._read_at <= needed:
            if not _is_under_way(self._reading):
                self._reading = asyncio.ensure_future(database.in_thread(self.read))
            assert self._reading
            await asyncio.shield(self._reading)


def _is_under_way(future: "asyncio.Future[Any] | None") -> bool:
    return bool(future and not future.done() and future.get_loop() is asyncio.get_running_loop())


_revisions = _Revisions()


class Cached(Generic[T]):
    """The result of `load`, which is called again whenever one of the topics changes."""

    def __init__(self, load: Callable[[], T], *topics: str) -> None:
        self._load, self._topics = load, topics
        self._held: tuple[list[str | None], T] | None = None
        self._lock = threading.Lock()
        self._loading: asyncio.Future[T] | None = None

    async def get(self) -> T:
        if not _revisions.are_fresh:
            await _revisions.refresh()
        while not (held := self._held) or held[0] != self._read_tokens():
            if not _is_under_way(self._loading):
                self._loading = asyncio.ensure_future(database.in_thread(self.now))
            assert self._loading
            await asyncio.shield(self._loading)
        return held[1]

    def now(self) -> T:
        """Return the value in code that may query: the admin, the management API and commands."""
        if not _revisions.are_fresh:
            _revisions.read()
        with self._lock:
            tokens = self._read_tokens()
            if self._held is None or self._held[0] != tokens:
                self._held = (tokens, self._load())
            return self._held[1]

    def _read_tokens(self) -> list[str | None]:
        return [_revisions.tokens.get(topic) for topic in self._topics]


def invalidate(topic: str) -> None:
    """Expire a topic's caches after `update` or `bulk_create`. `save` and `delete` do it alone."""
    Revision.objects.bulk_create(
        [Revision(topic=topic, token=secrets.token_hex(16))],
        update_conflicts=True,
        unique_fields=["topic"],
        update_fields=["token"],
    )
    transaction.on_commit(_revisions.expire)


def watch_models(candidates: Iterable[type[models.Model]]) -> None:
    for model in candidates:
        if hasattr(model, "cache_topic"):
            signals.post_save.connect(_on_change, model)
            signals.post_delete.connect(_on_change, model)
            for field in model._meta.local_many_to_many:
                signals.m2m_changed.connect(_on_link, field.remote_field.through)


def _on_change(sender: Any, **details: Any) -> None:
    invalidate(sender.cache_topic)


def _on_link(sender: Any, action: str, **details: Any) -> None:
    if action.startswith("post_"):
        invalidate(sender._meta.auto_created.cache_topic)
