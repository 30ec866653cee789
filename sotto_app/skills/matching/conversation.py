"""Choosing the skills of a whole conversation.

Each user message is judged in turn, by itself and by what came before it. So a further message
never changes an earlier choice, and the upstream's prefix cache keeps working.
"""

from collections.abc import Iterator, Sequence

from sotto_app.core.equipment import NearMiss, SkillChoice, SkillUse
from sotto_app.core.messages import Message, text_of
from sotto_app.skills.matching import verdicts
from sotto_app.skills.matching.caps import DEFAULT_CAPS, Allowance, SkillCaps
from sotto_app.skills.matching.matcher import Allowed, Matcher
from sotto_app.skills.matching.pieces import both_ends
from sotto_app.skills.matching.verdicts import Match
from sotto_app.skills.skill import Skill

_NEAR_MISSES = 5

# A history may arrive whole. Once its user messages have cost this much, counted in characters,
# the later ones are matched by the words at their two ends.
_FULL_READING = 60_000
_LEAST_COST, _GREATEST_COST = 150, 1_000
_BRIEF_CHARACTERS = 240

# What may be done on an event loop: about a millisecond of looking up, or of matching by words.
_QUICK_MESSAGES, _QUICK_CHARACTERS, _QUICK_NEW_CHARACTERS = 400, 400_000, 2_000


def choose_skills(
    matcher: Matcher,
    messages: Sequence[Message],
    *,
    named: Sequence[Skill] | None = None,
    model_skills: Sequence[Skill] = (),
    allowed: Allowed = None,
    caps: SkillCaps = DEFAULT_CAPS,
) -> SkillChoice:
    """The skills that a request gets. `named` replaces both matching and the always-on skills."""
    fired: dict[str, SkillUse] = {}
    always_on = [s for s in matcher.always_on if allowed is None or s.name in allowed]
    for skills, reason in (
        (named or (), "The request named this skill."),
        (model_skills, "This model always has this skill."),
        (always_on if named is None else (), verdicts.ALWAYS_ON),
    ):
        for skill in skills:
            fired.setdefault(skill.name, SkillUse(skill.name, skill.body, reason, skill.version))
    if named is not None:
        return SkillChoice(tuple(fired.values()))

    allowance = Allowance(caps)
    matches: list[Match] = []
    readings = list(_readings(matcher, messages))
    for turn, (index, reader, text) in enumerate(readings):
        if allowance.is_spent and turn < len(readings) - 1:
            continue  # nothing more can fire, and only the latest message has near misses
        contenders = reader.contenders(text, allowed)
        matches = allowance.admit(m for m in contenders if m.skill.name not in fired)
        fired |= {m.skill.name: _use(m, index if turn else None) for m in matches if m.fired}
    missed = [_near_miss(match) for match in matches if not match.fired]
    return SkillChoice(tuple(fired.values()), tuple(missed[:_NEAR_MISSES]))


def is_quick(matcher: Matcher, messages: Sequence[Message], allowed: Allowed = None) -> bool:
    """Whether `choose_skills` needs no embedding and so little work that an event loop may wait."""
    if len(messages) > _QUICK_MESSAGES:
        return not matcher.skills
    read = new = 0
    for _, reader, text in _readings(matcher, messages):
        read += len(text)
        if read > _QUICK_CHARACTERS:
            return False
        if not reader.remembers(text, allowed):
            new += max(len(text), _LEAST_COST)
            if reader.embeds() or new > _QUICK_NEW_CHARACTERS:
                return False
    return True


def _readings(matcher: Matcher, messages: Sequence[Message]) -> Iterator[tuple[int, Matcher, str]]:
    """Each user message's index, the matcher that reads it, and the text that is read."""
    if not matcher.skills:
        return
    spent = 0
    for index, message in enumerate(messages):
        if message.get("role") != "user":
            continue
        text = text_of(message)
        if spent < _FULL_READING:
            yield index, matcher, text
        else:
            yield index, matcher.by_words, both_ends(text, _BRIEF_CHARACTERS)
        spent += min(max(len(text), _LEAST_COST), _GREATEST_COST)


def _use(match: Match, message_index: int | None) -> SkillUse:
    skill = match.skill
    return SkillUse(skill.name, skill.body, match.reason, skill.version, match.score, message_index)


def _near_miss(match: Match) -> NearMiss:
    skill = match.skill
    return NearMiss(skill.name, skill.description, match.reason, match.score, skill.version)
