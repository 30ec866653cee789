"""Choosing the runs that judges score, and summing up their scores beside people's ratings."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple
from uuid import UUID

from django.db.models import Count, OuterRef, QuerySet, Subquery
from django.utils import timezone

from sotto_app.models import (
    Judge,
    JudgeScore,
    JudgeTally,
    JudgeUsage,
    Rating,
    Run,
    RunSkill,
    Skill,
    SkillVersion,
)
from sotto_app.services.access.keys import Caller, matches
from sotto_app.services.access.limits import truncate_to_month
from sotto_app.services.access.visibility import visible_to
from sotto_app.services.platform.cache import Cached
from sotto_app.services.runs import embeddings, forks
from sotto_app.services.skills.catalog import build_usage_filter

ORIGIN = "judge"  # of a judge's own runs
MAX_QUEUED = 10_000  # for one judge

# Figures read only the latest rows, so that their time does not grow with the number of runs.
RECENT_SCORES = 1000
RATINGS_FOR_AGREEMENT = 10_000
RATINGS_FOR_VERSIONS = 50_000
MAX_VERSIONS = 50

# A fall must be large enough to matter, and too large for chance.
MIN_FALL = 0.5
MIN_STANDARD_ERRORS = 3
MIN_COMPARED = 10

Status = JudgeScore.Status

enabled_judges = Cached(lambda: list(Judge.objects.filter(enabled=True)), "judges")


# Sampling


def queue_scores(run_ids: Collection[UUID]) -> None:
    """Queue the ended runs for the judges that want them. Call this once for each run."""
    # Not from the cache: a row for a judge that was just deleted would fail the whole transaction.
    judges = list(Judge.objects.filter(enabled=True))
    if not judges:
        return
    # The runs of evaluations, judges and the playground have no key.
    live = Run.objects.filter(id__in=run_ids, key__keep_no_text=False, keeps_text=True)
    answered = live.filter(status=Run.Status.COMPLETED).exclude(
        origin__in=(forks.ORIGIN, embeddings.ORIGIN, "compaction")
    )
    read = answered.only("created_at", "model", "metadata", "key__name", "key__team")
    runs = list(read.select_related("key").prefetch_related("skills").order_by("id"))
    for judge in judges:
        if wanted := [run for run in runs if _is_sampled(judge, run) and _fits_filter(judge, run)]:
            room = max(0, MAX_QUEUED - judge.scores.filter(status=Status.QUEUED).count())
            JudgeScore.objects.bulk_create(
                JudgeScore(judge=judge, judge_version=judge.version, run=run)
                for run in wanted[:room]
            )


def _is_sampled(judge: Judge, run: Run) -> bool:
    """Draw from the id's random end, so that two judges with the same share get the same runs."""
    return run.id.int % 2**32 < judge.sample_percent / 100 * 2**32


def _fits_filter(judge: Judge, run: Run) -> bool:
    assert run.key
    named = (
        (judge.only_models, [run.model]),
        (judge.only_keys, [run.key.name]),
        (judge.only_skills, [skill.name for skill in run.skills.all()]),
    )
    return (
        run.key.team_id == judge.team_id
        and run.created_at >= judge.enabled_at
        and judge.only_metadata.items() <= run.metadata.items()
        and all(any(matches(only, name) for name in names) for only, names in named if only)
    )


# Figures


class Scores:
    """How often each score from 1 to 5 was given."""

    def __init__(self, given: Iterable[int] = ()) -> None:
        self.counts = Counter(given)

    @property
    def total(self) -> int:
        return self.counts.total()

    @property
    def mean(self) -> float | None:
        if not self.total:
            return None
        return self._average()

    @property
    def low(self) -> int:
        return self.counts[1] + self.counts[2]

    def measure_fall(self, earlier: "Scores") -> float:
        """Return how far the mean is below the earlier one, or 0 if there are too few to tell."""
        if min(self.total, earlier.total) < MIN_COMPARED:
            return 0
        return earlier._average() - self._average()

    def is_lower_than(self, earlier: "Scores") -> bool:
        if (fall := self.measure_fall(earlier)) < MIN_FALL:
            return False
        error = math.sqrt(self._compute_squared_error() + earlier._compute_squared_error())
        return fall >= MIN_STANDARD_ERRORS * error

    def _average(self) -> float:
        return sum(score * count for score, count in self.counts.items()) / self.total

    def _compute_squared_error(self) -> float:
        mean, size = self._average(), self.total
        squares = sum(count * (score - mean) ** 2 for score, count in self.counts.items())
        return squares / (size - 1) / size


def list_recent_scores(judge: Judge) -> list[int]:
    """Return the latest scores under the judge's present rubric and model, the newest first."""
    latest = judge.scores.filter(status=Status.SCORED).order_by("-id")[:RECENT_SCORES]
    rows = latest.values_list("score", "judge_version")
    return [score for score, version in rows if score and version == judge.version]


def load_judge_spending(judge: Judge) -> float:
    usage = JudgeUsage.objects.filter(judge=judge, month=truncate_to_month(timezone.now()))
    return usage.values_list("cost", flat=True).first() or 0.0


class Agreement(NamedTuple):
    """Of people's ratings of runs that a judge scored, how many are on its side of 3, or both 3."""

    agreed: int
    compared: int

    def __str__(self) -> str:
        if not self.compared:
            return "Nobody has yet rated a run that the judge scored."
        share = self.agreed / self.compared
        counts = f"{self.agreed:,} of {self.compared:,}"
        return f"The judge agrees with {counts} ratings by people ({share:.0%})."


def measure_agreement(judge_id: int, version: int) -> Agreement:
    own = JudgeScore.objects.filter(run=OuterRef("run"), judge=judge_id, judge_version=version)
    ratings = _filter_latest_ratings(RATINGS_FOR_AGREEMENT)
    agreed = compared = 0
    for rated, judged, count in _count_ratings(ratings, own.values("score")):
        compared += count
        if (rated < 3, rated > 3) == (judged < 3, judged > 3):
            agreed += count
    return Agreement(agreed, compared)


def _filter_latest_ratings(count: int) -> QuerySet[Rating]:
    last = Rating.objects.order_by("-id").values_list("id", flat=True).first() or 0
    return Rating.objects.filter(id__gt=last - count)


def _count_ratings(ratings: QuerySet[Rating], lookup: QuerySet) -> list[tuple[int, int, int]]:
    """Count ratings by their score and by a value that is looked up for each one's run.

    With a join, the database might start from the other table, which can have a row for every run.
    """
    found = ratings.annotate(value=Subquery(lookup.order_by()[:1])).order_by()
    rows = found.values_list("score", "value").annotate(Count("id"))
    return [(score, value, count) for score, value, count in rows if score and value]


def load_judge_figures(judge: Judge) -> "JudgeFigures":
    statuses = judge.scores.order_by().values_list("status").annotate(Count("id"))
    return JudgeFigures(
        dict.fromkeys(Status.values, 0) | dict(statuses),
        Scores(list_recent_scores(judge)),
        measure_agreement(judge.pk, judge.version),
    )


@dataclass(frozen=True, slots=True)
class JudgeFigures:
    statuses: dict[str, int]  # how many stored runs have each
    recent: Scores
    agreement: Agreement


# A skill's scores by version


@dataclass(slots=True)
class Cell:
    version: SkillVersion
    scores: Scores
    judge: Judge | None
    lower_than: SkillVersion | None = None  # the last version that had enough scores to compare


@dataclass(frozen=True, slots=True)
class Column:
    """The scores of people, or of one version of one judge, for each of a skill's versions."""

    cells: list[Cell]
    judge: Judge | None = None
    judge_version: int = 0

    @property
    def is_current(self) -> bool:
        return self.judge is None or self.judge.version == self.judge_version


def load_version_scores(skill: Skill, caller: Caller) -> list[Column]:
    """Return people's column and then the judges'. Each has the newest version first."""
    used = build_usage_filter(skill.name)
    published = skill.versions.filter(draft=False).only("skill", "name", "number", "created_at")
    versions = list(published[:MAX_VERSIONS])
    ratings = _filter_latest_ratings(RATINGS_FOR_VERSIONS)
    uses = visible_to(RunSkill.objects.filter(used, run=OuterRef("run")), caller)
    columns = [Column(_build_cells(versions, _count_ratings(ratings, uses.values("version"))))]
    shown = {(version.name, version.number) for version in versions}
    tallies = JudgeTally.objects.filter(skill_name__in={name for name, _ in shown})
    counts = defaultdict(list)
    for tally in visible_to(tallies, caller).select_related("judge"):
        if (tally.skill_name, tally.skill_version) in shown:
            row = (tally.score, tally.skill_version, tally.runs)
            counts[tally.judge, tally.judge_version].append(row)
    for judge, number in sorted(counts, key=lambda pair: (pair[0].name, -pair[1])):
        columns.append(Column(_build_cells(versions, counts[judge, number], judge), judge, number))
    return columns


def _build_cells(
    versions: list[SkillVersion], counts: Iterable[tuple[int, int, int]], judge: Judge | None = None
) -> list[Cell]:
    by_number: defaultdict[int, Scores] = defaultdict(Scores)
    for score, number, count in counts:
        by_number[number].counts[score] += count
    cells = [Cell(version, by_number[version.number], judge) for version in versions]
    for later, earlier in pairwise(cell for cell in cells if cell.scores.total >= MIN_COMPARED):
        if later.scores.is_lower_than(earlier.scores):
            later.lower_than = earlier.version
    return cells
