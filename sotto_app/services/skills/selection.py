"""Choosing a request's skills, with a matcher that follows the skills and the embedding model.

Fetching the model and embedding skills happen in the background. A request waits a moment for
that, which is enough after an edit or a restart, and is otherwise matched by words. It never
waits for a download, or for a model that has failed.
"""

import asyncio
import atexit
import logging
import re
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from hashlib import sha256
from time import monotonic
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from django.conf import settings
from django.db import DatabaseError, connection

from sotto_app.core.codec import make_storable
from sotto_app.core.errors import RequestError, SottoError
from sotto_app.core.messages import Message
from sotto_app.core.plan import SkillChoice
from sotto_app.models import SkillVector
from sotto_app.services.access.keys import Caller
from sotto_app.services.platform import database, process
from sotto_app.services.routing import upstreams
from sotto_app.services.routing.models import PublicModel, model_catalog
from sotto_app.services.skills.catalog import (
    CatalogEntry,
    SkillCatalog,
    find_pinned_version,
    skill_catalog,
)
from sotto_app.skills.matching import LocalEmbedder
from sotto_app.skills.matching.matcher import (
    Matcher,
    SkillChooser,
    choose_skills,
    list_given,
)
from sotto_app.skills.matching.meaning import Embedder, ModelUnavailable
from sotto_app.skills.matching.scoring import SkillCaps

logger = logging.getLogger(__name__)
T = TypeVar("T")

OFF = "off"
UPSTREAM = "upstream:"
MAX_WAIT_SECONDS = 2
MAX_MULTILINGUAL_WAIT_SECONDS = 10  # That model is loaded only once a request needs it.
RETRY_SECONDS = 60
WORDS_ONLY = "Skills were matched by words only, because the embedding model was not available."

_SLICE_SECONDS = 0.005
_FEW_SKILLS = 20  # embedding these costs less than reading every stored vector
_SECONDS_FOR_A_MESSAGE, _SECONDS_FOR_EACH_TEXT = 5, 1
_BATCH = 500
_VERSIONED = re.compile(r"(.+)@([0-9]{1,9})")
_NOTHING = SkillChoice()
_NO_MATCHING = Matcher(())


def get_skill_caps() -> SkillCaps:
    return SkillCaps(settings.SOTTO_MAX_SKILLS, settings.SOTTO_MAX_SKILL_TOKENS)


async def select_skills(
    messages: Sequence[Message], named: Sequence[str] | None, model: PublicModel, caller: Caller
) -> SkillChoice:
    """Choose a request's skills. `named` is its `skills` field, or None for matching."""
    catalog = await skill_catalog.get()
    if not catalog.entries and not named:
        return _NOTHING
    chosen = [await _find_named(catalog, name, model, caller) for name in named or ()]
    # A pinned version may have a former name, and still replaces the model's copy of the skill.
    chosen_ids = {entry.skill_id for entry in chosen}
    team = (caller.team_id,)
    given = [
        entry.skill
        for entry in map(catalog.entries.get, model.skills)
        if entry
        and entry.skill_id not in chosen_ids
        and entry.admits(model.name, caller.key_id, team)
    ]
    if named is not None:
        skills = [entry.skill for entry in chosen]
        return choose_skills(_NO_MATCHING, messages, named=skills, model_skills=given)

    allowed = catalog.allowed(model.name, caller.key_id, team)
    if not (model.skill_matching and caller.skill_matching):
        return SkillChoice(tuple(list_given((), given, catalog.always_on, allowed).values()))

    index, multilingual = get_index(), get_multilingual_index()
    await index.await_build(catalog, MAX_WAIT_SECONDS)
    turns = _get_turns(index.model.startswith(UPSTREAM))
    matcher = index.get_ready_matcher(catalog)
    matcher = matcher or await turns.run(caller.key_id, index.get_matcher, catalog)

    async def match(reader: Matcher) -> SkillChooser:
        chooser = SkillChooser(
            reader,
            messages,
            given,
            allowed,
            get_skill_caps(),
            multilingual.get_hybrid_matcher(catalog),
            awaits_multilingual=multilingual.model != OFF,
        )
        return chooser if chooser.advance_quickly() else await turns.finish(caller.key_id, chooser)

    try:
        chooser = await match(matcher)
        if chooser.lacked_multilingual:
            await multilingual.await_build(catalog, MAX_MULTILINGUAL_WAIT_SECONDS)
            chooser = await match(matcher)
    except ModelUnavailable as error:
        index.fall_back_to_words(error)
        matcher = matcher.by_words
        chooser = await match(matcher)
    lacked_model = matcher.kind == "words" and matcher.skills and index.model != OFF
    if lacked_model or chooser.lacked_multilingual:
        return replace(chooser.choice, warning=WORDS_ONLY)
    return chooser.choice


async def warm_up() -> None:
    """Have the model fetched and the skills embedded before a request needs them."""
    if get_index().model == OFF:
        return
    with suppress(database.DatabaseDown, DatabaseError):  # The first request will report it.
        get_index().prepare(await skill_catalog.get())


class _MatchingTurns:
    """Threads at which API keys take turns.

    A conversation is matched in short slices, and a key has only a few slices in the threads'
    queue at once. So a request waits for those, however much work another key has sent.
    """

    def __init__(self, threads: int, slices_per_key: int) -> None:
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="sotto-matching")
        self._slices_per_key = slices_per_key
        self._slots: WeakValueDictionary[object, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, key_id: int | None, work: Callable[..., T], *arguments: Any) -> T:
        loop = asyncio.get_running_loop()
        slots = self._slots.setdefault((loop, key_id), asyncio.Semaphore(self._slices_per_key))
        async with slots:
            return await loop.run_in_executor(self._threads, work, *arguments)

    async def finish(self, key_id: int | None, chooser: SkillChooser) -> SkillChooser:
        while not await self.run(key_id, chooser.advance, _SLICE_SECONDS):
            pass
        return chooser


@cache
def _get_turns(is_remote: bool) -> _MatchingTurns:
    """Return one thread for a local model, or many for an upstream's, whose calls only wait."""
    if is_remote:
        return _MatchingTurns(threads=32, slices_per_key=16)
    return _MatchingTurns(threads=1, slices_per_key=2)  # The second keeps the thread busy.


async def _find_named(
    catalog: SkillCatalog, name: str, model: PublicModel, caller: Caller
) -> CatalogEntry:
    entry = catalog.entries.get(name)
    if not entry and (versioned := _VERSIONED.fullmatch(make_storable(name))):
        entry = await _find_pinned(catalog, versioned[1], int(versioned[2]), caller)
    if entry and entry.admits(model.name, caller.key_id, caller.teams):
        return entry
    # One message for every cause, so that a key cannot find out what other keys have.
    raise RequestError(
        f"There is no skill '{name[:300]}' for this key and model. "
        "Check its name, and that it is published and enabled.",
        param="skills",
        code="skill_not_found",
    )


async def _find_pinned(
    catalog: SkillCatalog, name: str, number: int, caller: Caller
) -> CatalogEntry | None:
    """Find a version that the caller may pin.

    An ordinary key may pin a published version of a skill that it could have unpinned. Drafts,
    and versions of a disabled skill, are for administrators to try.
    """
    live = catalog.entries.get(name)
    if live and live.skill.version == number:
        return live
    version = await database.in_thread(find_pinned_version, name, number)
    if version is None:
        return None
    pinned, live = CatalogEntry.from_version(version), catalog.entries.get(version.skill.name)
    if caller.is_admin or caller.key_id is None:
        return replace(pinned, only_models=(), only_keys=frozenset())
    if live and live.skill_id == version.skill_id and not version.draft:
        return replace(live, skill=pinned.skill)
    return None


@dataclass(frozen=True, slots=True)
class Build:
    """The making of a matcher that goes by meaning. Its result is None if that came to nothing."""

    catalog: SkillCatalog
    began: float
    result: "Future[Matcher | None]" = field(default_factory=Future)

    def seconds_left(self, max_wait: float) -> float:
        """Count the wait from the start of the build, so a long one holds up few requests."""
        return 0 if self.result.done() else max(self.began + max_wait - monotonic(), 0)


class SkillIndex:
    def __init__(self, model: str, load: Callable[..., Embedder]) -> None:
        self.model, self._load_embedder = model, load
        self.embedder: Embedder | None = None
        self.failure = ""
        self._retry_at = 0.0
        self._download_began: Future[None] = Future()
        self._download_began.set_running_or_notify_cancel()
        self._build: Build | None = None
        self._hybrid: Matcher | None = None
        self._words: tuple[SkillCatalog, Matcher] | None = None
        self._starting, self._building, self._indexing_words = (threading.Lock() for _ in range(3))

    def prepare(self, catalog: SkillCatalog) -> Build | None:
        """Start embedding the catalog, unless that is done. Return None if only words serve."""
        if self.model == OFF or not catalog.matchable or monotonic() < self._retry_at:
            return None
        with self._starting:
            last = self._build
            if last is None or last.catalog is not catalog:
                began = last.began if last and not last.result.done() else monotonic()
                self._build = Build(catalog, began)
                self._build.result.set_running_or_notify_cancel()  # No waiter may cancel it.
                # A daemon, so that a download cannot hold up the process's exit.
                threading.Thread(
                    target=self._run, args=[self._build], name="sotto-indexing", daemon=True
                ).start()
            return self._build

    def get_hybrid_matcher(self, catalog: SkillCatalog) -> Matcher | None:
        build = self._build
        if build and build.catalog is catalog and build.result.done():
            return build.result.result()
        return None

    def get_ready_matcher(self, catalog: SkillCatalog) -> Matcher | None:
        """Return the best matcher that is already built for the catalog."""
        if hybrid := self.get_hybrid_matcher(catalog):
            return hybrid
        words = self._words
        return words[1] if words and words[0] is catalog else None

    async def await_build(self, catalog: SkillCatalog, max_wait: float) -> None:
        build = self.prepare(catalog)
        if build and not self.failure and (seconds := build.seconds_left(max_wait)):
            ends: list[asyncio.Future[Any]] = [asyncio.wrap_future(build.result)]
            if not self.embedder:
                ends.append(asyncio.wrap_future(self._download_began))
            await asyncio.wait(ends, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)

    def wait_until_built(self, catalog: SkillCatalog, max_wait: float) -> bool:
        """Wait for matching by meaning, and return whether it is ready."""
        if build := self.prepare(catalog):
            wait([build.result], build.seconds_left(max_wait))
        return bool(build and build.result.done() and build.result.result())

    def get_matcher(self, catalog: SkillCatalog) -> Matcher:
        """Return the best matcher now. This may index the words, so keep it off event loops."""
        with self._indexing_words:
            if matcher := self.get_ready_matcher(catalog):
                return matcher
            previous = self._words[1] if self._words else self._hybrid
            matcher = Matcher(catalog.matchable, previous=previous)
            self._words = (catalog, matcher)
            return matcher

    def fall_back_to_words(self, error: Exception) -> None:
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
                    matcher = self._hybrid = self._embed(build.catalog)
                    self.failure, self._words = "", None
        except ModelUnavailable as error:
            self.fall_back_to_words(error)
        except Exception as error:
            logger.exception("The skills could not be embedded")
            self.fall_back_to_words(error)
        finally:
            connection.close()
            build.result.set_result(matcher)
            process.release_free_memory()  # Loading a model leaves more than 10 MB unused.

    def _load(self) -> Embedder:
        if not self._download_began.done():
            try:
                return self._load_embedder(self.model, download=False)
            except ModelUnavailable:
                self._download_began.set_result(None)
        return self._load_embedder(self.model, download=True)

    def _embed(self, catalog: SkillCatalog) -> Matcher:
        self.embedder = self.embedder or self._load()
        if self.failure:  # Stored vectors would let the build pass while the model is still down.
            self.embedder(["Hello"])
        before = self._hybrid
        known = {id(skill) for skill in before.skills} if before else set()
        is_small_change = sum(id(skill) not in known for skill in catalog.matchable) <= _FEW_SKILLS
        stored = {} if before and is_small_change else load_vectors(self.model)
        previous = before or (self._words[1] if self._words else None)
        matcher = Matcher(catalog.matchable, self.embedder, stored=stored, previous=previous)
        update_vectors(self.model, stored or (before.vectors if before else {}), matcher.vectors)
        return matcher


_cached_index = cache(SkillIndex)


def get_index() -> SkillIndex:
    return _cached_index(settings.SOTTO_EMBEDDING_MODEL, load_embedder)


def get_multilingual_index() -> SkillIndex:
    """Return the index for requests in other languages. It loads nothing until it is prepared."""
    return _cached_index(settings.SOTTO_MULTILINGUAL_MODEL, _load_multilingual)


def _load_multilingual(setting: str, *, download: bool) -> Embedder:
    from sotto_app.skills.matching.multilingual import MultilingualEmbedder

    return MultilingualEmbedder(setting, download=download)


def load_embedder(setting: str, *, download: bool) -> Embedder:
    """Load the model that the setting names, or raise ModelUnavailable."""
    if setting.startswith(UPSTREAM):
        return UpstreamEmbedder(setting.removeprefix(UPSTREAM).strip())
    return LocalEmbedder(setting, download=download)


class UpstreamEmbedder:
    """A model that Sotto serves, reached as a client's `/v1/embeddings` would reach it."""

    def __init__(self, model: str) -> None:
        self._model = model

    def __call__(self, texts: Sequence[str]) -> list[list[float]]:
        seconds = _SECONDS_FOR_A_MESSAGE + _SECONDS_FOR_EACH_TEXT * len(texts)
        call = asyncio.wait_for(self._embed(texts), seconds)
        try:
            return asyncio.run_coroutine_threadsafe(call, _start_loop()).result()
        except SottoError as error:
            reason = str(error)
        except TimeoutError:
            reason = f"It gave no answer in {seconds} seconds."
        except (AttributeError, LookupError, TypeError, ValueError):
            reason = "Its reply is not one embedding for each text."
        raise ModelUnavailable(f"The embedding model {self._model} failed: {reason}")

    async def _embed(self, texts: Sequence[str]) -> list[list[float]]:
        known = await database.in_thread(model_catalog.now)
        target = known.get_model(self._model, Caller()).order_targets()[0]
        body = {"model": target.model, "input": list(texts)}
        reply = await upstreams.fetch_reply(known.get_endpoint(target), target, "/embeddings", body)
        rows = sorted(reply["data"], key=lambda row: row.get("index", 0))
        return [list(map(float, row["embedding"])) for row, _ in zip(rows, texts, strict=True)]


@cache
def _start_loop() -> asyncio.AbstractEventLoop:
    """Start an event loop, since matching is not async and also runs in commands."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="sotto-embeddings", daemon=True).start()
    atexit.register(lambda: asyncio.run_coroutine_threadsafe(upstreams.close(), loop).result(5))
    return loop


def load_vectors(model: str) -> dict[str, bytes]:
    rows = SkillVector.objects.filter(model=model).values_list("text", "vector")
    return {text: bytes(vector) for text, vector in rows.iterator()}


def update_vectors(model: str, before: Collection[str], now: Mapping[str, bytes]) -> None:
    """Store the vectors that are new, and drop those that no skill needs any more."""
    new = [
        SkillVector(_hash_vector_key(model, text), model, text, vector)
        for text, vector in now.items()
        if text not in before
    ]
    unused = [_hash_vector_key(model, text) for text in before if text not in now]
    # A transaction for each batch, so that traces are not kept waiting behind a large import.
    for start in range(0, len(new), _BATCH):
        SkillVector.objects.bulk_create(new[start : start + _BATCH], ignore_conflicts=True)
    for start in range(0, len(unused), _BATCH):
        SkillVector.objects.filter(pk__in=unused[start : start + _BATCH]).delete()


def _hash_vector_key(model: str, text: str) -> str:
    return sha256(f"{model}\n{text}".encode()).hexdigest()
