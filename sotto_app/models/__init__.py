"""What Sotto stores, one module for each subject."""

from sotto_app.models.background import IdempotencyKey, WebhookDelivery, Worker
from sotto_app.models.evaluations import Case, Evaluation, TestSet, Trial
from sotto_app.models.keys import ApiKey, KeyUsage
from sotto_app.models.operations import SignInAttempt, Total
from sotto_app.models.review import Rating, RunLabel, SearchEntry, Tally, UnindexedRun
from sotto_app.models.revisions import Revision
from sotto_app.models.runs import Replay, Reply, Run, RunSkill, Setup, StoredMessage, StoredStep
from sotto_app.models.skills import Skill, SkillFile, SkillVector, SkillVersion
from sotto_app.models.tools import McpServer, Memory, Tool
from sotto_app.models.upstreams import Model, Route, Upstream

__all__ = [
    "ApiKey",
    "Case",
    "Evaluation",
    "IdempotencyKey",
    "KeyUsage",
    "McpServer",
    "Memory",
    "Model",
    "Rating",
    "Replay",
    "Reply",
    "Revision",
    "Route",
    "Run",
    "RunLabel",
    "RunSkill",
    "SearchEntry",
    "Setup",
    "SignInAttempt",
    "Skill",
    "SkillFile",
    "SkillVector",
    "SkillVersion",
    "StoredMessage",
    "StoredStep",
    "Tally",
    "TestSet",
    "Tool",
    "Total",
    "Trial",
    "UnindexedRun",
    "Upstream",
    "WebhookDelivery",
    "Worker",
]
