"""Deciding which skills a request calls for. Importing this loads only the standard library."""

from sotto_app.skills.matching.caps import SkillCaps
from sotto_app.skills.matching.conversation import choose_skills, is_quick
from sotto_app.skills.matching.embedder import (
    DEFAULT_MODEL,
    Embedder,
    LocalEmbedder,
    ModelUnavailable,
)
from sotto_app.skills.matching.library import match_skills, skills_for
from sotto_app.skills.matching.matcher import Matcher
from sotto_app.skills.matching.verdicts import Match, Verdict

__all__ = [
    "DEFAULT_MODEL",
    "Embedder",
    "LocalEmbedder",
    "Match",
    "Matcher",
    "ModelUnavailable",
    "SkillCaps",
    "Verdict",
    "choose_skills",
    "is_quick",
    "match_skills",
    "skills_for",
]
