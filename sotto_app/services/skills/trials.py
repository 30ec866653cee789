"""Showing an author which skills a request would fire, and why."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from sotto_app.models import SkillVersion
from sotto_app.services.access.keys import Teams
from sotto_app.services.skills.catalog import skill_catalog, to_skill
from sotto_app.services.skills.selection import (
    MAX_WAIT_SECONDS,
    OFF,
    SkillIndex,
    get_index,
    get_multilingual_index,
    get_skill_caps,
)
from sotto_app.skills.matching.matcher import Matcher
from sotto_app.skills.matching.meaning import ModelUnavailable
from sotto_app.skills.matching.scoring import Match, Verdict
from sotto_app.skills.words import extract_request, is_foreign

DEFAULT_LIMIT = 10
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


def get_matcher_status(max_wait: float = 0) -> MatcherStatus:
    """Say how skills are matched now. A command passes `max_wait` to let the model load."""
    catalog, model = skill_catalog.now(), get_index().model
    if model == OFF:
        return MatcherStatus("words", "Skills are matched by words: the embedding model is off.")
    if not catalog.matchable:
        return MatcherStatus("words", "No skill is enabled, so no embedding model is loaded.")
    if get_index().wait_until_built(catalog, max_wait):
        return MatcherStatus("hybrid", f"Skills are matched by words and meaning ({model}).")
    if get_index().failure:
        cause = f"{get_index().failure[:400]} Sotto keeps trying; see SOTTO_EMBEDDING_MODEL."
    elif get_index().embedder:
        cause = "The skills are being embedded."
    else:
        cause = f"The embedding model {model} is being fetched or loaded."
    return MatcherStatus("words", f"Skills are matched by words only for now. {cause}", True)


def try_request(
    text: str,
    *,
    model: str | None = None,
    include: Collection[str] = (),
    limit: int = DEFAULT_LIMIT,
    unsaved: SkillVersion | None = None,
    replacing: str = "",
    teams: Teams = (),
    among: frozenset[str] | None = None,
    by_words: bool = False,
) -> Trial:
    """Rank skills for a first message. `unsaved` stands in for the skill named by `replacing`."""
    index = get_index()
    if not by_words and get_multilingual_index().model != OFF and is_foreign(extract_request(text)):
        index = get_multilingual_index()
    matcher = _build_matcher(index, unsaved, replacing)
    if by_words:
        matcher = matcher.by_words
    allowed = among or skill_catalog.now().allowed(model, None, teams)
    if unsaved and allowed is not None:
        allowed |= {unsaved.name}
    names = {*include, unsaved.name} if unsaved else include

    def trial(by: Matcher) -> Trial:
        ranked = by.rank(text, allowed=allowed, limit=limit, include=names, caps=get_skill_caps())
        return Trial(by.kind, ranked)

    try:
        return trial(matcher)
    except ModelUnavailable as error:
        index.fall_back_to_words(error)
        return trial(matcher.by_words)


def find_competing_skills(version: SkillVersion, teams: Teams = ()) -> list[str]:
    """Return a warning for each of the version's examples that another skill would win."""
    if version.always_on or version.by_name_only or not version.examples:
        return []
    # A skill always wins its own examples word for word, which says nothing of requests like
    # them. So they are tried on the skill as it would be without them.
    matcher = _build_matcher(
        get_index(), SkillVersion(**version.content | {"examples": []}), version.name
    )
    allowed = skill_catalog.now().allowed(None, None, teams)
    if allowed is not None:
        allowed |= {version.name}
    warnings = []
    for example in version.examples[:_EXAMPLES_CHECKED]:
        try:
            ranked = matcher.rank(example, allowed=allowed, caps=None)
        except ModelUnavailable:
            matcher = matcher.by_words
            ranked = matcher.rank(example, allowed=allowed, caps=None)
        best = next((m for m in ranked if m.fired and m.verdict is not Verdict.ALWAYS_ON), None)
        if best and best.skill.name != version.name:
            warnings.append(
                f"The skill {best.skill.name} would win requests like the example "
                f"“{example[:120]}”. Make this description more specific, "
                f"or give {best.skill.name} that request as a counter-example."
            )
    return warnings


def _build_matcher(index: SkillIndex, unsaved: SkillVersion | None, replacing: str) -> Matcher:
    catalog = skill_catalog.now()
    index.wait_until_built(catalog, MAX_WAIT_SECONDS)
    if index.embedder:
        index.wait_until_built(catalog, _EMBEDDING_SECONDS)
    matcher = index.get_matcher(catalog)
    if unsaved is None:
        return matcher
    skills = [skill for skill in matcher.skills if skill.name not in (replacing, unsaved.name)]
    skills.append(to_skill(unsaved))
    try:
        embedder = index.embedder if matcher.kind == "hybrid" else None
        return Matcher(skills, embedder, previous=matcher)
    except ModelUnavailable as error:
        index.fall_back_to_words(error)
        return Matcher(skills, previous=matcher)
