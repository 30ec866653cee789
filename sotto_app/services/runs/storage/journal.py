"""Keeping one run's stored trace in step with the run."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from sotto_app.core.outcome import Outcome
from sotto_app.core.steps import Step
from sotto_app.models import Run
from sotto_app.services.operations import metrics
from sotto_app.services.runs.planned import PlannedRun
from sotto_app.services.runs.storage.change import Change, advances
from sotto_app.services.runs.storage.writer import LeaseLost, Receipt, writer

T = TypeVar("T")


class Journal:
    """`saved` is how many steps a stored run has, or None for one that is not stored yet."""

    def __init__(
        self, run: PlannedRun, saved: int | None = None, epoch: int = 0, background: bool = False
    ) -> None:
        self.run, self.epoch, self.background = run, epoch, background
        self.has_ended = self._has_lost_lease = False
        self._waiter: asyncio.Task[Any] | None = None
        self._saved = saved
        self._under_way: Receipt | None = None

    @property
    def holds_lease(self) -> bool:
        return self._saved is not None and not self.has_ended and not self._has_lost_lease

    def lose_lease(self) -> None:
        if self.holds_lease:
            self._has_lost_lease = True
            if self._waiter:
                self._waiter.cancel()

    async def while_held(self, work: Callable[..., Awaitable[T]], *arguments: object) -> T:
        """Await `work`, but drop it and raise LeaseLost as soon as the run is taken away."""
        if self._has_lost_lease:
            raise LeaseLost
        task = self._waiter = asyncio.current_task()
        assert task
        try:
            return await work(*arguments)
        except asyncio.CancelledError:
            if self._has_lost_lease and not task.uncancel():
                raise LeaseLost from None
            raise
        finally:
            self._waiter = None

    def would_advance(self, steps: Sequence[Step]) -> bool:
        return advances(steps[self._saved :])

    def announce(self) -> None:
        """Have the run stored as running, without waiting for that."""
        if self._saved is None and self._under_way is None:
            self._submit((), Run.Status.RUNNING, None)

    async def save(self, steps: Sequence[Step]) -> None:
        if len(steps) > (self._saved or 0):
            await self.write(steps, Run.Status.RUNNING)

    async def write(
        self, steps: Sequence[Step], status: str, outcome: Outcome | None = None
    ) -> None:
        """Returns once committed, and raises a SottoError if it could not be."""
        while self._under_way:
            # Unlike `await`, this yields when the receipt is done, so that `settled` gets to run.
            await asyncio.wait([self._under_way])
        if self.has_ended or (status == Run.Status.RUNNING and len(steps) == self._saved):
            return
        if error := await asyncio.shield(self._submit(tuple(steps), status, outcome)):
            raise error

    def _submit(self, steps: tuple[Step, ...], status: str, outcome: Outcome | None) -> Receipt:
        # A run that pauses for approval loses its client, and goes on in the background.
        background = self.background or status == Run.Status.AWAITING_APPROVAL
        saved, is_new = self._saved or 0, self._saved is None
        change = Change(self.run, steps, saved, status, outcome, is_new, self.epoch, background)

        def settled(receipt: Receipt) -> None:
            self._under_way = None
            if receipt.result() is None:
                self._saved, self.has_ended = len(steps), status != Run.Status.RUNNING
                if change.ends_run:
                    metrics.run_ended(self.run, self.run.plan.model, steps, status)

        self._under_way = writer().submit(change)
        self._under_way.add_done_callback(settled)
        return self._under_way
