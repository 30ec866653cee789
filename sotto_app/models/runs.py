"""Runs and their steps, with the messages and set-ups that runs share."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from uuid import UUID

from django.conf import settings
from django.db import models
from django.db.models import Q
from django.dispatch import Signal

from sotto_app.core.steps import Step, Usage
from sotto_app.models.fields import JSONTextField

# Raise this when a stored plan gains something that older code would run wrongly. A worker claims
# only runs with `plan_version__lte=PLAN_VERSION`.
PLAN_VERSION = 1

# A link that costs a write nothing, and that outlives the row it leads to.
_UNCHECKED: dict[str, Any] = {
    "on_delete": models.DO_NOTHING,
    "null": True,
    "db_constraint": False,
    "db_index": False,
    "related_name": "+",
}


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
    # An unfinished run that is stored redacted or masked has its text encrypted beside that.
    sealed_plan = models.TextField(null=True)  # noqa: DJ001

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
    # Of a run without a key. One with a key has that key's team and owner.
    team = models.ForeignKey("Team", **_UNCHECKED)
    started_by = models.ForeignKey(settings.AUTH_USER_MODEL, **_UNCHECKED)
    end_user = models.CharField(max_length=256, blank=True)
    metadata = models.JSONField(default=dict)
    conversation = models.UUIDField(db_index=True)  # the id of the conversation's first run
    named_session = models.CharField(max_length=200, blank=True)  # by its client
    # By fingerprint, the run behind a reply in its history. That run has the links before it.
    reply_links = JSONTextField(default=dict)
    model = models.CharField(max_length=200)
    strategy = models.CharField(max_length=16)
    summary = models.CharField(max_length=200, blank=True)  # the start of the last user message

    # The plan, in three parts. `services.traces.serialization` puts it together again.
    last_message = models.ForeignKey(
        StoredMessage, models.DO_NOTHING, null=True, related_name="runs"
    )
    setup = models.ForeignKey(Setup, models.DO_NOTHING, null=True, related_name="runs")
    plan = JSONTextField(default=dict)
    plan_version = models.SmallIntegerField(
        default=PLAN_VERSION
    )  # a copy, for workers to filter by
    loopback_only = models.BooleanField(default=False)  # where Sotto listened when it was planned
    keeps_text = models.BooleanField(default=True)  # as its key said when it was planned
    is_masked = models.BooleanField(default=False)  # personal data, likewise
    details = JSONTextField(default=dict)  # what its origin needs to present or resume it

    prompt_tokens = models.BigIntegerField(default=0)
    completion_tokens = models.BigIntegerField(default=0)
    reasoning_tokens = models.BigIntegerField(default=0)
    cached_tokens = models.BigIntegerField(default=0)
    cost = models.FloatField(null=True)  # US dollars, where the price is known
    duration_ms = models.BigIntegerField(null=True)
    error = models.CharField(max_length=500, blank=True)
    outcome = JSONTextField(null=True)  # of a completed run: which steps make up its reply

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
            models.Index(
                fields=["named_session", "key", "id"],
                name="run_by_session",
                condition=Q(named_session__gt=""),
            ),
            models.Index(fields=["duration_ms"], name="run_by_duration"),
            models.Index(fields=["cost"], name="run_by_cost", condition=Q(cost__isnull=False)),
        ]

    def __str__(self) -> str:
        return self.summary or str(self.id)

    @property
    def session(self) -> str:
        return self.named_session or str(self.conversation)

    @property
    def readable_files(self) -> "models.QuerySet[RunFile]":
        return self.files.filter(sealed_file="").defer("data")

    @property
    def is_verbatim(self) -> bool:
        """Tell whether its rows hold the real text, which alone may go to its model or client."""
        return self.keeps_text and not self.is_masked

    @property
    def may_be_copied(self) -> bool:
        """Tell whether reading it gives only text that may be stored. A sealed run gives more."""
        return self.is_verbatim or (self.keeps_text and self.status not in self.UNFINISHED)

    @property
    def usage(self) -> Usage:
        counts = (self.prompt_tokens, self.completion_tokens)
        return Usage(*counts, self.reasoning_tokens, self.cached_tokens)


@dataclass(frozen=True, slots=True)
class EndedRun:
    """What the receivers of `run_ended` are told about a run."""

    id: UUID
    created_at: datetime
    key_id: int | None
    model: str
    status: str
    steps: Sequence[Step]  # redacted or masked, as they are stored
    background: bool
    keeps_text: bool
    is_masked: bool


# Sent once for each run, with `runs=[EndedRun]`, inside the transaction that ends it. A receiver
# inserts a row or uses `transaction.on_commit`, and never waits on the network. It is defined here
# so that a service of any layer can receive it. `apps.py` connects the receivers.
run_ended = Signal()


class StoredStep(models.Model):
    pk = models.CompositePrimaryKey("run", "position")
    run = models.ForeignKey(Run, models.CASCADE, db_index=False, related_name="steps")
    position = models.IntegerField()
    branch = models.SmallIntegerField(default=0)
    type = models.CharField(max_length=20)
    name = models.CharField(max_length=200, blank=True)  # of a tool, to filter by
    body = JSONTextField()
    sealed_body = models.TextField(null=True)  # noqa: DJ001  # see `Setup.sealed_plan`

    class Meta:
        db_table = "sotto_app_step"
        ordering = ["position"]
        default_permissions = ()
        indexes = [
            models.Index(fields=["name", "run"], name="step_by_tool", condition=Q(type="tool_call"))
        ]

    def __str__(self) -> str:
        return f"{self.position}: {self.type}"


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


class RunFile(models.Model):
    """A file that a skill's script wrote.

    If the run keeps no text, the name and the bytes are in `sealed_file`, until the run ends.
    """

    run = models.ForeignKey(Run, models.CASCADE, db_index=False, related_name="files")
    name = models.TextField()  # a relative POSIX path
    size = models.BigIntegerField()
    data = models.BinaryField(default=b"")
    sealed_file = models.TextField(blank=True)
    call_key = models.CharField(max_length=64)  # the idempotency key of the call that wrote it

    class Meta:
        default_permissions = ()
        ordering = ["name"]
        constraints = [models.UniqueConstraint(fields=["run", "name"], name="run_file_name")]

    def __str__(self) -> str:
        return self.name


class Reply(models.Model):
    """How to recognise a run's reply when it comes back in a later request's history."""

    pk = models.CompositePrimaryKey("run", "branch")
    run = models.ForeignKey(Run, models.CASCADE, db_index=False, related_name="replies")
    branch = models.SmallIntegerField()
    fingerprint = models.CharField(max_length=32)
    # Whether its steps hold more than the client has: tool rounds, or reasoning to send back.
    restorable = models.BooleanField()
    had_twin = models.BooleanField(default=False)  # A deleted run gave the same reply.

    class Meta:
        default_permissions = ()
        indexes = [models.Index(fields=["fingerprint"], name="reply_by_fingerprint")]

    def __str__(self) -> str:
        return self.fingerprint


class Replay(models.Model):
    """The encrypted steps of a redacted or masked run, for the hour in which its client needs them.

    They let the next turn restore tool rounds, and a background response be collected.
    """

    run = models.OneToOneField(Run, models.CASCADE, primary_key=True, related_name="+")
    sealed_steps = models.TextField(blank=True)
    expires_at = models.DateTimeField(db_index=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.pk)


class UnexportedRun(models.Model):
    """An ended run that the OpenTelemetry collector has yet to take."""

    run = models.OneToOneField(Run, models.CASCADE, primary_key=True, related_name="+")
    ended_at = models.DateTimeField(db_index=True)
    due_at = models.DateTimeField(db_index=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.pk)


class IdempotencyKey(models.Model):
    """The run that an `Idempotency-Key` header started. It is kept as long as that run."""

    id = models.CharField(max_length=32, primary_key=True)  # a digest of the API key and the header
    request_digest = models.CharField(max_length=32)
    run = models.ForeignKey(Run, models.CASCADE, related_name="+")

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.id
