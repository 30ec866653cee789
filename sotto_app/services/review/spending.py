"""Where a run's time and tokens went."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sotto_app.core.usage import Usage
from sotto_app.services.review.story import Scene

MOST_BARS = 10


@dataclass(frozen=True, slots=True)
class Spent:
    label: str
    kind: str  # model, tool or error
    position: int
    start: float  # seconds of work before it
    seconds: float
    usage: Usage = field(default_factory=Usage)
    count: int = 1


def spending_of(scenes: Sequence[Scene]) -> list[Spent]:
    """Each call in the order of time, or for a long run the sum for each kind of call."""
    calls = sorted(filter(None, map(_spent, scenes)), key=lambda call: call.start)
    return _without_waits(calls) if len(calls) <= MOST_BARS else _summed(calls)


def _spent(scene: Scene) -> Spent | None:
    data = (scene.result or scene).step.data
    if "seconds" not in data:
        return None
    when = (scene.position, data.get("started", 0), data["seconds"])
    if scene.step.type == "model_call":
        return Spent(scene.branch or scene.purpose, "model", *when, scene.usage)
    if scene.step.type == "error":
        return Spent("Failed attempt", "error", *when)
    return Spent(scene.step.name, "error" if scene.trouble else "tool", *when)


def _without_waits(calls: list[Spent]) -> list[Spent]:
    """An hour spent waiting for approval would leave every bar too thin to see."""
    placed, skipped, reached = [], 0.0, 0.0
    for call in calls:
        skipped += max(0, call.start - reached)
        reached = max(reached, call.start + call.seconds)
        placed.append(replace(call, start=call.start - skipped))
    return placed


def _summed(calls: list[Spent]) -> list[Spent]:
    sums: dict[tuple[str, str], Spent] = {}
    for call in calls:
        if (call.label, call.kind) not in sums and len(sums) >= MOST_BARS:
            call = replace(call, label="All others", kind="tool")
        if so_far := sums.get((call.label, call.kind)):
            seconds, usage = so_far.seconds + call.seconds, so_far.usage + call.usage
            call = replace(so_far, seconds=seconds, usage=usage, count=so_far.count + 1)
        sums[call.label, call.kind] = replace(call, start=0)
    return list(sums.values())
