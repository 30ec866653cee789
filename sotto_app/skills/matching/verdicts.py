"""What became of a skill for one request, and how to say it to the skill's author."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from sotto_app.skills.matching.scoring import FIRES_AT, JUST_SHORT, Evidence
from sotto_app.skills.skill import Skill

_LISTED = 6
_QUOTED_CHARACTERS = 80


class Verdict(StrEnum):
    ALWAYS_ON = "always_on"
    EXAMPLE = "example"
    KEYWORD = "keyword"
    FITS = "fits"
    TOO_WEAK = "too_weak"
    OUTRANKED = "outranked"
    OVER_CAP = "over_cap"
    COUNTER_EXAMPLE = "counter_example"
    NO_KEYWORD = "no_keyword"
    BY_NAME_ONLY = "by_name_only"


_FIRING = {Verdict.ALWAYS_ON, Verdict.EXAMPLE, Verdict.KEYWORD, Verdict.FITS}


@dataclass(frozen=True, slots=True)
class Match:
    skill: Skill
    score: float  # from 0 to 1
    verdict: Verdict
    reason: str

    def __post_init__(self) -> None:
        """A rule can overrule the score, which then moves to the verdict's side of the line."""
        score = max(self.score, FIRES_AT) if self.fired else min(self.score, JUST_SHORT)
        object.__setattr__(self, "score", score)

    @property
    def fired(self) -> bool:
        return self.verdict in _FIRING


ALWAYS_ON = "This skill is always on."
EXAMPLE = "The request is one of this skill's examples."
BY_NAME_ONLY = "This skill is used only when a request names it in its skills field."


def keyword_found(keywords: Sequence[str]) -> str:
    return f"The request contains the {_listed('keyword', keywords)}."


def no_keyword(keywords: Sequence[str]) -> str:
    return (
        f"This skill waits for its {_listed('keyword', keywords, 'or')}, which the request does "
        "not contain. Keywords take the place of the description."
    )


def counter_example(text: str) -> str:
    return f"The request is like this skill's counter-example {_quoted(text)}."


def fits(evidence: Evidence) -> str:
    return f"The request {_in_common(evidence)}."


def too_weak(evidence: Evidence) -> str:
    if not evidence.shared_words and not evidence.close_in_meaning:
        return "The request has too little in common with this skill's description and examples."
    return (
        f"The request {_in_common(evidence)}, but that is too weak a match: "
        f"it scores {min(evidence.score, JUST_SHORT):.2f} and needs {FIRES_AT:.2f}."
    )


def outranked(evidence: Evidence, winner: str) -> str:
    return f"The request {_in_common(evidence)}, but {_quoted(winner)} fits it better."


def _in_common(evidence: Evidence) -> str:
    if not evidence.shared_words:
        return "is close to this skill in meaning"
    words = _listed("word", evidence.shared_words)
    if evidence.close_in_meaning:
        return f"is close to this skill in meaning and shares the {words} with it"
    return f"shares the {words} with this skill"


def _listed(noun: str, items: Sequence[str], joiner: str = "and") -> str:
    shown = [_quoted(item) for item in items[:_LISTED]]
    if len(items) > _LISTED:
        shown.append(f"{len(items) - _LISTED} more")
    if len(shown) == 1:
        return f"{noun} {shown[0]}"
    return f"{noun}s {', '.join(shown[:-1])} {joiner} {shown[-1]}"


def _quoted(text: str) -> str:
    cut = "…" if len(text) > _QUOTED_CHARACTERS else ""
    return f"“{' '.join(text[:_QUOTED_CHARACTERS].split())}{cut}”"
