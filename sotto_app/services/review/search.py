"""Filtering and searching runs, for the admin's list, the API and `sotto runs export`.

A page takes a time that does not grow with the number of runs. Nothing is counted and no offset is
used: a page walks an index that is already in the order of the list, starting beside the last run
of the page before.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple
from uuid import UUID

from django import forms
from django.db.models import Exists, F, OuterRef, Q, QuerySet, Subquery

from sotto_app.core.codec import make_storable
from sotto_app.core.fields import parse_run_id
from sotto_app.models import (
    JudgeScore,
    Rating,
    Run,
    RunLabel,
    RunSkill,
    SearchEntry,
    Skill,
    SkillVersion,
    StoredStep,
)
from sotto_app.services.review import scores
from sotto_app.services.review.indexing import (
    catch_up,
    filter_by_phrases,
    match_entries,
    split_words,
)
from sotto_app.services.review.sessions import match_session
from sotto_app.services.skills.catalog import build_usage_filter

SCORES = {"low": (1, 2), "high": (4, 5), "rated": (1, 2, 3, 4, 5)} | {
    str(score): (score,) for score in range(1, 6)
}
JUDGE_SCORES = {"low": Q(score__lte=2), "high": Q(score__gte=4), "scored": Q(score__isnull=False)}
UNRATED = "unrated"
MAX_NUMBER = 2**31 - 1

MAX_SORTED = 500  # Sorting this many runs is faster than walking the list until they turn up.
FIRST_WINDOW = 500
MAX_WORDS = 64
PHRASE_BATCH = 100
MAX_PHRASE_CANDIDATES = 2000  # runs that one page reads in search of a phrase
_PHRASE = re.compile('["\u201c\u201e]([^"\u201c\u201d]+)["\u201c\u201d]')


@dataclass(frozen=True, slots=True)
class Filters:
    q: str = ""
    status: str = ""
    model: str = ""
    skill: str = ""
    version: int | None = None
    tool: str = ""
    key: int | None = None
    end_user: str = ""
    metadata: tuple[tuple[str, str], ...] = ()
    score: str = ""  # by people
    judge: int | None = None
    judge_score: str = ""
    since: datetime | None = None
    until: datetime | None = None
    min_seconds: float | None = None
    max_seconds: float | None = None
    min_cost: float | None = None
    max_cost: float | None = None
    conversation: UUID | None = None
    session: str = ""


class _Text(forms.CharField):
    """A text filter, in which NUL is looked for as it was stored."""

    def to_python(self, value: Any) -> str:
        return make_storable(super().to_python(value) or "")


class _RunId(forms.UUIDField):
    def to_python(self, value: Any) -> Any:
        with suppress(ValueError):
            return parse_run_id(str(value))
        return super().to_python(value)


class _End(forms.DateTimeField):
    """The end of a period. A day without a time includes that day."""

    def to_python(self, value: Any) -> datetime | None:
        moment = super().to_python(value)
        if moment and ":" not in str(value) and moment.year < datetime.max.year:
            return moment + timedelta(days=1)
        return moment


def _make_count_field(label: str) -> forms.Field:
    return forms.IntegerField(label=label, min_value=0, max_value=MAX_NUMBER)


def _make_amount_field(label: str) -> forms.Field:
    return forms.FloatField(label=label, min_value=0, max_value=MAX_NUMBER)


class FilterForm(forms.Form):
    q = _Text(
        label="Search", help_text="Words or quoted phrases in the request, thinking or answer."
    )
    status = forms.ChoiceField(choices=[("", "Any status"), *Run.Status.choices])
    model = _Text()
    skill = _Text(help_text="A name, or name@version.")
    version = _make_count_field("Skill version")
    tool = _Text()
    key = _make_count_field("API key")
    end_user = _Text()
    metadata = forms.Field(help_text="name=value, with commas between several.")
    score = forms.ChoiceField(
        choices=[
            *(("", "Any score"), (UNRATED, "Not rated yet"), ("rated", "Rated")),
            *(("low", "Low (1 or 2)"), ("high", "High (4 or 5)")),
            *((str(score), f"Exactly {score}") for score in range(1, 6)),
        ]
    )
    judge = _make_count_field("Judge")
    judge_score = forms.ChoiceField(
        label="Judge's score",
        choices=[
            *(("", "With or without"), ("low", "Low (1 or 2)")),
            *(("high", "High (4 or 5)"), ("scored", "Scored")),
        ],
        help_text="A model's score. `score` is people's.",
    )
    since = forms.DateTimeField(label="From", help_text="A day or a time, in UTC.")
    until = _End(label="To", help_text="A day, which is included, or a time.")
    min_seconds = _make_amount_field("Seconds, at least")
    max_seconds = _make_amount_field("Seconds, at most")
    min_cost = _make_amount_field("Cost in dollars, at least")
    max_cost = _make_amount_field("Cost in dollars, at most")
    conversation = _RunId()
    session = _Text()

    def __init__(self, given: Mapping[str, Any]) -> None:
        # `search` and `status__exact` are what DRF and Django's own lists call these.
        aliases = {"search": "q", "status__exact": "status"}
        super().__init__({aliases.get(name, name): given[name] for name in given})
        for field in self.fields.values():
            field.required = False

    def clean_metadata(self) -> tuple[tuple[str, str], ...]:
        text = (self.cleaned_data["metadata"] or "").strip()
        pairs = [pair.partition("=") for pair in re.split(r",(?=[^,=]+=)", text) if pair]
        if len(pairs) > 16 or not all(sign for _, sign, _ in pairs):
            raise forms.ValidationError("Write up to 16 pairs as name=value, such as plan=pro.")
        return tuple((name.strip(), make_storable(value.strip())) for name, _, value in pairs)

    def clean(self) -> None:
        given = self.cleaned_data
        if named := re.fullmatch(r"(.+)@([0-9]{1,9})", given.get("skill", "")):
            given["skill"], given["version"] = named[1], int(named[2])
        if given.get("version") is not None and not given.get("skill"):
            self.add_error("version", "Name the skill too.")

    def describe_errors(self) -> str:
        return " ".join(f"{name}: {' '.join(map(str, why))}" for name, why in self.errors.items())

    def to_filters(self) -> Filters:
        return Filters(**self.cleaned_data)


class Page(NamedTuple):
    ids: list[UUID]  # the newest first
    newer_than: UUID | None  # where the page before it starts, if there is one
    older_than: UUID | None


def _find_ids(
    visible: QuerySet[Run],
    filters: Filters,
    count: int,
    beside: UUID | None = None,
    newer: bool = False,
) -> list[UUID]:
    """Return the ids of the matches that are older (or newer) than `beside`, the nearest first."""
    runs, related = _filter_columns(visible, filters), _list_related_rows(filters)
    if filters.q:
        if pasted := _find_pasted_run(filters.q):
            runs = runs.filter(id=pasted)
        else:
            return _search(filters.q, _filter_related(runs, related), count, beside, newer)
    bounds = _compute_id_bounds(filters)
    if beside:
        bounds["gt" if newer else "lt"] = beside
    rows, column = _filter_related(runs, related), "id"
    if related and not (filters.q or filters.end_user or filters.conversation or filters.session):
        others = _filter_related(runs, related[1:]).filter(id=OuterRef("run"))
        rows, column = related[0].filter(Exists(others)).distinct(), "run_id"
    rows = rows.filter(**{f"{column}__{side}": id for side, id in bounds.items()})
    ordered = rows.order_by(column if newer else f"-{column}")
    return list(ordered.values_list(column, flat=True)[:count])


def find_page(
    visible: QuerySet[Run],
    filters: Filters,
    size: int,
    beside: UUID | None = None,
    newer: bool = False,
) -> Page:
    ids, last_read = _find_matches(visible, filters, size + 1, beside, newer)
    if len(ids) > size:
        ids, last_read = ids[:size], ids[size - 1]
    back = ids[0] if ids and beside else None
    if newer:
        return Page(ids[::-1], last_read, back)
    return Page(ids, back, last_read)


def _find_matches(
    visible: QuerySet[Run], filters: Filters, count: int, beside: UUID | None, newer: bool
) -> tuple[list[UUID], UUID | None]:
    """Return up to `count` matches, and where to go on if a search for a phrase gave up early."""
    phrases = [phrase for phrase in _PHRASE.findall(filters.q) if split_words(phrase)]
    if not phrases:
        return _find_ids(visible, filters, count, beside, newer), None
    found: list[UUID] = []
    for _ in range(0, MAX_PHRASE_CANDIDATES, PHRASE_BATCH):
        candidates = _find_ids(visible, filters, PHRASE_BATCH, beside, newer)
        found += filter_by_phrases(candidates, phrases)
        if len(found) >= count or len(candidates) < PHRASE_BATCH:
            return found[:count], None
        beside = candidates[-1]
    return found, beside


def find_batches(
    visible: QuerySet[Run],
    filters: Filters,
    size: int,
    beside: UUID | None = None,
    newer: bool = False,
) -> Iterator[list[UUID]]:
    """Yield the ids of every match that is older (or newer) than `beside`, a page at a time."""
    while True:
        page = find_page(visible, filters, size, beside, newer)
        if page.ids:
            yield page.ids
        beside = page.newer_than if newer else page.older_than
        if beside is None:
            return


def load_in_order(runs: QuerySet[Run], ids: list[UUID]) -> list[Run]:
    found = runs.in_bulk(ids)
    return [found[id] for id in ids if id in found]


def compute_first_id(moment: datetime) -> UUID:
    """Return the lowest id of a run made at this moment. An id begins with its time."""
    return UUID(int=max(0, int(moment.timestamp() * 1000)) << 80)


def _compute_id_bounds(filters: Filters) -> dict[str, UUID]:
    bounds = {}
    if filters.since:
        bounds["gte"] = compute_first_id(filters.since)
    if filters.until:
        bounds["lte"] = compute_first_id(filters.until)
    return bounds


def _find_pasted_run(text: str) -> UUID | None:
    try:
        id = parse_run_id(text)
    except ValueError:
        return None
    return id if Run.objects.filter(id=id).exists() else None


def _filter_columns(visible: QuerySet[Run], filters: Filters) -> QuerySet[Run]:
    """Apply the conditions on a run's own row."""
    names = ("status", "model", "key", "end_user", "conversation")
    equal = {name: value for name in names if (value := getattr(filters, name)) not in ("", None)}
    runs = visible.filter(
        **equal, **{f"id__{s}": id for s, id in _compute_id_bounds(filters).items()}
    )
    if not (filters.session or filters.conversation or "judge" in dict(filters.metadata)):
        # A judge's own run repeats the text of another, so it is listed only when asked for.
        runs = runs.filter(~Q(origin=scores.ORIGIN) | Q(id=_find_pasted_run(filters.q)))
    if filters.session:
        runs = runs.filter(match_session(filters.session))
    if filters.end_user:
        runs = runs.filter(end_user__gt="")  # the condition of its index
    if filters.score == UNRATED:
        runs = runs.filter(~Exists(Rating.objects.filter(run=OuterRef("id"), score__isnull=False)))
    seconds = (filters.min_seconds, filters.max_seconds)
    runs = _filter_range(
        runs, "duration_ms", *(None if s is None else round(s * 1000) for s in seconds)
    )
    return _filter_range(runs, "cost", filters.min_cost, filters.max_cost)


def _filter_range(
    runs: QuerySet[Run], column: str, low: float | None, high: float | None
) -> QuerySet[Run]:
    """Filter by a range, through the column's index only if the range holds few runs."""

    def within(name: str) -> Q:
        sides = {f"{name}__gte": low, f"{name}__lte": high}
        return Q(**{side: value for side, value in sides.items() if value is not None})

    if low is None and high is None:
        return runs
    few = list(Run.objects.filter(within(column)).order_by(column).values_list("id")[:MAX_SORTED])
    if len(few) < MAX_SORTED:
        return runs.filter(id__in=[id for (id,) in few])
    # Adding nothing keeps the database from sorting all that the column's index would give it.
    return runs.alias(**{f"plain_{column}": F(column) + 0}).filter(within(f"plain_{column}"))


def _list_related_rows(filters: Filters) -> list[QuerySet[Any]]:
    """Return the matching rows for each condition on another table, the likely rarest first."""
    related: list[QuerySet[Any]] = [
        RunLabel.objects.filter(digest=RunLabel.compute_digest(*pair)) for pair in filters.metadata
    ]
    if filters.score in SCORES:
        related.append(Rating.objects.filter(score__in=SCORES[filters.score]))
    if filters.judge_score or filters.judge is not None:
        judged = JudgeScore.objects.filter(JUDGE_SCORES[filters.judge_score or "scored"])
        if filters.judge is not None:
            # Adding nothing keeps the database from sorting all of that judge's scores.
            judged = judged.alias(plain_judge=F("judge_id") + 0).filter(plain_judge=filters.judge)
        related.append(judged)
    if filters.tool:
        related.append(StoredStep.objects.filter(type="tool_call", name=filters.tool))
    if filters.skill:
        version = {} if filters.version is None else {"version": filters.version}
        related.append(RunSkill.objects.filter(build_usage_filter(filters.skill), **version))
    return related


def _filter_related(runs: QuerySet[Run], related: list[QuerySet[Any]]) -> QuerySet[Any]:
    return runs.filter(*(Exists(rows.filter(run=OuterRef("id"))) for rows in related))


def _search(
    text: str, runs: QuerySet[Run], count: int, beside: UUID | None, newer: bool
) -> list[UUID]:
    """Search in the order in which runs ended. A common word fills a page from one window."""
    words = split_words(text)[:MAX_WORDS]
    if not words:
        return []
    if beside is None:
        catch_up()
    found: list[UUID] = []
    for first, last in _walk_windows(beside, newer):
        entries = match_entries(words, first, last)
        entries = entries.filter(Exists(runs.filter(id=OuterRef("run"))))
        # Past the first window the words are rare, so their index beats a walk in order.
        number = F("id") + 0 if last - first >= FIRST_WINDOW else F("id")
        ordered = entries.order_by(number.asc() if newer else number.desc()).values_list(
            "run", flat=True
        )
        found += ordered[: count - len(found)]
        if len(found) == count:
            break
    return found


def _walk_windows(beside: UUID | None, newer: bool) -> Iterator[tuple[int, int]]:
    """Yield ranges of entry numbers that lead away from a run, each ten times wider."""
    numbers = SearchEntry.objects.order_by("-id").values_list("id", flat=True)
    top, width = numbers.first() or 0, FIRST_WINDOW
    edge: int | None = top + 1
    if beside:
        edge = numbers.filter(run=beside).first()
    if edge is None:  # That run is deleted, or has not ended: take its neighbour's place.
        edge = numbers.filter(run__lt=beside).order_by("-run_id").first() or 0
        if not newer:
            edge += 1
    while newer and edge < top:
        yield edge + 1, edge + width
        edge, width = edge + width, width * 10
    while not newer and edge > 1:
        yield edge - width, edge - 1
        edge, width = edge - width, width * 10


def find_idle_skills(uses: QuerySet[RunSkill], since: datetime) -> QuerySet[Skill]:
    """Return the skills that could have fired since then, and did not."""
    # A run has the name that its skill had then. Asking for one row makes each an index lookup.
    recent = uses.filter(name=OuterRef("name"), run__gte=compute_first_id(since)).order_by("run_id")
    versions = SkillVersion.objects.alias(use=Subquery(recent.values("run")[:1]))
    used = versions.filter(skill=OuterRef("pk"), use__isnull=False)
    return Skill.objects.filter(~Exists(used), live__enabled=True)
