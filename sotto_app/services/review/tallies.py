"""Sums of runs by hour and by day, so that the home page reads no run."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime
from uuid import UUID

from sotto_app.models import Run, RunSkill, Tally

# Each bucket of durations is this much wider than the last, so a percentile is within 5%.
BUCKET_RATIO = 1.1


@dataclass
class Sums:
    runs: int = 0
    failures: int = 0
    tokens: int = 0
    cost: float | None = None
    durations: Counter[str] = field(default_factory=Counter)

    def add(self, other: "Sums | Tally") -> None:
        self.runs += other.runs
        self.failures += other.failures
        self.tokens += other.tokens
        if other.cost is not None:
            self.cost = (self.cost or 0) + other.cost
        self.durations.update(other.durations)

    def seconds_for(self, share: float) -> float | None:
        """How long it took for this share of the runs to end."""
        left = self.durations.total() * share
        for bucket in sorted(self.durations, key=int):
            left -= self.durations[bucket]
            if left <= 0:
                return float(BUCKET_RATIO ** int(bucket) / 1000)
        return None

    @property
    def median_seconds(self) -> float | None:
        return self.seconds_for(0.5)

    @property
    def slow_seconds(self) -> float | None:
        return self.seconds_for(0.95)

    @property
    def failure_percent(self) -> float:
        return 100 * self.failures / (self.runs or 1)


def start_of(span: str, moment: datetime) -> datetime:
    hour = moment.replace(minute=0, second=0, microsecond=0)
    return hour if span == "hour" else hour.replace(hour=0)


def add(run_ids: Collection[UUID]) -> None:
    """Call this in a transaction, in one process at a time, and once for each run."""
    sums: defaultdict[tuple[str, datetime, str, str], Sums] = defaultdict(Sums)
    for (hour, subject, name), new in _by_hour(run_ids).items():
        for span in ("hour", "day"):
            sums[span, start_of(span, hour), subject, name].add(new)
    starts, names = {key[1] for key in sums}, {key[3] for key in sums}
    for old in Tally.objects.filter(span__in=("hour", "day"), start__in=starts, name__in=names):
        if (key := (old.span, old.start, old.subject, old.name)) in sums:
            sums[key].add(old)
    Tally.objects.bulk_create(
        [
            Tally(span=span, start=start, subject=subject, name=name, **vars(new))
            for (span, start, subject, name), new in sums.items()
        ],
        update_conflicts=True,
        unique_fields=["span", "start", "subject", "name"],
        update_fields=["runs", "failures", "tokens", "cost", "durations"],
    )


def _by_hour(run_ids: Collection[UUID]) -> dict[tuple[datetime, str, str], Sums]:
    skills = defaultdict(list)
    for run_id, name in RunSkill.objects.filter(run__in=run_ids).values_list("run", "name"):
        skills[run_id].append(("skill", name))
    sums: defaultdict[tuple[datetime, str, str], Sums] = defaultdict(Sums)
    columns = ("id", "created_at", "model", "status", "cost", "duration_ms")
    rows = Run.objects.filter(id__in=run_ids).values_list(
        *columns, "prompt_tokens", "completion_tokens"
    )
    for id, created_at, model, status, cost, milliseconds, read, written in rows:
        run = Sums(1, int(status == Run.Status.FAILED), read + written, cost)
        if status == Run.Status.COMPLETED:  # A quick failure would flatter the figure.
            run.durations[str(round(math.log(max(milliseconds or 1, 1), BUCKET_RATIO)))] = 1
        for subject, name in [("model", model), *skills[id]]:
            sums[start_of("hour", created_at), subject, name].add(run)
    return sums
