"""Where and when a failed model call is tried again."""

import asyncio
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import monotonic, time

from sotto_app.core.errors import Problem
from sotto_app.core.plan import Target
from sotto_app.runtime.loop import Failure

FIRST_WAIT_SECONDS = 0.25
LONGEST_WAIT_SECONDS = 5  # Asked to wait for longer, Sotto passes `Retry-After` to its client.
COOL_DOWN_SECONDS = 15
LONGEST_COOL_DOWN_SECONDS = 300


class Retries:
    """Other targets come before a second try at one. A target that failed lately comes last."""

    def __init__(self) -> None:
        self._cool_until: dict[tuple[str, str], float] = {}

    async def next_target(
        self,
        targets: Sequence[Target],
        failures: Sequence[Failure],
        retries: Callable[[Target], int],
    ) -> Target | None:
        if failures:
            if not _is_targets_fault(failures[-1].problem):
                return None
            if len(targets) > 1:
                self._cool_down(failures[-1])
        untried = [target for target in targets if all(f.target is not target for f in failures)]
        if untried:
            return min(untried, key=self._is_cooling)
        waits = [(_wait(t, failures, retries(t)), n) for n, t in enumerate(targets)]
        wait, number = min(waits)
        if wait > LONGEST_WAIT_SECONDS:
            return None
        await asyncio.sleep(wait)
        return targets[number]

    def _is_cooling(self, target: Target) -> bool:
        return self._cool_until.get((target.upstream, target.model), 0) > monotonic()

    def _cool_down(self, failure: Failure) -> None:
        seconds = min(retry_after(failure.problem) or COOL_DOWN_SECONDS, LONGEST_COOL_DOWN_SECONDS)
        self._cool_until[failure.target.upstream, failure.target.model] = monotonic() + seconds


def _is_targets_fault(problem: Problem) -> bool:
    """Otherwise the request is at fault, and would fail anywhere."""
    return problem.status >= 500 or problem.status in (402, 403, 404, 408, 409, 429)


def may_pass(problem: Problem) -> bool:
    """Whether the same call to the same target may work later, with no one's help."""
    needs_help = problem.code in ("upstream_key_refused", "upstream_unusable", "insufficient_quota")
    return (problem.status >= 500 or problem.status in (408, 409, 429)) and not needs_help


def _wait(target: Target, failures: Sequence[Failure], retries: int) -> float:
    """Seconds until this target may be tried again; infinite if it may not."""
    problems = [failure.problem for failure in failures if failure.target is target]
    last = problems[-1]
    if len(problems) > retries or last.code == "upstream_timeout" or not may_pass(last):
        return float("inf")
    backoff = min(FIRST_WAIT_SECONDS * 2 ** (len(problems) - 1), LONGEST_WAIT_SECONDS / 2)
    return max(retry_after(last), backoff / 2) + random.uniform(0, backoff / 2)


def retry_after(problem: Problem) -> float:
    """In seconds, and 0 where the upstream named no time."""
    text = problem.retry_after or "0"
    if text.replace(".", "", 1).isdigit():
        return float(text)
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(text).timestamp() - time())
    return 0
