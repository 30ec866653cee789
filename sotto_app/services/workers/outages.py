"""How long a background run waits for an upstream that its quick retries did not reach.

The more work a failure would lose, the longer it waits. This is read from the steps, so a change
of worker does not start the count again.
"""

from collections.abc import Sequence

from sotto_app.core.steps import Step, notice, problem_of
from sotto_app.core.turns import branches_of
from sotto_app.runtime.retries import may_pass, retry_after

LEAST_PATIENCE_SECONDS = 5
MOST_PATIENCE_SECONDS = 2 * 3600
PATIENCE_PER_SECOND_WORKED = 10
FIRST_WAIT_SECONDS = 1
LONGEST_WAIT_SECONDS = 60


def next_wait(steps: Sequence[Step]) -> Step | None:
    """For a run that has failed: a notice with its `wait` in seconds, or None to let it fail.

    A notice after an error lets `decide` make the call again.
    """
    error = next(branch.last for branch in branches_of(steps) if branch.has_failed and branch.last)
    problem = problem_of(error)
    since = max((at + 1 for at, step in enumerate(steps) if step.type == "tool_result"), default=0)
    worked = _seconds(steps[:since], "model_call", "tool_result")
    own = [step for step in steps[since:] if "copied" not in step.data]  # A fork starts afresh.
    waited = _seconds(own, "error") + sum(step.data.get("wait", 0) for step in own)
    patience = LEAST_PATIENCE_SECONDS + worked * PATIENCE_PER_SECOND_WORKED
    backoff = min(FIRST_WAIT_SECONDS + waited, LONGEST_WAIT_SECONDS)
    seconds = round(max(backoff, retry_after(problem)), 1)
    if not may_pass(problem) or waited >= patience or waited + seconds > MOST_PATIENCE_SECONDS:
        return None
    text = f"The upstream is failing, so the run waits {seconds:g} s and tries again."
    return notice("waiting", text, error.branch, wait=seconds)


def _seconds(steps: Sequence[Step], *types: str) -> float:
    return float(sum(step.data.get("seconds", 0) for step in steps if step.type in types))
