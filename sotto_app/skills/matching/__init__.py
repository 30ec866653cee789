"""Deciding which skills a request calls for. Importing this loads only the standard library."""

from sotto_app.skills.matching.matcher import Matcher, choose_skills, match_skills
from sotto_app.skills.matching.meaning import LocalEmbedder

__all__ = ["LocalEmbedder", "Matcher", "choose_skills", "match_skills"]
