"""Reading stored runs: their plans and outcomes, and the runs behind a history's replies."""

import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import NamedTuple
from uuid import UUID

from django.db import connection

from sotto_app.core import codec
from sotto_app.core.errors import Problem
from sotto_app.core.messages import Fingerprint, Json, Message
from sotto_app.core.outcome import (
    Outcome,
    build_failed_outcome,
    build_paused_outcome,
    restore_outcome,
)
from sotto_app.core.plan import Plan, PlannedRun, build_scope
from sotto_app.core.steps import ErrorStep, Step
from sotto_app.core.turns import Turn, read_branches, read_reply_turns, sum_usage
from sotto_app.models import Run
from sotto_app.models.fields import UnreadableSecret
from sotto_app.services.access.keys import Caller
from sotto_app.services.access.visibility import visible_to
from sotto_app.services.platform import database, process
from sotto_app.services.platform.cache import Cached
from sotto_app.services.traces import redaction, serialization, storage

BATCH = 500
MAX_CACHED_BYTES = 32 * 2**20
STEP_BYTES, BYTES_PER_CHARACTER = 1000, 8  # Parsed JSON is larger than its text.
MAX_UNUSED_SECONDS = 300
EXPIRY_PAUSE_SECONDS = 1


@dataclass(frozen=True, slots=True)
class StoredRun:
    run: Run
    plan: Plan  # without its history
    steps: Sequence[Step]

    @property
    def has_ended(self) -> bool:
        return self.run.status not in Run.UNFINISHED

    def outcome(self) -> Outcome | None:
        """Return how the run ended or paused, or None while it is queued or running."""
        run, steps = self.run, self.steps
        if run.outcome:
            return restore_outcome(serialization.read_outcome(run.outcome), steps)
        if run.status == Run.Status.CANCELLED:
            return Outcome("cancelled", usage=sum_usage(steps))
        if run.status == Run.Status.FAILED:
            problems = (step.problem for step in reversed(steps) if isinstance(step, ErrorStep))
            return build_failed_outcome(steps, next(problems, Problem(run.error, 500)))
        if run.status == Run.Status.AWAITING_APPROVAL:
            return build_paused_outcome(self.plan, steps, read_branches(steps)[0])
        return None


def load_own_runs(ids: Collection[UUID], caller: Caller) -> dict[UUID, StoredRun]:
    """Return the runs that the caller's key started, as long as their steps can be read."""
    runs = Run.objects.filter(key=caller.key_id).select_related("setup").prefetch_related("steps")
    found = visible_to(runs, caller).in_bulk(ids)
    replays = redaction.load_replays([id for id, run in found.items() if not run.is_verbatim])
    return {
        id: StoredRun(
            run,
            serialization.load_plan_without_history(run),
            replays.get(id) or serialization.load_steps(run),
        )
        for id, run in found.items()
        if run.is_verbatim or run.status in Run.UNFINISHED or replays.get(id)
    }


def load_run(run: Run) -> PlannedRun:
    """Return the run as it was planned, so that it can be resumed, forked or shown."""
    messages = serialization.load_messages(run)
    if not run.is_verbatim and run.setup and run.setup.sealed_plan:
        raise UnreadableSecret
    fingerprint = serialization.build_fingerprint(run, messages)
    plan = replace(
        serialization.load_plan_without_history(run),
        messages=messages,
        earlier=_find_earlier_again(run, messages).turns,
    )
    return PlannedRun(
        run.id,
        run.created_at,
        run.origin,
        plan,
        run.key_id,
        run.conversation,
        fingerprint,
        run.end_user,
        run.metadata,
        run.details,
        run.loopback_only,
        run.keeps_text,
        run.reply_links,
        is_masked=run.is_masked,
    )


def get_history_source(run: Run) -> Json:
    """Return whose runs this history can match. A fork has its parent's."""
    own = {"key": run.key_id, "team": run.team_id, "end_user": run.end_user, "before": str(run.id)}
    return dict(run.details.get("history", own | {"opening": run.details.get("opening")}))


def _find_earlier_again(run: Run, messages: list[Message]) -> "Earlier":
    source = get_history_source(run)
    scope = build_scope(source["key"], source["end_user"])
    fingerprint = Fingerprint(scope, messages, source.get("opening"))
    # Only a run that goes on gets the real text of masked runs. A reader or a fork does not.
    unmask = run.status in Run.UNFINISHED and "history" not in run.details
    before = UUID(source["before"])
    return find_earlier(fingerprint, source.get("team"), before, run.reply_links, unmask)


# Finding the runs behind the replies in a history

# The ORM takes several times longer to build these queries than the database takes to answer them.
_REPLIES = """
    SELECT reply.fingerprint, reply.run_id, run.conversation, reply.branch, reply.restorable,
        reply.had_twin, run.keeps_text, run.is_masked, run.reply_links
    FROM sotto_app_reply reply JOIN sotto_app_run run ON run.id = reply.run_id
    WHERE reply.fingerprint IN ({}) AND (run.key_id IS NOT NULL OR COALESCE(run.team_id, 0) = %s)
"""
_STEPS = """
    SELECT run_id, type, branch, body FROM sotto_app_step
    WHERE run_id IN ({}) ORDER BY run_id, position
"""


@dataclass(frozen=True, slots=True)
class Earlier:
    conversation: UUID | None = None
    turns: dict[int, Sequence[Turn]] = field(default_factory=dict)  # by the message's index
    links: dict[str, str] = field(default_factory=dict)  # the new run's `reply_links`


class _Candidate(NamedTuple):
    run_id: UUID
    conversation: UUID
    branch: int
    restorable: bool
    had_twin: bool
    keeps_text: bool
    is_masked: bool
    links: str  # as JSON

    @property
    def is_verbatim(self) -> bool:
        return self.keeps_text and not self.is_masked


def find_earlier(
    fingerprint: Fingerprint,
    team_id: int | None,
    before: UUID,
    named: Mapping[str, str],
    unmask: bool = True,
    cache: "TurnCache | None" = None,
) -> Earlier:
    """Find the history's conversation, and the reasoning and tool rounds behind its replies.

    Twins are runs that gave the same reply to the same history, and Sotto never guesses between
    them. A reply belongs to the run that is `named` for its fingerprint, or that a later reply's
    run links to, or else to the only run that gave it.

    The fingerprint keeps keys apart. Among the runs without a key, only the team's own count.
    """
    candidates = _load_candidates(list(fingerprint.replies), team_id)
    found: dict[int, _Candidate] = {}
    inherited: dict[str, str] = {}
    links = {}
    for digest, index in reversed(fingerprint.replies.items()):
        source = named.get(digest) or inherited.get(digest)
        if source:
            possible = [each for each in candidates[digest] if each.run_id.hex == source]
        else:
            possible = [each for each in candidates[digest] if each.run_id < before]
            if any(each.had_twin for each in possible):
                continue
        if len({each.run_id for each in possible}) == 1:
            reply = possible[0]
            # Choices of one run share its conversation, but not their reasoning.
            found[index] = reply if len(possible) == 1 else reply._replace(restorable=False)
            source, before = reply.run_id.hex, reply.run_id
        if source and source != inherited.get(digest):
            links[digest] = source
        if len({each.links for each in possible}) == 1:  # Twins may agree on what came before.
            inherited.update(codec.loads(possible[0].links))
    conversation = found[max(found)].conversation if found else None
    return Earlier(conversation, _load_turns(found, unmask, cache), links)


def _load_candidates(digests: list[str], team_id: int | None) -> defaultdict[str, list[_Candidate]]:
    candidates = defaultdict(list)
    with connection.cursor() as cursor:
        for start in range(0, len(digests), BATCH):
            batch = digests[start : start + BATCH]
            cursor.execute(_REPLIES.format(",".join(["%s"] * len(batch))), [*batch, team_id or 0])
            for digest, run_id, conversation, *others in cursor.fetchall():
                candidate = _Candidate(UUID(str(run_id)), UUID(str(conversation)), *others)
                candidates[digest].append(candidate)
    return candidates


def _load_turns(
    found: Mapping[int, _Candidate], unmask: bool, cache: "TurnCache | None"
) -> dict[int, Sequence[Turn]]:
    restorable = {index: reply for index, reply in found.items() if reply.restorable}
    turns = cache.get_turns(restorable) if cache else {}
    missing = {index: reply for index, reply in restorable.items() if index not in turns}
    if not missing:
        return turns
    erasure = _last_erasure.now() if cache else None
    sealed = {r.run_id for r in missing.values() if not r.keeps_text or (r.is_masked and unmask)}
    steps, sizes = _load_steps(list({reply.run_id for reply in missing.values()} - sealed))
    if sealed:
        steps |= redaction.load_replays(sealed)
    for index, reply in missing.items():
        if steps.get(reply.run_id):
            turns[index] = read_reply_turns(steps[reply.run_id], reply.branch)
            if cache and reply.is_verbatim:
                cache.put(reply, _CachedTurns(turns[index], sizes[reply.run_id], erasure))
    return turns


def _load_steps(run_ids: list[UUID]) -> tuple[dict[UUID, list[Step]], Counter[UUID]]:
    """Return each run's steps, and a high estimate of the bytes that they take in memory."""
    steps, sizes = defaultdict(list), Counter[UUID]()
    for start in range(0, len(run_ids), BATCH):
        ids = database.list_ids(run_ids[start : start + BATCH])
        with connection.cursor() as cursor:
            cursor.execute(_STEPS.format(ids.sql), ids.params)
            for id, step_type, branch, body in cursor.fetchall():
                run_id = UUID(str(id))
                steps[run_id].append(serialization.build_step(step_type, branch, codec.loads(body)))
                sizes[run_id] += STEP_BYTES + BYTES_PER_CHARACTER * len(body)
    return steps, sizes


@dataclass(slots=True)
class _CachedTurns:
    turns: Sequence[Turn]
    size: int
    erasure: object  # the last one before they were read
    used_at: float = field(default_factory=monotonic)


class TurnCache:
    """The turns behind recent replies, so that an agent's request reads only its newest run.

    A reply is first found in the database, by a fingerprint that is particular to its key and end
    user, so this never serves a run that is another's or is gone. It holds only runs that are
    stored verbatim. Threads may share it.
    """

    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[UUID, int], _CachedTurns] = OrderedDict()
        self._lock = threading.Lock()
        self.size = 0

    def get_turns(self, replies: Mapping[int, _Candidate]) -> dict[int, Sequence[Turn]]:
        turns, now = {}, monotonic()
        with self._lock:
            for index, reply in replies.items():
                key = (reply.run_id, reply.branch)
                if reply.is_verbatim and (entry := self._entries.get(key)):
                    self._entries.move_to_end(key)
                    turns[index], entry.used_at = entry.turns, now
        return turns

    def put(self, reply: _Candidate, entry: _CachedTurns) -> None:
        key = (reply.run_id, reply.branch)
        with self._lock:
            if key in self._entries or entry.size > MAX_CACHED_BYTES:
                return
            self._entries[key] = entry
            self.size += entry.size
            while self.size > MAX_CACHED_BYTES:
                self.size -= self._entries.popitem(last=False)[1].size

    def expire_periodically(self) -> process.PeriodicTimer:
        return process.PeriodicTimer("Expiring cached turns", self._expire, EXPIRY_PAUSE_SECONDS)

    async def _expire(self) -> None:
        """Drop the entries that are unused, and those from before an erasure in any process."""
        if not self._entries:
            return
        erasure, oldest = await _last_erasure.get(), monotonic() - MAX_UNUSED_SECONDS
        with self._lock:
            for key, entry in list(self._entries.items()):
                if entry.erasure is not erasure or entry.used_at < oldest:
                    self.size -= self._entries.pop(key).size


turn_cache = TurnCache()
# This is a new object after each erasure, in whichever process that was.
_last_erasure = Cached(object, storage.ERASURES)
