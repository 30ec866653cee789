"""Finding what a skill answered badly and well, and holding part of that out."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from uuid import UUID

from django.db.models import Exists, OuterRef, QuerySet

from sotto_app.core.codec import make_storable
from sotto_app.core.errors import RequestError
from sotto_app.core.messages import extract_text, split_boilerplate
from sotto_app.models import (
    Case,
    Evaluation,
    ImprovementCase,
    JudgeScore,
    Rating,
    Run,
    RunSkill,
    Skill,
    Trial,
)
from sotto_app.services.access.keys import Caller
from sotto_app.services.access.visibility import visible_to
from sotto_app.services.evaluations.cases import choose_expectation, copy_request
from sotto_app.services.runs.forks import extract_answer, load_trace
from sotto_app.services.skills.catalog import build_usage_filter
from sotto_app.skills.words import split_words, trim_middle

Source = ImprovementCase.Source

ORIGIN = "improvement"
MAX_BAD_CASES, MAX_GOOD_CASES = 40, 20
MIN_BAD_CASES = 3  # one to read, one to choose by, and one to report
MAX_RUNS = 100  # that are read, of each kind
MAX_EVALUATIONS = 20
MAX_EXPECTED_CHARACTERS = 4000
SHARED_WORDS = 0.7

STILL_GOOD = "It does not contradict this answer, which was rated good. It may say more.\n\n{}"


@dataclass(slots=True)
class FoundCases:
    """Unsaved cases, no two of which make the same request."""

    bad: list[ImprovementCase] = field(default_factory=list)
    good: list[ImprovementCase] = field(default_factory=list)
    models: Counter[str] = field(default_factory=Counter)  # that gave the bad answers
    duplicates: int = 0
    without_note: int = 0
    _requests: list[list[frozenset[str]]] = field(default_factory=list)

    @property
    def usual_model(self) -> str:
        return next((name for name, _ in self.models.most_common(1)), "")

    @property
    def is_enough(self) -> bool:
        return len(self.bad) >= MIN_BAD_CASES

    def is_full(self, was_bad: bool) -> bool:
        if was_bad:
            return len(self.bad) >= MAX_BAD_CASES
        return len(self.good) >= MAX_GOOD_CASES

    def add(self, case: ImprovementCase, model: str) -> None:
        """Add a case unless it repeats a request, and hold out two of every five."""
        if self.is_full(case.was_bad):
            return
        requests = _list_requests(case)
        if any(_is_repeat(requests, known) for known in self._requests):
            self.duplicates += 1
            return
        self._requests.append(requests)
        cases = self.bad if case.was_bad else self.good
        case.is_held_out = len(cases) % 5 in (1, 3)
        cases.append(case)
        if case.was_bad:
            self.models[model] += 1

    def describe(self) -> str:
        text = f"Found {len(self.bad)} bad and {len(self.good)} good answers."
        if by_model := sum(case.source == Source.JUDGE for case in self.bad):
            text += f" A model, not a person, scored {by_model} of the bad ones."
        if self.duplicates:
            text += f" Left out for repeating a request: {self.duplicates}."
        if self.without_note:
            text += f" Left out for a low rating with no note to judge by: {self.without_note}."
        return text


def find_cases(skill: Skill, team_id: int | None, reads_runs: bool) -> FoundCases:
    """Return one team's newest cases. Bad come before good, and people before models."""
    found, team = FoundCases(), Caller(teams=(team_id,))
    used = RunSkill.objects.filter(build_usage_filter(skill.name)).values("run")
    runs = visible_to(Run.objects.filter(id__in=used, keeps_text=True), team)
    readable = runs.filter(status=Run.Status.COMPLETED).exclude(origin=ORIGIN)
    if not reads_runs:
        readable = readable.none()
    rated = Rating.objects.filter(run=OuterRef("id"), score__isnull=False)
    judged_low = JudgeScore.objects.filter(run=OuterRef("id"), score__lte=Rating.Score.POOR)
    tested = list(_iterate_test_cases(runs, team))

    low = rated.filter(score__lte=Rating.Score.POOR)
    found.without_note = readable.filter(Exists(low), ~Exists(low.exclude(note=""))).count()
    _add_runs(found, readable.filter(Exists(low.exclude(note=""))), was_bad=True)
    for case, model in tested:
        if case.was_bad:
            found.add(case, model)
    _add_runs(found, readable.filter(Exists(judged_low), ~Exists(rated)), was_bad=True)
    for case, model in tested:
        if not case.was_bad:
            found.add(case, model)
    below_good = rated.filter(score__lt=Rating.Score.GOOD)
    _add_runs(found, readable.filter(Exists(rated), ~Exists(below_good)), was_bad=False)
    return found


def _add_runs(found: FoundCases, runs: QuerySet[Run], was_bad: bool) -> None:
    for run in runs.prefetch_related("ratings", "judge_scores")[:MAX_RUNS]:
        if found.is_full(was_bad):
            return
        try:
            plan, steps = load_trace(run)
        except RequestError:  # It has just been erased, or a newer version of Sotto made it.
            continue
        copy = copy_request(plan, steps)
        case = ImprovementCase(
            source_run_id=run.id,
            was_bad=was_bad,
            is_masked=run.is_masked,
            messages=copy.messages,
            context=copy.context,
            check_kind=Case.Check.JUDGE,
        )
        _set_expectation(case, run, make_storable(extract_answer(run, steps).strip()))
        if case.expected:
            found.add(case, run.model)


def _set_expectation(case: ImprovementCase, run: Run, answer: str) -> None:
    ratings = [rating for rating in run.ratings.all() if rating.score]
    if case.was_bad:
        ratings = [each for each in ratings if each.note and (each.score or 0) <= Rating.Score.POOR]
    by_users = [each for each in ratings if each.source == Rating.Source.APPLICATION]
    case.feedback = "\n\n".join(rating.note for rating in by_users)
    case.source = Source.APPLICATION if by_users == ratings else Source.REVIEWER
    notes = [(rating.score or 0, rating.note) for rating in ratings]
    if not ratings:
        case.source = Source.JUDGE
        notes = [(each.score, each.reason) for each in run.judge_scores.all() if each.score]
    expected = STILL_GOOD.format(answer)
    if case.was_bad:
        expected = choose_expectation("", notes).text
    case.expected = trim_middle(expected, MAX_EXPECTED_CHARACTERS)


def _iterate_test_cases(runs: QuerySet[Run], team: Caller) -> Iterator[tuple[ImprovementCase, str]]:
    """Yield each test case that one of the runs answered, by its newest verdict, with the model."""
    graded = (Trial.Verdict.PASSED, Trial.Verdict.FAILED)
    trials = Trial.objects.filter(run_id__in=runs.values("id"), verdict__in=graded)
    evaluations = visible_to(Evaluation.objects.filter(id__in=trials.values("evaluation")), team)
    seen: set[int] = set()
    for evaluation in evaluations[:MAX_EVALUATIONS].iterator(1):
        for verdict in graded[::-1]:
            for trial in trials.filter(evaluation=evaluation, verdict=verdict)[:MAX_RUNS]:
                case = _load_current(Case(**evaluation.cases[trial.case]), team)
                if case and case.expected and case.pk not in seen:
                    if case.pk:
                        seen.add(case.pk)
                    model = evaluation.variants[trial.variant]["model"]
                    yield _copy_test_case(case, evaluation, trial), model


def _load_current(frozen: Case, team: Caller) -> Case | None:
    """Return a case as its set has it now. One that came from a file is in no set."""
    if frozen.pk is None:
        return frozen
    return visible_to(Case.objects.filter(pk=frozen.pk), team).first()


def _copy_test_case(case: Case, evaluation: Evaluation, trial: Trial) -> ImprovementCase:
    parameters = case.context.get("parameters", {}) | evaluation.parameters
    return ImprovementCase(
        source=Source.TEST_CASE,
        source_run_id=UUID(str(case.source_run_id)) if case.source_run_id else None,
        was_bad=trial.verdict == Trial.Verdict.FAILED,
        messages=case.messages,
        context=case.context | {"parameters": parameters},
        check_kind=case.check_kind,
        expected=case.expected,
    )


def _list_requests(case: ImprovementCase) -> list[frozenset[str]]:
    """Return the words of each user message, in order."""
    texts = [extract_text(message) for message in case.messages if message["role"] == "user"]
    own_words = (split_boilerplate(text)[0] or text for text in texts or [""])
    return [frozenset(split_words(trim_middle(text))) for text in own_words]


def _is_repeat(one: list[frozenset[str]], other: list[frozenset[str]]) -> bool:
    """Tell whether either conversation's last request is anywhere in the other."""
    pairs = [(one[-1], each) for each in other] + [(other[-1], each) for each in one]
    return any(_is_same_request(*sorted(pair, key=len)) for pair in pairs)


def _is_same_request(shorter: frozenset[str], longer: frozenset[str]) -> bool:
    # An added word, such as "please", changes little. A replaced word may change the subject.
    return shorter <= longer and len(shorter) >= SHARED_WORDS * len(longer)
