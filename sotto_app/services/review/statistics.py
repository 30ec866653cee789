"""Traffic statistics: sums of runs by hour and by day, so that the home page reads no run."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple
from uuid import UUID

from django.db.models import BigIntegerField, QuerySet
from django.db.models.functions import Coalesce
from django.utils import timezone

from sotto_app.models import Run, RunSkill, Tally
from sotto_app.services.platform.database import list_ids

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

    def _find_percentile(self, share: float) -> float | None:
        """Return the seconds within which this share of the runs ended."""
        left = self.durations.total() * share
        for bucket in sorted(self.durations, key=int):
            left -= self.durations[bucket]
            if left <= 0:
                return float(BUCKET_RATIO ** int(bucket) / 1000)
        return None

    @property
    def p50_seconds(self) -> float | None:
        return self._find_percentile(0.5)

    @property
    def p95_seconds(self) -> float | None:
        return self._find_percentile(0.95)

    @property
    def failure_percent(self) -> float:
        return 100 * self.failures / (self.runs or 1)


def _round_down(span: str, moment: datetime) -> datetime:
    hour = moment.replace(minute=0, second=0, microsecond=0)
    if span == "hour":
        return hour
    return hour.replace(hour=0)


def add_to_tallies(run_ids: Collection[UUID]) -> None:
    """Count the runs. Call this in a transaction, in one process at a time, once for each run."""
    sums: defaultdict[tuple[str, datetime, str, str, int], Sums] = defaultdict(Sums)
    for (hour, subject, name, team_id), new in _sum_by_hour(run_ids).items():
        for span in ("hour", "day"):
            sums[span, _round_down(span, hour), subject, name, team_id].add(new)
    starts, names = {key[1] for key in sums}, {key[3] for key in sums}
    for old in Tally.objects.filter(span__in=("hour", "day"), start__in=starts, name__in=names):
        if (key := (old.span, old.start, old.subject, old.name, old.team_id)) in sums:
            sums[key].add(old)
    Tally.objects.bulk_create(
        [
            Tally(span=span, start=start, subject=subject, name=name, team_id=team_id, **vars(new))
            for (span, start, subject, name, team_id), new in sums.items()
        ],
        update_conflicts=True,
        unique_fields=["span", "start", "subject", "name", "team_id"],
        update_fields=["runs", "failures", "tokens", "cost", "durations"],
    )


def _sum_by_hour(run_ids: Collection[UUID]) -> dict[tuple[datetime, str, str, int], Sums]:
    skills, listed = defaultdict(list), list_ids(run_ids)
    for run_id, name in RunSkill.objects.filter(run__in=listed).values_list("run", "name"):
        skills[run_id].append(("skill", name))
    sums: defaultdict[tuple[datetime, str, str, int], Sums] = defaultdict(Sums)
    columns = ("id", "created_at", "model", "status", "cost", "duration_ms")
    team = Coalesce("key__team", "team", 0, output_field=BigIntegerField())
    rows = Run.objects.filter(id__in=listed).values_list(
        *columns, "prompt_tokens", "completion_tokens", team
    )
    for id, created_at, model, status, cost, milliseconds, read, written, team_id in rows:
        run = Sums(1, int(status == Run.Status.FAILED), read + written, cost)
        if status == Run.Status.COMPLETED:  # A quick failure would flatter the figure.
            run.durations[str(round(math.log(max(milliseconds or 1, 1), BUCKET_RATIO)))] = 1
        for subject, name in [("model", model), *skills[id]]:
            sums[_round_down("hour", created_at), subject, name, team_id].add(run)
    return sums


class Period(NamedTuple):
    title: str
    span: str
    length: int

    def list_starts(self) -> list[datetime]:
        last = _round_down(self.span, timezone.now())
        step = timedelta(hours=1 if self.span == "hour" else 24)
        return [last - step * back for back in reversed(range(self.length))]


PERIODS = {
    "day": Period("24 hours", "hour", 24),
    "week": Period("7 days", "day", 7),
    "month": Period("30 days", "day", 30),
}


@dataclass(frozen=True, slots=True)
class Traffic:
    starts: list[datetime]
    total: Sums
    # By subject (model or skill), then by name, the busiest first.
    totals: dict[str, dict[str, Sums]]
    series: dict[tuple[str, str], dict[datetime, Sums]]


def load_traffic(visible: QuerySet[Tally], period: Period) -> Traffic:
    starts, total = period.list_starts(), Sums()
    totals: dict[str, dict[str, Sums]] = {"model": defaultdict(Sums), "skill": defaultdict(Sums)}
    series: dict[tuple[str, str], dict[datetime, Sums]] = defaultdict(dict)
    for tally in visible.filter(span=period.span, start__gte=starts[0]):
        totals[tally.subject][tally.name].add(tally)
        series[tally.subject, tally.name].setdefault(tally.start, Sums()).add(tally)
    for sums in totals["model"].values():
        total.add(sums)
    ranked = {
        subject: dict(sorted(named.items(), key=lambda pair: (-pair[1].runs, pair[0])))
        for subject, named in totals.items()
    }
    return Traffic(starts, total, ranked, dict(series))


class Segment(NamedTuple):
    """Part of a bar, in percent of the chart."""

    kind: str
    start: float
    size: float


def stack_segments(kinds: Sequence[str], values: Sequence[float], top: float) -> list[Segment]:
    """Return one bar's segments, on a chart whose scale ends at `top`."""
    segments, start = [], 0.0
    for kind, value in zip(kinds, values, strict=True):
        if value > 0:
            segments.append(Segment(kind, round(start, 2), round(100 * value / top, 2)))
            start += 100 * value / top
    return segments
