"""Adding cases to a test set: from a file, or from a run."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict

from asgiref.sync import async_to_sync
from django.db import transaction

from sotto_app.models import Case, Rating, Run, TestSet
from sotto_app.models.fields import storable
from sotto_app.runtime import codec
from sotto_app.services.evaluations.numbers import expected_number, last_number
from sotto_app.services.trying import tools
from sotto_app.services.trying.traces import answer_of, load_trace

SAVED_RUNS = "Saved runs"
LONGEST_EXACT = 30  # A longer answer is rarely worded the same way twice.


@transaction.atomic
def add_cases(test_set: TestSet, cases: Sequence[Case]) -> int:
    """How many were new. Importing a file twice must not make its evidence count double."""
    known = set(map(_identity, test_set.cases.all()))
    new = {identity: case for case in cases if (identity := _identity(case)) not in known}
    for case in new.values():
        case.test_set = test_set
    return len(Case.objects.bulk_create(new.values(), batch_size=500))


def _identity(case: Case) -> bytes:
    return codec.dumps([case.messages, case.check_kind, case.expected])


def save_run(run: Run) -> Case:
    """A case with its own copy of the run's request. Raises RequestError.

    It expects the run's answer, unless that was rated bad: then it expects the rating's note not
    to apply, or with no note a person must say what to expect.
    """
    if known := Case.objects.filter(source_run_id=run.id).first():
        return known
    plan, steps = load_trace(run)
    complaints = list(run.ratings.filter(score__lte=Rating.Score.POOR))
    if not complaints:
        kind, expected = _check_for(storable(answer_of(plan, steps).strip()))
    else:
        kind, expected = _check_against([each.note for each in complaints if each.note])
    context = {
        "parameters": plan.parameters,
        "tools": plan.client_tools,
        "server_tools": async_to_sync(tools.tools_beside_skills)(plan),
        "recorded": [asdict(result) for result in tools.recorded_results(plan, steps)],
    }
    test_set, _ = TestSet.objects.get_or_create(name=SAVED_RUNS)
    return test_set.cases.create(
        messages=plan.messages,
        check_kind=kind,
        expected=expected,
        context=context,
        source_run_id=run.id,
    )


def _check_against(notes: Sequence[str]) -> tuple[str, str]:
    if not notes:
        return Case.Check.CONTAINS, ""
    said = "\n\n".join(notes)
    return (
        Case.Check.JUDGE,
        f"It is free of the fault that was noted in an earlier answer:\n\n{said}",
    )


def _check_for(answer: str) -> tuple[str, str]:
    if not answer:
        return Case.Check.CONTAINS, ""
    if len(answer) > LONGEST_EXACT:
        return Case.Check.JUDGE, f"It says the same, in substance, as this answer:\n\n{answer}"
    with suppress(ValueError):
        if expected_number(answer)[0] == last_number(answer):
            return Case.Check.NUMBER, answer
    return Case.Check.EXACT, answer
