"""Matching for programs that hold a plain list of skills, and may change it between calls."""

from collections.abc import Sequence

from sotto_app.core.equipment import SkillChoice
from sotto_app.core.messages import Message
from sotto_app.skills.matching.conversation import choose_skills
from sotto_app.skills.matching.embedder import Embedder
from sotto_app.skills.matching.matcher import Matcher
from sotto_app.skills.matching.memory import Memory
from sotto_app.skills.matching.pieces import both_ends
from sotto_app.skills.matching.profile import Profile
from sotto_app.skills.matching.verdicts import Match, Verdict
from sotto_app.skills.matching.words import fold, stems_of
from sotto_app.skills.skill import Skill

_matchers: Memory[Matcher] = Memory(8)
_latest: Memory[Matcher] = Memory(1)


def match_skills(
    skills: Sequence[Skill], text: str, min_hits: int = 2, *, embedder: Embedder | None = None
) -> list[Skill]:
    """Every skill that matches the text, best first.

    One keyword is enough for a skill that has keywords. Any other needs `min_hits` words of its
    description in the text or, given an embedder, a good score for words and meaning together.
    """
    matcher = _matcher_for(skills, embedder)
    matches = matcher.rank(text, limit=len(matcher.skills), caps=None)
    if embedder is not None:
        return [m.skill for m in matches if m.fired or m.verdict is Verdict.OUTRANKED]
    text = fold(both_ends(text))
    stems = stems_of(text)
    return [match.skill for match in matches if _has_hits(match, text, stems, min_hits)]


def skills_for(
    skills: Sequence[Skill], messages: Sequence[Message], embedder: Embedder | None = None
) -> SkillChoice:
    """The skills that a conversation gets, chosen as the server chooses them."""
    return choose_skills(_matcher_for(skills, embedder), messages)


def _has_hits(match: Match, text: str, stems: set[str], min_hits: int) -> bool:
    by_score = match.verdict in (Verdict.FITS, Verdict.OUTRANKED, Verdict.TOO_WEAK)
    if not by_score or match.skill.keywords:
        return match.fired
    terms = match.skill.terms()
    phrases = [term for term in terms if " " in term]
    words = stems_of(" ".join(terms))
    hits = len(words & stems) + sum(phrase in text for phrase in phrases)
    return bool(terms) and hits >= min(min_hits, len(words) + len(phrases))


def _matcher_for(skills: Sequence[Skill], embedder: Embedder | None) -> Matcher:
    skills = list(skills)
    # A remembered matcher keeps its skills and embedder alive, so their ids are not reused.
    state = [(id(s), Profile.of(s), s.always_on, s.by_name_only) for s in skills]
    key = (_identity(embedder), *state)
    matcher = _matchers.get(key) or Matcher(skills, embedder, previous=_latest.get(None))
    _latest.keep(None, matcher)
    return _matchers.keep(key, matcher)


def _identity(embedder: Embedder | None) -> object:
    """Each mention of `model.encode` makes a new object, but an equal one."""
    return embedder if type(embedder).__hash__ is not None else id(embedder)
