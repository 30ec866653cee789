"""Starting an improvement, storing its result as a draft, cancelling it and erasing it."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from asgiref.sync import async_to_sync
from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import Exists, OuterRef, Value
from django.db.models.functions import Replace

from sotto_app.core.errors import RequestError
from sotto_app.core.messages import Json
from sotto_app.models import (
    Improvement,
    ImprovementCase,
    ImprovementRun,
    Run,
    Skill,
    SkillVersion,
    Team,
)
from sotto_app.models.fields import describe_validation_error
from sotto_app.services.evaluations.trials import build_judge_request
from sotto_app.services.improvements import search
from sotto_app.services.improvements.cases import MIN_BAD_CASES, FoundCases, find_cases
from sotto_app.services.improvements.search import Conclusion
from sotto_app.services.platform import database, leases
from sotto_app.services.platform.process import TAKE_IMPROVEMENT, publish_on_commit
from sotto_app.services.runs import background
from sotto_app.services.skills import editing
from sotto_app.services.tools.registry import is_local_only
from sotto_app.skills.words import fold

Status = Improvement.Status

ERASED_QUOTE = "[erased]"
_CHOSEN = {"model", "proposer", "judge", "spending_cap"}

NEEDS_CASES = (
    f"There are too few cases to tell whether an edit helps. It takes {MIN_BAD_CASES} bad answers "
    "to different requests: runs rated 1 or 2 with a note, or test cases that failed."
)


class UnderWay(RequestError):
    def __init__(self, improvement: Improvement) -> None:
        super().__init__(f"{improvement} is under way. Wait for it, or cancel it.", 409)
        self.improvement = improvement


@dataclass(frozen=True, slots=True)
class Options:
    author: str
    user_id: int | None = None
    team_id: int | None = None  # whose runs and cases, if the skill belongs to everyone
    reads_runs: bool = True
    model: str = ""  # empty: the one that gave most of the bad answers
    proposer: str = ""  # empty: the model
    judge: str = ""  # empty: the proposer
    rounds: int = Improvement.DEFAULT_ROUNDS
    spending_cap: float | None = Improvement.DEFAULT_SPENDING_CAP


def start_improvement(skill: Skill, options: Options, reserved: bool = False) -> Improvement:
    """Copy the skill's cases, and queue a job for a worker, or if `reserved` for the caller.

    Raise RequestError if it cannot run.
    """
    if not 1 <= options.rounds <= Improvement.MAX_ROUNDS:
        raise RequestError(f"There can be from 1 to {Improvement.MAX_ROUNDS} rounds.")
    team_id = skill.team_id or options.team_id
    found = find_cases(skill, team_id, options.reads_runs)
    if not found.is_enough:
        raise RequestError(f"{NEEDS_CASES} {found.describe()}")
    model = options.model or found.usual_model
    improvement = Improvement(
        skill=skill,
        base=skill.current,
        team_id=team_id,
        started_by_id=options.user_id,
        author=options.author,
        model=model,
        proposer=options.proposer or model,
        judge=options.judge or options.proposer or model,
        rounds=options.rounds,
        spending_cap=options.spending_cap,
        reads_runs=options.reads_runs,
        may_quote=bool(skill.team_id) or not Team.objects.exists(),
        loopback_only=is_local_only(),
        evidence=found.describe(),
    )
    try:
        improvement.clean_fields({field.name for field in Improvement._meta.fields} - _CHOSEN)
    except ValidationError as error:
        raise RequestError(describe_validation_error(error)) from None
    async_to_sync(_check_models)(improvement, found.bad[0])
    _store(improvement, found, reserved)
    return improvement


async def _check_models(improvement: Improvement, case: ImprovementCase) -> None:
    """Raise RequestError now for a model that does not exist, or whose price is unknown."""
    await search.plan_answer(improvement, case, improvement.base.body)
    for model in (improvement.proposer, improvement.judge):
        request = build_judge_request(model, case.messages, case.expected, "")
        await search.plan_request(improvement, "", request)


@transaction.atomic
def _store(improvement: Improvement, found: FoundCases, reserved: bool) -> None:
    try:
        skill = editing.lock_skill(improvement.skill)
    except editing.Conflict as conflict:
        raise RequestError(str(conflict), 409) from None
    same_team = skill.improvements.filter(team=improvement.team_id)
    if other := same_team.filter(status__in=Improvement.UNFINISHED).first():
        raise UnderWay(other)
    cases = [*found.bad, *found.good]
    # Under these locks, an erasure of a run either has happened or will find the copy.
    sources = {case.source_run_id for case in cases if case.source_run_id}
    kept = Run.objects.filter(id__in=sources, keeps_text=True).select_for_update()
    gone = sources - set(kept.values_list("id", flat=True))
    improvement.lease_expires_at = database.compute_lease_expiry() if reserved else None
    improvement.save()
    for case in cases:
        case.improvement = improvement
    ImprovementCase.objects.bulk_create(c for c in cases if c.source_run_id not in gone)
    if not reserved:
        publish_on_commit(TAKE_IMPROVEMENT, improvement.pk)


@transaction.atomic
def finish(
    improvement: Improvement, status: str, conclusion: Conclusion, edits: Sequence[Json]
) -> None:
    """Store the result and its draft, unless the job was cancelled or taken over."""
    if not leases.lock_if_held(improvement):
        return
    finding, draft = conclusion.finding, None
    evidence = "\n".join(filter(None, [conclusion.evidence, improvement.evidence]))
    if conclusion.is_better:
        try:
            draft = _save_draft(improvement, conclusion)
        except (editing.Conflict, editing.Invalid) as refusal:
            status, finding = Status.FAILED, "The draft could not be saved."
            evidence = f"{refusal}\n{evidence}"
    ImprovementCase.objects.bulk_update(conclusion.held_out, ["before", "after"])
    found = {"body": conclusion.body, "quotes": conclusion.quotes if draft else [], "edits": edits}
    held = leases.filter_held(improvement)
    leases.revoke(held, status, finding=finding, evidence=evidence, draft=draft, **found)
    _cancel_runs(improvement)


@transaction.atomic
def _save_draft(improvement: Improvement, conclusion: Conclusion) -> SkillVersion:
    """Add the tested text as a version. It becomes the skill's draft only if there is none."""
    skill = editing.lock_skill(improvement.skill)
    author = editing.Author(improvement.author, SkillVersion.Source.IMPROVEMENT)
    draft = editing.stage(skill, improvement.base, {"body": conclusion.body}, author)
    draft.note = f"Proposed by the model {improvement.proposer}"[:150]
    if conclusion.quotes:
        draft.note += ", and quotes a user's words"
    draft.save(update_fields=["note"])
    if skill.draft is None:
        skill.draft = draft
        skill.save(update_fields=["draft"])
    return draft


@transaction.atomic
def cancel(improvement: Improvement) -> None:
    """Cancel an improvement unless it has ended. Its model calls stop within a second."""
    unfinished = Improvement.objects.filter(pk=improvement.pk, status__in=Improvement.UNFINISHED)
    leases.revoke(unfinished, Status.CANCELLED, finding="It was cancelled, and made no draft.")
    _cancel_runs(improvement)


def _cancel_runs(improvement: Improvement) -> None:
    runs = Run.objects.filter(id__in=improvement.runs.values("run_id"), status__in=Run.UNFINISHED)
    for run_id in list(runs.values_list("id", flat=True)):
        background.cancel(run_id)


def find_last_error(improvement: Improvement) -> str:
    """Return the error of an improvement's newest failed run. It can hold text of that run."""
    failed = Run.objects.filter(id__in=improvement.runs.values("run_id"), status=Run.Status.FAILED)
    return failed.values_list("error", flat=True).first() or ""


def list_quotes(skill: Skill, body: str) -> list[str]:
    """Return the users' words that an improvement brought in, which publishing a text would add."""
    found = skill.improvements.filter(draft__isnull=False).values_list("quotes", flat=True)
    quotes = dict.fromkeys(quote for each in found for quote in each)
    text, live = fold(body), fold(skill.live.body if skill.live else "")
    return [quote for quote in quotes if fold(quote) in text and fold(quote) not in live]


@transaction.atomic
def erase(improvement: Improvement) -> None:
    """Remove an improvement's text, and its quotes from the versions that were never live."""
    improvement.refresh_from_db()
    unpublished = SkillVersion.objects.filter(skill=improvement.skill_id, draft=True)
    for quote in improvement.quotes:
        unpublished.update(body=Replace("body", Value(quote), Value(ERASED_QUOTE)))
    row = Improvement.objects.filter(pk=improvement.pk)
    row.update(edits=[], body="", quotes=[], is_erased=True)
    improvement.cases.all().delete()
    improvement.runs.all().delete()


def expire(before: datetime) -> int:
    """Erase the old improvements whose runs are all pruned, and count them."""
    runs = ImprovementRun.objects.filter(
        improvement=OuterRef("id"), run_id__in=Run.objects.values("id")
    )
    old = Improvement.objects.filter(~Exists(runs), created_at__lt=before, is_erased=False)
    expired = list(old.exclude(status__in=Improvement.UNFINISHED))
    for improvement in expired:
        erase(improvement)
    return len(expired)
