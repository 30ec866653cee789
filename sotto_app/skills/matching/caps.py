"""How many matched skills, and how many tokens of them, one request gets."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

from sotto_app.core.tokens import estimate_tokens, first_tokens
from sotto_app.skills.matching.verdicts import Match, Verdict

_CUT_NOTICE = "\n\n[The rest of this skill is left out: it is too long.]"

_tokens_in = lru_cache(maxsize=256)(estimate_tokens)


@dataclass(frozen=True, slots=True)
class SkillCaps:
    """Skills that are named or always on were asked for, so they stand outside these caps."""

    count: int = 8
    tokens: int = 20_000
    per_message: int = 3  # so that the first message leaves room for later topics


DEFAULT_CAPS = SkillCaps()


class Allowance:
    """What is left of the caps as a conversation goes on. A skill once let in is never put out."""

    def __init__(self, caps: SkillCaps) -> None:
        self._caps = caps
        self._count = 0
        self._tokens = 0

    @property
    def is_spent(self) -> bool:
        return self._count >= self._caps.count

    def admit(self, matches: Iterable[Match]) -> list[Match]:
        """One message's matches, best first, with those that find no room marked as such."""
        before = self._count
        return [
            self._admit(match, self._count - before)
            if match.fired and match.verdict is not Verdict.ALWAYS_ON
            else match
            for match in matches
        ]

    def _admit(self, match: Match, ahead: int) -> Match:
        caps = self._caps
        if self.is_spent:
            return _refused(match, f"the conversation has reached its limit of {caps.count} skills")
        if ahead >= caps.per_message:
            return _refused(match, f"one message gets only its best {caps.per_message} skills")
        size, room = _tokens_in(match.skill.body), caps.tokens - self._tokens
        if size > room:
            # A skill that could never fit serves better in part than not at all.
            if ahead or size <= caps.tokens or room <= caps.tokens // 2:
                left = f"only {room:,} of the {caps.tokens:,} allowed for skills are left"
                return _refused(match, f"it is about {size:,} tokens long and {left}")
            match = _cut(match, size, room)
        self._count += 1
        self._tokens += min(size, room)
        return match


def _refused(match: Match, why: str) -> Match:
    return replace(match, verdict=Verdict.OVER_CAP, reason=f"This skill fits, but {why}.")


def _cut(match: Match, size: int, room: int) -> Match:
    kept = first_tokens(match.skill.body, max(room - _tokens_in(_CUT_NOTICE), 0))
    reason = (
        f"{match.reason} Only its start is sent: it is about {size:,} tokens long, "
        f"and the limit leaves room for {room:,}."
    )
    return replace(match, skill=replace(match.skill, body=kept + _CUT_NOTICE), reason=reason)
