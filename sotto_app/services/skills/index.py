"""Keeping this process's matcher in step with the skills and the embedding model.

Fetching the model and embedding skills happen in the background. Whoever needs a matcher waits
a moment for that, which is enough after an edit or a restart, and otherwise gets one that goes by
words. A request never waits for a download, or for a model that has failed.
"""

import asyncio
import logging
import threading
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import cache
from time import monotonic
from typing import Any

from django.conf import settings
from django.db import connection

from sotto_app.services.skills.embedders import OFF, load_embedder
from sotto_app.services.skills.shelf import Shelf
from sotto_app.services.skills.vectors import stored_vectors, update_vectors
from sotto_app.skills.matching import Embedder, Matcher, ModelUnavailable

logger = logging.getLogger(__name__)

RETRY_SECONDS = 60
_FEW_SKILLS = 20  # embedding these costs less than reading every stored vector


@dataclass(frozen=True, slots=True)
class Build:
    """The making of a matcher that goes by meaning. Its result is None if that came to nothing."""

    shelf: Shelf
    began: float
    result: "Future[Matcher | None]" = field(default_factory=Future)

    def seconds_left(self, patience: float) -> float:
        """Patience runs from the start of the work, so a long build holds up few requests."""
        return 0 if self.result.done() else max(self.began + patience - monotonic(), 0)


class Index:
    def __init__(self, model: str) -> None:
        self.model = model
        self.embedder: Embedder | None = None
        self.failure = ""
        self._retry_at = 0.0
        self._download_began: Future[None] = Future()
        self._download_began.set_running_or_notify_cancel()
        self._build: Build | None = None
        self._hybrid: Matcher | None = None
        self._words: tuple[Shelf, Matcher] | None = None
        self._starting, self._building, self._wording = (threading.Lock() for _ in range(3))

    def prepare(self, shelf: Shelf) -> Build | None:
        """Start on this shelf, unless that is done. None: only words can serve for now."""
        if self.model == OFF or not shelf.matchable or monotonic() < self._retry_at:
            return None
        with self._starting:
            last = self._build
            if last is None or last.shelf is not shelf:
                began = last.began if last and not last.result.done() else monotonic()
                self._build = Build(shelf, began)
                self._build.result.set_running_or_notify_cancel()  # No waiter may cancel it.
                # A daemon, so that a download cannot hold up the process's exit.
                threading.Thread(
                    target=self._run, args=[self._build], name="sotto-indexing", daemon=True
                ).start()
            return self._build

    def ready(self, shelf: Shelf) -> Matcher | None:
        """The best matcher for the shelf that takes no work."""
        build, words = self._build, self._words
        is_built = build and build.shelf is shelf and build.result.done()
        if build and is_built and (hybrid := build.result.result()):
            return hybrid
        return words[1] if words and words[0] is shelf else None

    async def catch_up(self, shelf: Shelf, patience: float) -> None:
        build = self.prepare(shelf)
        if build and not self.failure and (seconds := build.seconds_left(patience)):
            ends: list[asyncio.Future[Any]] = [asyncio.wrap_future(build.result)]
            if not self.embedder:
                ends.append(asyncio.wrap_future(self._download_began))
            await asyncio.wait(ends, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)

    def settle(self, shelf: Shelf, patience: float) -> bool:
        """Wait for matching by meaning, and say whether it is there."""
        if build := self.prepare(shelf):
            wait([build.result], build.seconds_left(patience))
        return bool(build and build.result.done() and build.result.result())

    def matcher(self, shelf: Shelf) -> Matcher:
        """The best there is now. It may have to index the words, so not for an event loop."""
        with self._wording:
            if matcher := self.ready(shelf):
                return matcher
            previous = self._words[1] if self._words else self._hybrid
            matcher = Matcher(shelf.matchable, previous=previous)
            self._words = (shelf, matcher)
            return matcher

    def give_up(self, error: Exception) -> None:
        """Go by words for a while, and then try the model again."""
        if str(error) != self.failure:
            logger.warning("Skills are matched by words only. %s", error)
        self.failure, self._retry_at = str(error), monotonic() + RETRY_SECONDS
        self._build = None

    def _run(self, build: Build) -> None:
        matcher = None
        try:
            with self._building:
                if build is self._build:
                    matcher = self._hybrid = self._embed(build.shelf)
                    self.failure, self._words = "", None
        except ModelUnavailable as error:
            self.give_up(error)
        except Exception as error:
            logger.exception("The skills could not be embedded")
            self.give_up(error)
        finally:
            connection.close()
            build.result.set_result(matcher)

    def _load(self) -> Embedder:
        if not self._download_began.done():
            try:
                return load_embedder(self.model, download=False)
            except ModelUnavailable:
                self._download_began.set_result(None)
        return load_embedder(self.model, download=True)

    def _embed(self, shelf: Shelf) -> Matcher:
        self.embedder = self.embedder or self._load()
        if self.failure:  # Stored vectors would let the build pass while the model is still down.
            self.embedder(["Hello"])
        before = self._hybrid
        known = {id(skill) for skill in before.skills} if before else set()
        is_small_change = sum(id(skill) not in known for skill in shelf.matchable) <= _FEW_SKILLS
        stored = {} if before and is_small_change else stored_vectors(self.model)
        previous = before or (self._words[1] if self._words else None)
        matcher = Matcher(shelf.matchable, self.embedder, stored=stored, previous=previous)
        update_vectors(self.model, stored or (before.vectors if before else {}), matcher.vectors)
        return matcher


_index_for = cache(Index)


def index() -> Index:
    return _index_for(settings.SOTTO_EMBEDDING_MODEL)
