"""Runs and their steps, with the messages and set-ups that runs share."""

from django.db import models
from django.db.models import Q

from sotto_app.core.steps import Step
from sotto_app.core.usage import Usage
from sotto_app.models.fields import JSONTextField


class StoredMessage(models.Model):
    """A message, stored once however often a client resends its history.

    Its id is a digest of its content and its parent's id, starting from the key and the end user.
    """

    id = models.CharField(max_length=32, primary_key=True)
    parent = models.ForeignKey("self", models.DO_NOTHING, null=True, related_name="children")
    body = JSONTextField()

    class Meta:
        db_table = "sotto_app_message"
        default_permissions = ()

    def __str__(self) -> str:
        return self.id


class Setup(models.Model):
    """The part of a plan that many runs share (prompts, skill texts, tools, targets), by digest."""

    id = models.CharField(max_length=32, primary_key=True)
    body = JSONTextField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.id


class Run(models.Model):
    class Status(models.TextChoices):
        QUEUED = "queued"
        RUNNING = "running"
        AWAITING_APPROVAL = "awaiting_approval"
        COMPLETED = "completed"
        FAILED = "failed"
        CANCELLED = "cancelled"

    UNFINISHED = (Status.QUEUED, Status.RUNNING, Status.AWAITING_APPROVAL)

    id = models.UUIDField(primary_key=True)  # begins with the time, so it orders runs
    created_at = models.DateTimeField(db_index=True)
    status = models.CharField(max_length=20, choices=Status)
    origin = models.CharField(max_length=16)  # the protocol or the page that started it
    key = models.ForeignKey(
        "ApiKey", models.PROTECT, null=True, db_index=False, related_name="runs"
    )
    end_user = models.CharField(max_length=256, blank=True)
    metadata = models.JSONField(default=dict)
    conversation = models.UUIDField(db_index=True)  # the id of the conversation's first run
    model = models.CharField(max_length=200)
    strategy = models.CharField(max_length=16)
    summary = models.CharField(max_length=200, blank=True)  # the start of the last user message

    # The plan, in three parts. `services.runs.storage.plans` puts it together again.
    last_message = models.ForeignKey(
        StoredMessage, models.DO_NOTHING, null=True, related_name="runs"
    )
    setup = models.ForeignKey(Setup, models.DO_NOTHING, null=True, related_name="runs")
    plan = JSONTextField(default=dict)
    loopback_only = models.BooleanField(default=False)  # where Sotto listened when it was planned
    keeps_text = models.BooleanField(default=True)  # as its key said when it was planned
    details = JSONTextField(default=dict)  # what its origin needs to present or resume it

    prompt_tokens = models.BigIntegerField(default=0)
    completion_tokens = models.BigIntegerField(default=0)
    reasoning_tokens = models.BigIntegerField(default=0)
    cached_tokens = models.BigIntegerField(default=0)
    cost = models.FloatField(null=True)  # US dollars, where the price is known
    duration_ms = models.BigIntegerField(null=True)
    error = models.CharField(max_length=500, blank=True)

    # The process that runs it holds a lease, and its every write checks the epoch.
    background = models.BooleanField(default=False)
    lease_epoch = models.IntegerField(default=0)
    lease_expires_at = models.DateTimeField(null=True)
    crashes = models.SmallIntegerField(default=0)  # leases that ran out since it last got anywhere

    class Meta:
        ordering = ["-id"]
        indexes = [
            models.Index(fields=["key", "id"], name="run_by_key"),
            models.Index(fields=["model", "id"], name="run_by_model"),
            models.Index(fields=["status", "id"], name="run_by_status"),
            models.Index(
                fields=["end_user", "id"], name="run_by_user", condition=Q(end_user__gt="")
            ),
            models.Index(fields=["duration_ms"], name="run_by_duration"),
            models.Index(fields=["cost"], name="run_by_cost", condition=Q(cost__isnull=False)),
        ]

    def __str__(self) -> str:
        return self.summary or str(self.id)

    @property
    def usage(self) -> Usage:
        counts = (self.prompt_tokens, self.completion_tokens)
        return Usage(*counts, self.reasoning_tokens, self.cached_tokens)


class StoredStep(models.Model):
    pk = models.CompositePrimaryKey("run", "position")
    run = models.ForeignKey(Run, models.CASCADE, db_index=False, related_name="steps")
    position = models.IntegerField()
    branch = models.SmallIntegerField(default=0)
    type = models.CharField(max_length=20)
    name = models.CharField(max_length=200, blank=True)  # of a tool, to filter by
    body = JSONTextField()

    class Meta:
        db_table = "sotto_app_step"
        ordering = ["position"]
        default_permissions = ()
        indexes = [
            models.Index(fields=["name", "run"], name="step_by_tool", condition=Q(type="tool_call"))
        ]

    def __str__(self) -> str:
        return f"{self.position}: {self.type}"

    def as_step(self) -> Step:
        return Step(self.type, self.branch, **self.body)


class RunSkill(models.Model):
    """A skill that a run used. It goes by name, so the trace outlives the skill."""

    pk = models.CompositePrimaryKey("run", "name")
    run = models.ForeignKey(Run, models.CASCADE, db_index=False, related_name="skills")
    name = models.CharField(max_length=255)
    version = models.IntegerField(null=True)

    class Meta:
        default_permissions = ()
        indexes = [
            models.Index(fields=["name", "run"], name="run_by_skill"),
            models.Index(fields=["name", "version", "run"], name="run_by_skill_version"),
        ]

    def __str__(self) -> str:
        return f"{self.name}@{self.version}"


class Reply(models.Model):
    """How to recognise a run's reply when it comes back in a later request's history."""

    pk = models.CompositePrimaryKey("run", "branch")
    run = models.ForeignKey(Run, models.CASCADE, db_index=False, related_name="replies")
    branch = models.SmallIntegerField()
    fingerprint = models.CharField(max_length=32)
    # Whether its steps hold more than the client has: tool rounds, or reasoning to send back.
    restorable = models.BooleanField()

    class Meta:
        default_permissions = ()
        indexes = [models.Index(fields=["fingerprint"], name="reply_by_fingerprint")]

    def __str__(self) -> str:
        return self.fingerprint


class Replay(models.Model):
    """See `services.runs.storage.replays`."""

    run = models.OneToOneField(Run, models.CASCADE, primary_key=True, related_name="+")
    sealed_steps = models.TextField(blank=True)
    expires_at = models.DateTimeField(db_index=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.pk)
