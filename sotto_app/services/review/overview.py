"""What the home page shows: traffic over a period, and what needs someone's attention."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from django.db.models import Exists, OuterRef, QuerySet
from django.utils import timezone

from sotto_app.models import RunSkill, Skill, Tally
from sotto_app.services.review.finding import first_id_at
from sotto_app.services.review.indexing import catch_up
from sotto_app.services.review.tallies import Sums, start_of


class Period(NamedTuple):
    title: str
    span: str
    length: int

    def starts(self) -> list[datetime]:
        last = start_of(self.span, timezone.now())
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
    series: dict[tuple[str, str], dict[datetime, Tally]]


def traffic(period: Period) -> Traffic:
    catch_up()
    starts, total = period.starts(), Sums()
    totals: dict[str, dict[str, Sums]] = {"model": defaultdict(Sums), "skill": defaultdict(Sums)}
    series: dict[tuple[str, str], dict[datetime, Tally]] = defaultdict(dict)
    for tally in Tally.objects.filter(span=period.span, start__gte=starts[0]):
        totals[tally.subject][tally.name].add(tally)
        series[tally.subject, tally.name][tally.start] = tally
    for sums in totals["model"].values():
        total.add(sums)
    ranked = {
        subject: dict(sorted(named.items(), key=lambda pair: (-pair[1].runs, pair[0])))
        for subject, named in totals.items()
    }
    return Traffic(starts, total, ranked, dict(series))


def idle_skills(since: datetime) -> QuerySet[Skill]:
    """Skills that could have fired since then, and did not."""
    used = RunSkill.objects.filter(name=OuterRef("name"), run__gte=first_id_at(since))
    return Skill.objects.filter(~Exists(used), current__enabled=True, current__draft=False)
