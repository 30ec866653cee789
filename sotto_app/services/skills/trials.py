"""Showing an author which skills a request would fire, and why."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from sotto_app.models import SkillVersion
from sotto_app.services.skills.embedders import OFF
from sotto_app.services.skills.index import index
from sotto_app.services.skills.reading import as_skill
from sotto_app.services.skills.selection import PATIENCE_SECONDS, skill_caps
from sotto_app.services.skills.shelf import shelf
from sotto_app.skills.matching import Match, Matcher, ModelUnavailable, Verdict

SHOWN = 10
_EMBEDDING_SECONDS = 30  # A person would rather wait for the true result than see one by words.
_EXAMPLES_CHECKED = 20


@dataclass(frozen=True, slots=True)
class MatcherStatus:
    kind: Literal["words", "hybrid"]
    message: str
    is_degraded: bool = False  # The settings ask for meaning too, and it is not there.


@dataclass(frozen=True, slots=True)
class Trial:
    matcher: Literal["words", "hybrid"]
    matches: list[Match]


def matcher_status(patience: float = 0) -> MatcherStatus:
    """How skills are matched now. A command passes `patience`, to let the model load first."""
    held, model = shelf.now(), index().model
    if model == OFF:
        return MatcherStatus("words", "Skills are matched by words: the embedding model is off.")
    if not held.matchable:
        return MatcherStatus("words", "No skill is enabled, so no embedding model is loaded.")
    if index().settle(held, patience):
        return MatcherStatus("hybrid", f"Skills are matched by words and meaning ({model}).")
    if index().failure:
        cause = f"{index().failure[:400]} Sotto keeps trying; see SOTTO_EMBEDDING_MODEL."
    elif index().embedder:
        cause = "The skills are being embedded."
    else:
        cause = f"The embedding model {model} is being fetched or loaded."
    return MatcherStatus("words", f"Skills are matched by words only for now. {cause}", True)


def try_request(
    text: str,
    *,
    model: str | None = None,
    include: Collection[str] = (),
    limit: int = SHOWN,
    unsaved: SkillVersion | None = None,
    replacing: str = "",
) -> Trial:
    """Rank skills for a first message. `unsaved` stands in for the skill named by `replacing`."""
    matcher = _matcher(unsaved, replacing)
    allowed = shelf.now().allowed(model, None)
    names = {*include, unsaved.name} if unsaved else include

    def trial(by: Matcher) -> Trial:
        ranked = by.rank(text, allowed=allowed, limit=limit, include=names, caps=skill_caps())
        return Trial(by.kind, ranked)

    try:
        return trial(matcher)
    except ModelUnavailable as error:
        index().give_up(error)
        return trial(matcher.by_words)


def rivalries(version: SkillVersion) -> list[str]:
    """Warnings about this version's examples that another skill would win."""
    if version.always_on or version.by_name_only or not version.examples:
        return []
    # A skill always wins its own examples word for word, which says nothing of requests like
    # them. So they are tried on the skill as it would be without them.
    matcher = _matcher(SkillVersion(**version.content | {"examples": []}), version.name)
    warnings = []
    for example in version.examples[:_EXAMPLES_CHECKED]:
        try:
            ranked = matcher.rank(example, caps=None)
        except ModelUnavailable:
            matcher = matcher.by_words
            ranked = matcher.rank(example, caps=None)
        best = next((m for m in ranked if m.fired and m.verdict is not Verdict.ALWAYS_ON), None)
        if best and best.skill.name != version.name:
            warnings.append(
                f"The skill {best.skill.name} would win requests like the example "
                f"“{example[:120]}”. Make this description more specific, "
                f"or give {best.skill.name} that request as a counter-example."
            )
    return warnings


def _matcher(unsaved: SkillVersion | None, replacing: str) -> Matcher:
    held = shelf.now()
    index().settle(held, PATIENCE_SECONDS)
    if index().embedder:
        index().settle(held, _EMBEDDING_SECONDS)
    matcher = index().matcher(held)
    if unsaved is None:
        return matcher
    skills = [skill for skill in matcher.skills if skill.name not in (replacing, unsaved.name)]
    skills.append(as_skill(unsaved))
    try:
        embedder = index().embedder if matcher.kind == "hybrid" else None
        return Matcher(skills, embedder, previous=matcher)
    except ModelUnavailable as error:
        index().give_up(error)
        return Matcher(skills, previous=matcher)
