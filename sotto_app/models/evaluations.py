"""Test sets, and evaluations of them.

These name runs by id and hold no reference to them, so that pruning runs takes nothing from here.
"""

from django.conf import settings
from django.db import models

from sotto_app.core.codec import make_storable
from sotto_app.core.messages import extract_last_user_text
from sotto_app.models.fields import JSONTextField, validate_dollars
from sotto_app.models.teams import make_team_field


class TestSet(models.Model):
    __test__ = False  # pytest would take it for a class of tests

    name = models.CharField(max_length=200, unique=True)
    team = make_team_field()
    description = models.TextField(blank=True)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name


class Case(models.Model):
    class Check(models.TextChoices):
        ANSWER = "answer", "Final answer"
        EXACT = "exact"
        CONTAINS = "contains"
        NUMBER = "number"
        PATTERN = "pattern"
        SCHEMA = "schema", "JSON schema"
        JUDGE = "judge", "Model as judge"
        ASSERTIONS = "assertions", "promptfoo assertions"

    test_set = models.ForeignKey(TestSet, models.CASCADE, related_name="cases")
    messages = JSONTextField(default=list)
    check_kind = models.CharField("check", max_length=16, choices=Check, default=Check.ANSWER)
    expected = models.TextField()
    # Of a case made from a run: its parameters, tools, server_tools and recorded tool results.
    context = JSONTextField(default=dict)
    source_run_id = models.UUIDField(null=True)

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return make_storable(" ".join(self.question[:400].split())[:120]) or "(no text)"

    @property
    def question(self) -> str:
        return extract_last_user_text(self.messages)


class CappedJob(models.Model):
    """Work whose model calls may have a spending cap. `SpendingCap` keeps the US dollars here."""

    spending_cap = models.FloatField(null=True, blank=True, validators=[validate_dollars])
    spent = models.FloatField(default=0)
    # The most that each call could cost, by a random id. A call that is lost with its worker stays.
    reservations = JSONTextField(default=dict)

    class Meta:
        abstract = True

    @property
    def reserved(self) -> float:
        return float(sum(self.reservations.values()))


class Evaluation(CappedJob):
    class Status(models.TextChoices):
        QUEUED = "queued"
        RUNNING = "running"
        AWAITING_APPROVAL = "awaiting_approval"
        COMPLETED = "completed"
        CAPPED = "capped", "Stopped at its cap"
        CANCELLED = "cancelled"

    UNFINISHED = (Status.QUEUED, Status.RUNNING, Status.AWAITING_APPROVAL)

    name = models.CharField(max_length=200)  # of its test set or file
    team = make_team_field()
    started_by = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+"
    )
    test_set = models.ForeignKey(TestSet, models.SET_NULL, null=True, related_name="evaluations")
    created_at = models.DateTimeField(auto_now_add=True)
    status = models.CharField(max_length=20, choices=Status, default=Status.QUEUED, db_index=True)

    # Frozen at the start, so that editing a set never changes a report.
    cases = JSONTextField(default=list)
    variants = JSONTextField(default=list)  # the first is the baseline
    parameters = JSONTextField(default=dict)  # sent with every case, over the case's own
    judge = models.CharField(max_length=200, blank=True)  # a model's name
    concurrency = models.PositiveSmallIntegerField(default=4)
    loopback_only = models.BooleanField(default=False)  # as on a run, for its worker to pass on
    # Only of a search for a model's best settings: a checksum of the rest of that model's set-up.
    tuned_setup = models.CharField(max_length=32, blank=True)

    lease_epoch = models.IntegerField(default=0)
    lease_expires_at = models.DateTimeField(null=True)

    class Meta:
        ordering = ["-id"]

    def __str__(self) -> str:
        if self.tuned_setup:
            model = self.variants[0]["model"]
            return f"Evaluation {self.pk}: best settings for {model} on {self.name}"
        return f"Evaluation {self.pk}: {self.name}"


class Trial(models.Model):
    """One case under one variant. Both are positions in the evaluation's lists."""

    class Verdict(models.TextChoices):
        PENDING = "pending"
        PASSED = "passed"
        FAILED = "failed"
        ERROR = "error"  # there was no answer, or no way to check it
        NOT_RUN = "not_run", "Not run"  # the spending cap came first

    evaluation = models.ForeignKey(Evaluation, models.CASCADE, related_name="trials")
    case = models.IntegerField()
    variant = models.SmallIntegerField()
    verdict = models.CharField(max_length=10, choices=Verdict, default=Verdict.PENDING)
    reason = models.CharField(max_length=500, blank=True)
    answer = models.CharField(max_length=500, blank=True)  # its start; the run has the rest
    run_id = models.UUIDField(null=True)
    judge_run_id = models.UUIDField(null=True)
    tokens = models.BigIntegerField(default=0)
    cost = models.FloatField(null=True)
    duration_ms = models.BigIntegerField(null=True)

    class Meta:
        ordering = ["case", "variant"]
        default_permissions = ()
        constraints = [
            models.UniqueConstraint(fields=["evaluation", "case", "variant"], name="trial_once")
        ]

    def __str__(self) -> str:
        return f"case {self.case + 1}, variant {self.variant + 1}"

    @property
    def is_graded(self) -> bool:
        return self.verdict in (self.Verdict.PASSED, self.Verdict.FAILED)
