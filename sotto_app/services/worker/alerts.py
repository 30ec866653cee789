"""Alerts for the operator. Workers look for them in the database, and send them as webhooks.

A check yields whatever holds right now. Each condition is stored once, by its kind and subject, and
only a new row is sent. The row is deleted once its condition has not held for an hour.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from time import time

from django.conf import settings
from django.db import transaction
from django.db.models import Max
from django.utils import timezone

from sotto_app.core.messages import Json
from sotto_app.core.steps import ErrorStep, ModelCallStep
from sotto_app.models import Alert, ApiKey, Run, StoredStep, Team
from sotto_app.services.access.budgets import Payer, budgets, is_spent, load_spending
from sotto_app.services.platform import database
from sotto_app.services.platform.process import SEND_WEBHOOK, PeriodicTimer, publish_on_commit
from sotto_app.services.review import scores
from sotto_app.services.routing.upstreams import is_targets_fault
from sotto_app.services.traces.serialization import read_step

CHECK_SECONDS = 15.0
QUIET_TIME = timedelta(hours=1)
WARNING_SHARE = 0.8
RECENT_RUNS = 1000
FAILURE_WINDOW_SECONDS = 300
MIN_FAILED_RUNS = 3
LATEST_SCORES = 50


@dataclass(frozen=True, slots=True)
class Condition:
    kind: str
    subject: str  # tells it from others of its kind
    text: str  # It never quotes a run.
    data: Json


def check_budgets() -> Iterator[Condition]:
    month = f"{timezone.now():%Y-%m}"
    for payer, budget in budgets.now().amounts.items():
        spent = load_spending(payer)
        if not spent or not is_spent(spent, budget * WARNING_SHARE):
            continue
        kind, ending = "budget.warning", ""
        if is_spent(spent, budget):
            kind, ending = "budget.spent", " Its requests are now refused."
        name, ids = _describe_payer(payer), payer._asdict()
        text = f"{name} has spent ${spent:,.2f} of its ${budget:,.2f} for this month.{ending}"
        subject = f"{payer.key_id} {payer.team_id} {month} {budget}"
        yield Condition(kind, subject, text, ids | {"spent": spent, "budget": budget})


def _describe_payer(payer: Payer) -> str:
    if payer.key_id:
        return f"The key “{ApiKey.objects.filter(pk=payer.key_id).first()}”"
    if payer.team_id:
        return f"The team “{Team.objects.filter(pk=payer.team_id).first()}”"
    return "The admin (playground, forks, evaluations and judges)"


def check_upstreams() -> Iterator[Condition]:
    """Yield the upstreams that have lately failed in several runs, and in most of their calls."""
    recent = StoredStep.objects.filter(run__in=Run.objects.values("id")[:RECENT_RUNS])
    if not recent.filter(type=ErrorStep.type).exists():
        return
    since = time() - FAILURE_WINDOW_SECONDS
    answers: Counter[str] = Counter()
    failures = defaultdict(list)
    for row in recent.filter(type__in=[ErrorStep.type, ModelCallStep.type]).iterator(100):
        step = read_step(row)
        if not isinstance(step, ErrorStep | ModelCallStep) or step.copied or not step.upstream:
            continue
        if (step.started or 0) + step.seconds < since:
            continue
        if isinstance(step, ModelCallStep):
            answers[step.upstream] += step.produced is not None
        # A 403 or a 404 is more often about one request, such as a misspelt model.
        elif is_targets_fault(step.problem) and step.status not in (403, 404):
            failures[step.upstream].append((row.run_id, step.status))
    for upstream, failed in failures.items():
        run_ids, statuses = zip(*failed, strict=True)
        if len(set(run_ids)) >= MIN_FAILED_RUNS and len(failed) > answers[upstream]:
            calls, status = len(failed) + answers[upstream], Counter(statuses).most_common()[0][0]
            text = (
                f"The upstream “{upstream}” failed {len(failed):,} of {calls:,} calls in the last "
                f"{FAILURE_WINDOW_SECONDS // 60} minutes, most often with status {status}."
            )
            data = {"upstream": upstream, "failed": len(failed), "calls": calls, "status": status}
            yield Condition("upstream.failing", upstream, text, data)


def check_approvals() -> Iterator[Condition]:
    """Yield each pause. A run that asks again later has a new subject."""
    paused = Run.objects.filter(status=Run.Status.AWAITING_APPROVAL, steps__type="approval_request")
    for run_id, position in paused.values_list("id").annotate(Max("steps__position")):
        tool = StoredStep.objects.filter(run=run_id, position=position).values_list("name").first()
        if tool:
            text = f"A call to the tool “{tool[0]}” waits for approval: {_link_run(run_id)}"
            data = {"run_id": str(run_id), "tool": tool[0]}
            yield Condition("approval.waiting", f"{run_id} {position}", text, data)


def _link_run(run_id: object) -> str:
    if not settings.SOTTO_PUBLIC_URL:
        return f"run {run_id}"
    return f"{settings.SOTTO_PUBLIC_URL}/admin/sotto_app/run/{run_id}/"


def check_judges() -> Iterator[Condition]:
    """Yield the judges whose latest scores are clearly below the scores before them."""
    for judge in scores.enabled_judges.now():
        recent = scores.list_recent_scores(judge)
        now, before = scores.Scores(recent[:LATEST_SCORES]), scores.Scores(recent[LATEST_SCORES:])
        kind, subject = "judge.falling", f"{judge.pk} {judge.version}"
        # Once raised, it holds down to half the fall. Scores near the limit would repeat it.
        has_halved = now.measure_fall(before) < scores.MIN_FALL / 2
        is_known = Alert.objects.filter(kind=kind, subject=subject)
        if now.is_lower_than(before) or (not has_halved and is_known.exists()):
            text = (
                f"The scores from the judge “{judge}”, a model, have fallen: its latest "
                f"{now.total} average {now.mean:.1f}, and the {before.total} before them "
                f"{before.mean:.1f}."
            )
            data = {"judge": judge.name, "mean": now.mean, "count": now.total}
            data |= {"earlier_mean": before.mean, "earlier_count": before.total}
            yield Condition(kind, subject, text, data)


CHECKS: list[Callable[[], Iterator[Condition]]] = [
    check_budgets,
    check_upstreams,
    check_approvals,
    check_judges,
]


def raise_alerts() -> None:
    """Queue an alert for each new condition. Any number of workers may do this at once."""
    now = timezone.now()
    known = {(alert.kind, alert.subject): alert.id for alert in Alert.objects.defer("data")}
    holding = []
    for check in CHECKS:
        for condition in check():
            if id := known.get((condition.kind, condition.subject)):
                holding.append(id)
            else:
                _queue_alert(condition)
    if known:
        Alert.objects.filter(id__in=holding).update(seen_at=now)
        Alert.objects.filter(seen_at__lt=now - QUIET_TIME, due_at=None).delete()


@transaction.atomic
def _queue_alert(condition: Condition) -> None:
    times = dict.fromkeys(["created_at", "seen_at", "due_at"], timezone.now())
    fields = {"text": condition.text, "data": condition.data, **times}
    alert, is_new = Alert.objects.get_or_create(
        fields, kind=condition.kind, subject=condition.subject
    )
    if is_new:
        publish_on_commit(SEND_WEBHOOK, alert.id)


def check_periodically() -> AbstractAsyncContextManager[None]:
    if not settings.SOTTO_ALERT_WEBHOOK_URL:
        return nullcontext()
    work = partial(database.in_thread, raise_alerts)
    return PeriodicTimer("Checking for alerts", work, CHECK_SECONDS)
