"""Starting an evaluation: what it will run is checked, and then frozen."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace

from asgiref.sync import async_to_sync
from django.db import transaction

from sotto_app.core.errors import RequestError
from sotto_app.core.messages import Json
from sotto_app.models import Case, Evaluation, TestSet, Trial
from sotto_app.models.fields import storable
from sotto_app.services.evaluations.checks import check_expected
from sotto_app.services.evaluations.trials import plan_trial
from sotto_app.services.evaluations.variants import Variant
from sotto_app.services.runs.storage.change import lease_expiry
from sotto_app.services.tools.policy import listens_on_loopback

MOST_VARIANTS = 24
MOST_TRIALS = 50_000
USUAL_AT_ONCE, MOST_AT_ONCE = 4, 64
FROZEN = ("id", "messages", "check_kind", "expected", "context")


@dataclass(frozen=True, slots=True)
class Design:
    name: str
    cases: Sequence[Case]
    variants: Sequence[Variant]  # the baseline first
    test_set: TestSet | None = None
    parameters: Json = field(default_factory=dict)
    judge: str = ""  # empty: the baseline's model
    concurrency: int = USUAL_AT_ONCE


def start(design: Design, reserved: bool = False) -> Evaluation:
    """Queues it for a worker, or if `reserved` for the caller itself. Raises RequestError."""
    _check(design)
    evaluation = Evaluation(
        name=storable(design.name[:200]),
        test_set=design.test_set,
        cases=[_frozen(case) for case in design.cases],
        parameters=design.parameters,
        judge=design.judge or design.variants[0].model,
        concurrency=design.concurrency,
        loopback_only=listens_on_loopback(),
    )
    variants = async_to_sync(_pinned)(evaluation, design)
    evaluation.variants = [asdict(variant) for variant in variants]
    with transaction.atomic():
        evaluation.lease_expires_at = lease_expiry() if reserved else None
        evaluation.save()
        trials = [
            Trial(evaluation=evaluation, case=case, variant=variant)
            for case in range(len(design.cases))
            for variant in range(len(variants))
        ]
        Trial.objects.bulk_create(trials, batch_size=500)
    return evaluation


def _frozen(case: Case) -> Json:
    source = case.source_run_id and str(case.source_run_id)
    return {name: getattr(case, name) for name in FROZEN} | {"source_run_id": source}


def _check(design: Design) -> None:
    if not design.cases:
        raise RequestError(f"'{design.name}' has no cases yet. Add or import some.")
    if (count := len(design.variants)) > MOST_VARIANTS:
        raise RequestError(f"That makes {count} variants, and the limit is {MOST_VARIANTS}.")
    if (count := len(design.cases) * len(design.variants)) > MOST_TRIALS:
        raise RequestError(f"That makes {count:,} runs, and the limit is {MOST_TRIALS:,}.")
    if not 1 <= design.concurrency <= MOST_AT_ONCE:
        raise RequestError(f"From 1 to {MOST_AT_ONCE} runs can be made at once.")
    if any(len(name) > 200 for name in (design.judge, *(v.model for v in design.variants))):
        raise RequestError("A model's name has at most 200 characters.")
    for number, case in enumerate(design.cases, 1):
        try:
            check_expected(case.check_kind, case.expected)
        except ValueError as error:
            raise RequestError(f"Case {number} ({case}): {error}") from None


async def _pinned(evaluation: Evaluation, design: Design) -> list[Variant]:
    """Planning one case shows at once a model or a skill that does not exist.

    A named skill keeps its version of now, so an edit during the evaluation does not blur it.
    """
    if any(case.check_kind == Case.Check.JUDGE for case in design.cases):
        await plan_trial(evaluation, design.cases[0], Variant(evaluation.judge, skills=()))
    pinned = []
    for variant in design.variants:
        run = await plan_trial(evaluation, design.cases[0], variant)
        current = {skill.name: f"{skill.name}@{skill.version}" for skill in run.plan.skills.fired}
        named = variant.skills and tuple(current.get(name, name) for name in variant.skills)
        pinned.append(replace(variant, skills=named))
    return list({variant.label: variant for variant in pinned}.values())
