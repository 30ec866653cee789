"""What Sotto stores, one module for each subject."""

from sotto_app.models.evaluations import Case, Evaluation, TestSet, Trial
from sotto_app.models.improvements import Improvement, ImprovementCase, ImprovementRun
from sotto_app.models.judges import Judge, JudgeScore, JudgeTally, JudgeUsage
from sotto_app.models.keys import (
    AdminUsage,
    AdmittedRequest,
    ApiKey,
    KeyUsage,
    Reservation,
    SignInAttempt,
)
from sotto_app.models.people import AuditEntry, Identity, ProviderGroup
from sotto_app.models.platform import FormSubmission, Revision, Total, Worker
from sotto_app.models.review import (
    Rating,
    RunLabel,
    SearchEntry,
    Session,
    SessionRun,
    Tally,
    UnindexedRun,
)
from sotto_app.models.runs import (
    IdempotencyKey,
    Replay,
    Reply,
    Run,
    RunFile,
    RunSkill,
    Setup,
    StoredMessage,
    StoredStep,
    UnexportedRun,
)
from sotto_app.models.skills import Skill, SkillFile, SkillVector, SkillVersion
from sotto_app.models.sources import SkillSource
from sotto_app.models.teams import DailyUsage, Team, TeamUsage
from sotto_app.models.tools import DeletedTool, McpServer, Memory, MemoryUser, Tool
from sotto_app.models.upstreams import Model, Route, Upstream
from sotto_app.models.webhooks import Alert, WebhookDelivery

__all__ = [
    "AdminUsage",
    "AdmittedRequest",
    "Alert",
    "ApiKey",
    "AuditEntry",
    "Case",
    "DailyUsage",
    "DeletedTool",
    "Evaluation",
    "FormSubmission",
    "IdempotencyKey",
    "Identity",
    "Improvement",
    "ImprovementCase",
    "ImprovementRun",
    "Judge",
    "JudgeScore",
    "JudgeTally",
    "JudgeUsage",
    "KeyUsage",
    "McpServer",
    "Memory",
    "MemoryUser",
    "Model",
    "ProviderGroup",
    "Rating",
    "Replay",
    "Reply",
    "Reservation",
    "Revision",
    "Route",
    "Run",
    "RunFile",
    "RunLabel",
    "RunSkill",
    "SearchEntry",
    "Session",
    "SessionRun",
    "Setup",
    "SignInAttempt",
    "Skill",
    "SkillFile",
    "SkillSource",
    "SkillVector",
    "SkillVersion",
    "StoredMessage",
    "StoredStep",
    "Tally",
    "Team",
    "TeamUsage",
    "TestSet",
    "Tool",
    "Total",
    "Trial",
    "UnexportedRun",
    "UnindexedRun",
    "Upstream",
    "WebhookDelivery",
    "Worker",
]
