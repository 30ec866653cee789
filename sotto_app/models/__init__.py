"""What Sotto stores, one module for each subject."""

from sotto_app.models.evaluations import Case, Evaluation, TestSet, Trial
from sotto_app.models.keys import ApiKey, KeyUsage
from sotto_app.models.revisions import Revision
from sotto_app.models.runs import Reply, Run, RunSkill, Setup, StoredMessage, StoredStep
from sotto_app.models.skills import Skill, SkillFile, SkillVector, SkillVersion
from sotto_app.models.tools import McpServer, Memory, Tool
from sotto_app.models.upstreams import Model, Route, Upstream

__all__ = [
    "ApiKey",
    "Case",
    "Evaluation",
    "KeyUsage",
    "McpServer",
    "Memory",
    "Model",
    "Reply",
    "Revision",
    "Route",
    "Run",
    "RunSkill",
    "Setup",
    "Skill",
    "SkillFile",
    "SkillVector",
    "SkillVersion",
    "StoredMessage",
    "StoredStep",
    "TestSet",
    "Tool",
    "Trial",
    "Upstream",
]
