"""A worker's one event loop, on which all its runs, evaluations and webhooks wait side by side.

A Celery task hands its work to this loop and waits for it. The database is the only truth, so a
sweeper looks there for work whose message was lost, and publishes it again. If that does not help
either, as when Redis is down, the sweeper starts the work itself.
"""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any
from uuid import UUID

import uvloop

from sotto_app.models import Run
from sotto_app.services.evaluations import judging
from sotto_app.services.platform import database, metrics, process
from sotto_app.services.platform.database import DatabaseDown
from sotto_app.services.platform.process import PeriodicTimer
from sotto_app.services.review import indexing
from sotto_app.services.routing import upstreams
from sotto_app.services.runs import background, webhooks
from sotto_app.services.skills import sources
from sotto_app.services.traces.reading import turn_cache
from sotto_app.services.traces.recorder import TraceRecorder
from sotto_app.services.worker import alerts, evaluation, heartbeat, improvement, telemetry
from sotto_app.services.worker.background_run import BackgroundRun, load_model_client

logger = logging.getLogger(__name__)

SWEEP_SECONDS = 1.0
DELIVERY_SECONDS = 3.0  # How long the sweeper waits for any message before it starts the work.
GRACE_SECONDS = 8  # Docker kills a container 10 seconds after it asks it to stop.
MAX_EVALUATIONS = 4
MAX_SCORES = 8
MAX_IMPROVEMENTS = 2
MAX_WEBHOOKS = 100
MAX_SYNCS = 2


@dataclass(slots=True)
class _TaskKind:
    """One Celery task's work in this worker. Its rows are named by id."""

    find_due: Callable[[int], list[Any]]  # a query, which takes the most ids to return
    work: Callable[[Any], Awaitable[None]]
    limit: int
    publish_after: float = 0  # seconds for which a due row's first message may be on its way
    active: set[asyncio.Task[None]] = field(default_factory=set)
    due_since: dict[Any, float] = field(default_factory=dict)  # as the sweeper has seen
    published: set[Any] = field(default_factory=set)  # by the sweeper

    @property
    def free_slots(self) -> int:
        return self.limit - len(self.active)


class WorkerLoop:
    """Run the event loop on a thread of its own. Any thread may call the public methods."""

    def __init__(self, max_runs: int, swept_tasks: Collection[str]) -> None:
        self._kinds = {
            process.TAKE_RUN: _TaskKind(self._find_runs, self._take_run, max_runs, SWEEP_SECONDS),
            process.TAKE_EVALUATION: _TaskKind(
                evaluation.find_due, evaluation.run_evaluation, MAX_EVALUATIONS
            ),
            process.SCORE_RUN: _TaskKind(judging.find_due, judging.score_run, MAX_SCORES),
            process.TAKE_IMPROVEMENT: _TaskKind(
                improvement.find_due, improvement.run_improvement, MAX_IMPROVEMENTS
            ),
            process.SEND_WEBHOOK: _TaskKind(webhooks.find_due, webhooks.deliver, MAX_WEBHOOKS),
            process.SYNC_SKILL_SOURCE: _TaskKind(sources.find_due, sources.sync_if_due, MAX_SYNCS),
        }
        self._swept_tasks = swept_tasks
        self._name = heartbeat.make_worker_name()
        self._runs: dict[asyncio.Task[None], BackgroundRun] = {}
        self._recorders: dict[UUID, TraceRecorder] = {}
        self._unclaimed: set[UUID] = set()
        self._claimed: dict[UUID, BackgroundRun] = {}
        self._claim_lock = asyncio.Lock()
        self._sweeper = PeriodicTimer("Sweeping the queue", self._sweep, SWEEP_SECONDS)
        self._stopping = asyncio.Event()
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._run_loop, name="sotto-worker", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def execute(self, task: str, row_id: object) -> None:
        """Do a Celery task's work, and block until it ends. Without a free slot, do nothing."""
        if self._stopping.is_set():
            return
        is_done = threading.Event()

        def start() -> None:
            if started := self._start(self._kinds[task], row_id):
                started.add_done_callback(lambda _: is_done.set())
            else:
                is_done.set()

        self._loop.call_soon_threadsafe(start)
        while not is_done.wait(GRACE_SECONDS) and self._thread.is_alive():
            pass

    def stop(self) -> None:
        """Begin to release all work. `join` waits until that is done."""
        self._loop.call_soon_threadsafe(self._stopping.set)

    def join(self) -> None:
        self._thread.join()

    def _run_loop(self) -> None:
        self._loop.run_until_complete(self._serve())

    async def _serve(self) -> None:
        async with (
            background.LeaseRenewer(self._recorders),
            PeriodicTimer("The heartbeat", self._record_beat, heartbeat.get_beat_seconds()),
            metrics.flush_periodically(),
            turn_cache.expire_periodically(),
            telemetry.export_periodically(),
            alerts.check_periodically(),
        ):
            async with indexing.make_timer(), judging.sample_periodically(), self._sweeper:
                await self._stopping.wait()
            await self._release_all()
        with suppress(DatabaseDown):
            await database.in_thread(heartbeat.remove_worker, self._name)
        await upstreams.close()

    async def _record_beat(self) -> None:
        await database.in_thread(heartbeat.record_beat, self._name, len(self._runs))

    def _start(self, kind: _TaskKind, row_id: object) -> asyncio.Task[None] | None:
        if self._stopping.is_set() or kind.free_slots <= 0:
            return None  # The row stays due, so a sweeper will find it.

        def free_slot(task: asyncio.Task[None]) -> None:
            if kind.free_slots == 0:
                self._sweeper.wake()
            kind.active.remove(task)

        kind.due_since.pop(row_id, None)
        kind.published.discard(row_id)
        task = self._loop.create_task(_log_failure(kind.work(row_id)))
        kind.active.add(task)
        task.add_done_callback(free_slot)
        return task

    async def _sweep(self) -> None:
        for task in self._swept_tasks:
            kind = self._kinds[task]
            if kind.free_slots <= 0:
                continue
            due, now = await database.in_thread(kind.find_due, kind.free_slots), monotonic()
            earlier, kind.due_since = kind.due_since, {}
            kind.published.intersection_update(due)
            for row_id in due:
                waited = now - kind.due_since.setdefault(row_id, earlier.get(row_id, now))
                # While the broker is down, publishing is also how its return is noticed.
                is_late = waited >= kind.publish_after or process.is_broker_down.is_set()
                if is_late and row_id not in kind.published:
                    process.publish(task, row_id)
                    kind.published.add(row_id)
                if process.is_broker_down.is_set() or waited >= DELIVERY_SECONDS:
                    self._start(kind, row_id)

    def _find_runs(self, limit: int) -> list[UUID]:
        return background.find_claimable(limit, self._count_suspects())

    def _count_suspects(self) -> int:
        return sum(run.crashes >= background.SUSPECT_CRASHES for run in list(self._runs.values()))

    async def _take_run(self, run_id: UUID) -> None:
        self._unclaimed.add(run_id)
        # Claims take turns, so that each counts the suspects of the last. A turn claims for every
        # task that is waiting, so a burst of messages costs few transactions.
        async with self._claim_lock:
            if run_id in self._unclaimed and not self._stopping.is_set():
                wanted, self._unclaimed = self._unclaimed, set()
                for row in await database.in_thread(_claim_runs, wanted, self._count_suspects()):
                    self._claimed[row.id] = run = BackgroundRun(row, self._recorders)
                    self._runs[run.task] = run
                    run.task.add_done_callback(self._runs.pop)
            claimed = self._claimed.pop(run_id, None)
        if claimed:
            await claimed.task

    async def _release_all(self) -> None:
        async with self._claim_lock:
            await asyncio.sleep(0)  # A run must have begun, or cancelling it would release nothing.
            for run in self._runs.values():
                run.release_soon()
        for job in (process.TAKE_EVALUATION, process.TAKE_IMPROVEMENT):
            for task in self._kinds[job].active:
                task.cancel()
        if tasks := [task for kind in self._kinds.values() for task in kind.active]:
            _, late = await asyncio.wait(tasks, timeout=GRACE_SECONDS)
            for task in late:
                task.cancel()
            await asyncio.gather(*late, return_exceptions=True)


def _claim_runs(run_ids: set[UUID], suspects: int) -> list[Run]:
    if not (claimable := background.find_claimable(len(run_ids), suspects, run_ids)):
        return []
    load_model_client()  # It takes a second, so it is done before a lease is held.
    return background.claim(claimable)


async def _log_failure(work: Awaitable[None]) -> None:
    try:
        await work
    except* DatabaseDown:
        pass  # It is logged where it is found.
    except* Exception:
        logger.exception("A task failed, and its work goes on when its lease expires")
