"""Adding cases to a test set, and choosing what a case that comes from a run expects."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import NamedTuple

from asgiref.sync import async_to_sync
from django.db import transaction

from sotto_app.core import codec
from sotto_app.core.answers import extract_final_number
from sotto_app.core.codec import make_storable
from sotto_app.core.errors import RequestError
from sotto_app.core.messages import strip_native
from sotto_app.core.plan import Plan
from sotto_app.core.steps import Step
from sotto_app.models import Case, Rating, Run, Team, TestSet
from sotto_app.services.access.visibility import get_team_id
from sotto_app.services.evaluations.checks import parse_expected_number
from sotto_app.services.runs import embeddings, forks
from sotto_app.services.runs.forks import extract_answer, load_answer, load_trace

SAVED_RUNS = "Saved runs"
MAX_SAVED_RUNS = 1000  # At once.
MAX_EXACT_CHARACTERS = 30  # A longer answer is rarely worded the same way twice.


class Expectation(NamedTuple):
    kind: str
    text: str


NOT_SAID = Expectation(Case.Check.ANSWER, "")


@transaction.atomic
def add_cases(test_set: TestSet, cases: Sequence[Case]) -> int:
    """Add the cases that the set lacks, and return how many. A repeat would count double."""
    known = set(map(_identify, test_set.cases.all()))
    new = {identity: case for case in cases if (identity := _identify(case)) not in known}
    for case in new.values():
        case.test_set = test_set
    return len(Case.objects.bulk_create(new.values(), batch_size=500))


def _identify(case: Case) -> bytes:
    return codec.dumps([case.messages, case.check_kind, case.expected])


def save_run(run: Run, test_set: TestSet | None = None, trust_unrated: bool = True) -> Case:
    """Save a run as a case with its own copy of the request, or raise RequestError.

    Saving it again returns its case, which follows newer ratings unless a person has edited it.
    """
    if run.origin == embeddings.ORIGIN or run.status in Run.UNFINISHED:
        raise RequestError("Only a run that has ended and asked for a reply can be a test case.")
    plan, steps = load_trace(run)
    answer = make_storable(extract_answer(run, steps).strip())
    ratings = [(rating.score, rating.note) for rating in run.ratings.all() if rating.score]
    expectation = NOT_SAID
    if ratings or trust_unrated:
        expectation = choose_expectation(answer, ratings)
    known = Case.objects.filter(source_run_id=run.id)
    if test_set:
        known = known.filter(test_set=test_set)
    else:
        known = known.filter(test_set__team=get_team_id(run))
    if case := known.first():
        expects_answer = (case.check_kind, case.expected) == expect_answer(answer)
        if not case.expected or (ratings and expects_answer):
            case.check_kind, case.expected = expectation
            case.save(update_fields=["check_kind", "expected"])
        return case
    if test_set is None:
        test_set = _ensure_default_set(Team.objects.filter(pk=get_team_id(run) or 0).first())
    case = copy_request(plan, steps)
    case.test_set, case.source_run_id = test_set, run.id
    case.check_kind, case.expected = expectation
    case.save()
    return case


def copy_request(plan: Plan, steps: Sequence[Step]) -> Case:
    """Return an unsaved case with a run's request and tool results, which expects nothing yet."""
    context = {
        "parameters": plan.parameters,
        "tools": plan.client_tools,
        "server_tools": async_to_sync(forks.list_requested_tools)(plan),
        "recorded": [asdict(result) for result in forks.collect_tool_results(plan, steps)],
    }
    return Case(messages=list(map(strip_native, plan.messages)), context=context)


@dataclass(slots=True)
class SavedRuns:
    """How many runs are now in a set, how many of those expect nothing yet, and how many not."""

    saved: int = 0
    unsaid: int = 0
    skipped: int = 0


def save_runs(runs: Iterable[Run], test_set: TestSet, trust_unrated: bool) -> SavedRuns:
    counts = SavedRuns()
    for run in runs:
        try:
            case = save_run(run, test_set, trust_unrated)
        except RequestError:
            counts.skipped += 1
            continue
        counts.saved += 1
        if not case.expected:
            counts.unsaid += 1
    return counts


def _ensure_default_set(team: Team | None) -> TestSet:
    name = f"{SAVED_RUNS} ({team})" if team else SAVED_RUNS
    test_set, _ = TestSet.objects.get_or_create({"team": team}, name=name)
    if test_set.team != team:
        raise RequestError(f"The set “{name}” belongs to another team. Have it renamed.", 409)
    return test_set


def load_source_answer(case: Case) -> str:
    """Return the answer of the run that a case was saved from, or "" if there is none."""
    run = Run.objects.filter(pk=case.source_run_id).first() if case.source_run_id else None
    if run:
        with suppress(RequestError):
            return make_storable(load_answer(run).strip())
    return ""


def choose_expectation(answer: str, ratings: Sequence[tuple[float, str]]) -> Expectation:
    """Return what to expect in place of an answer that has these scores and notes.

    That is the answer, unless it was rated below good. The note of a bad rating goes to a judge.
    """
    if all(score >= Rating.Score.GOOD for score, _ in ratings):
        return expect_answer(answer)
    notes = "\n\n".join(note for score, note in ratings if note and score <= Rating.Score.POOR)
    if not notes:
        return NOT_SAID
    criterion = f"It is free of the fault that was noted in an earlier answer:\n\n{notes}"
    return Expectation(Case.Check.JUDGE, criterion)


def expect_answer(answer: str) -> Expectation:
    """Return the check that passes this answer, and others that say the same."""
    if not answer:
        return NOT_SAID
    if len(answer) > MAX_EXACT_CHARACTERS:
        criterion = f"It says the same, in substance, as this answer:\n\n{answer}"
        return Expectation(Case.Check.JUDGE, criterion)
    with suppress(ValueError):
        if parse_expected_number(answer)[0] == extract_final_number(answer):
            return Expectation(Case.Check.NUMBER, answer)
    return Expectation(Case.Check.EXACT, answer)
