"""One case under one variant: an ordinary run, and the verdict on its answer."""

import asyncio
import logging
from dataclasses import replace

from sotto_app.core.equipment import SkillChoice
from sotto_app.core.errors import RequestError
from sotto_app.core.plan import RecordedResult
from sotto_app.models import Case, Evaluation, Run, Trial
from sotto_app.models.fields import storable
from sotto_app.services import database
from sotto_app.services.evaluations.checks import Grade, grade
from sotto_app.services.evaluations.judging import judge
from sotto_app.services.evaluations.labels import ORIGIN, labels_for
from sotto_app.services.evaluations.variants import Variant
from sotto_app.services.gateway.keys import Caller
from sotto_app.services.runs import foreground
from sotto_app.services.runs.planned import PlannedRun, RunRequest
from sotto_app.services.runs.planning import plan_run
from sotto_app.services.trying import tools
from sotto_app.services.trying.traces import answer_of, load_trace

logger = logging.getLogger(__name__)


async def plan_trial(evaluation: Evaluation, case: Case, variant: Variant) -> PlannedRun:
    """Raises RequestError."""
    request = RunRequest(
        ORIGIN,
        variant.model,
        case.messages,
        case.context.get("parameters", {}) | evaluation.parameters,
        case.context.get("tools", ()),
        variant.thinking,
        skills=variant.skills,
        server_tools=await tools.still_usable(case.context.get("server_tools", ()), Caller()),
        metadata=labels_for(evaluation, case, variant.label),
    )
    # "No skills" also leaves out those that the model always has.
    run = await plan_run(request, Caller(), SkillChoice() if variant.has_no_skills else None)
    recorded = [RecordedResult(**result) for result in case.context.get("recorded", ())]
    run = replace(run, conversation=run.id, loopback_only=evaluation.loopback_only)
    return tools.cautious(run, recorded)


async def attempt(evaluation: Evaluation, trial: Trial) -> None:
    """Fills in the trial, without saving it. It stays pending while its run awaits approval."""
    case = Case(**evaluation.cases[trial.case])
    try:
        graded = await _graded(evaluation, case, trial)
    except RequestError as error:
        graded = Grade.error(str(error))
    except database.DatabaseDown:
        raise
    except Exception:  # Left pending, it would be run and paid for again without end.
        logger.exception("A trial of evaluation %s failed unexpectedly", evaluation.pk)
        graded = Grade.error("Sotto failed on this case. Its log has the cause.")
    trial.verdict, trial.judge_run_id = graded.verdict, graded.judge_run_id
    trial.reason = storable(graded.reason[:500])


async def _graded(evaluation: Evaluation, case: Case, trial: Trial) -> Grade:
    has_waited = trial.run_id is not None
    if not has_waited:
        planned = await plan_trial(evaluation, case, Variant(**evaluation.variants[trial.variant]))
        trial.run_id = planned.id
        outcome = await foreground.run_to_end(planned, Caller())
        if outcome.problem:
            return Grade.error(outcome.problem.message)
    run, answer = await database.in_thread(_ending, trial)
    if run.status in Run.UNFINISHED:
        return Grade(Trial.Verdict.PENDING, "A tool call needs approval.")
    if run.status != Run.Status.COMPLETED:
        return Grade.error(run.error or "The run was cancelled.")
    trial.answer, trial.tokens, trial.cost = storable(answer[:500]), run.usage.total, run.cost
    trial.duration_ms = None if has_waited else run.duration_ms  # A person's time is no latency.
    if case.check_kind == Case.Check.JUDGE:
        return await judge(evaluation, case, answer)
    return await asyncio.to_thread(grade, case.check_kind, case.expected, answer)


def _ending(trial: Trial) -> tuple[Run, str]:
    assert trial.run_id
    if not (run := Run.objects.filter(pk=trial.run_id).first()):
        raise RequestError("The run was deleted before its answer was checked.")
    return run, answer_of(*load_trace(run)) if run.status == Run.Status.COMPLETED else ""
