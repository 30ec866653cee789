"""Changing a skill. Each change adds a version, and none alters one."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from django.db import IntegrityError, transaction
from django.db.models import Max, OuterRef, Q, QuerySet, Subquery

from sotto_app.models import Skill, SkillVersion
from sotto_app.services.skills.checks import Invalid, require_valid
from sotto_app.skills.matching.words import wording
from sotto_app.skills.rules import Finding

LONGEST_EXAMPLE = 2_000
_LINKS = ("default_for", "tools")


@dataclass(frozen=True, slots=True)
class Author:
    name: str
    source: SkillVersion.Source


class Conflict(Exception):
    """Someone else changed or deleted the skill first."""


def proposed(before: SkillVersion | None, changes: Mapping[str, Any]) -> SkillVersion:
    """An unsaved version, with the changes tidied as an import would tidy them."""
    tidied = {
        name: _TIDY[name](value) if name in _TIDY else value for name, value in changes.items()
    }
    return SkillVersion(**(before.content if before else {}) | tidied)


@transaction.atomic
def create(content: Mapping[str, Any], author: Author, *, draft: bool = False) -> Skill:
    version = proposed(None, content)
    require_valid(version, None)
    return _append(Skill(), version, author, draft=draft)


@transaction.atomic
def edit(
    skill: Skill,
    changes: Mapping[str, Any],
    author: Author,
    *,
    expected: int | None = None,
    draft: bool = False,
) -> Skill:
    """Change the version in force, provided that it is the `expected` one."""
    skill = locked(skill)
    before = skill.in_force
    if expected not in (None, before.number):
        raise Conflict(
            f"The skill is at version {before.number}, not {expected}. "
            "Read it again, and apply your change to that."
        )
    version = proposed(before, changes)
    require_valid(version, skill.newest if skill.newest.name == version.name else before)
    return _append(skill, version, author, draft=draft)


@transaction.atomic
def restore(version: SkillVersion, author: Author) -> Skill:
    """Publish a copy of an earlier version or a draft, or bring a deleted skill back."""
    note = f"{'Published draft' if version.draft else 'Restored version'} {version.number}"
    if version.skill:
        skill = locked(version.skill)
        return _append(skill, proposed(version, {"name": skill.name}), author, note=note)
    skill = _append(Skill(), proposed(version, {}), author, note=note)
    SkillVersion.objects.filter(name=skill.name, skill=None).update(skill=skill)
    for name, ids in version.lost_links.items():
        links = getattr(skill, name)
        links.set(links.model.objects.filter(pk__in=ids))
    return skill


@transaction.atomic
def delete(skill: Skill) -> None:
    """Its versions stay, and note what it was linked to, so that `restore` can undo all of it."""
    links = {name: list(getattr(skill, name).values_list("pk", flat=True)) for name in _LINKS}
    skill.versions.update(lost_links=links)
    skill.delete()


@transaction.atomic
def teach(skill: Skill, request: str, author: Author, *, should_fire: bool) -> Skill:
    """Make a request an example or a counter-example, in a waiting draft as well."""
    skill = locked(skill)
    note = "Added an example" if should_fire else "Added a counter-example"
    for before in dict.fromkeys([skill.in_force, skill.newest]):
        version = proposed(before, taught(before, request, should_fire=should_fire))
        require_valid(version, before)
        _append(skill, version, author, draft=before.draft, note=note)
    return skill


def taught(version: SkillVersion, request: str, *, should_fire: bool) -> dict[str, list[str]]:
    request = " ".join(request.split())
    if not 0 < len(request) <= LONGEST_EXAMPLE:
        message = f"An example has 1 to {LONGEST_EXAMPLE:,} characters. Try just the request."
        raise Invalid(Finding("examples", message))

    def others(texts: list[str]) -> list[str]:
        return [text for text in texts if wording(text) != wording(request)]

    lists = {name: others(getattr(version, name)) for name in ("examples", "counter_examples")}
    lists["examples" if should_fire else "counter_examples"].append(request)
    return lists


def deleted_skills() -> QuerySet[SkillVersion]:
    """The last published version of each, or its last draft if it had none."""
    orphans = SkillVersion.objects.filter(skill=None).exclude(name__in=Skill.objects.values("name"))
    last = orphans.filter(name=OuterRef("name")).order_by("draft", "-number").values("pk")[:1]
    return orphans.filter(pk=Subquery(last)).order_by("name")


def locked(skill: Skill) -> Skill:
    """The skill as it is now, held against other writers until the transaction ends."""
    try:
        return Skill.objects.select_for_update().get(pk=skill.pk)
    except Skill.DoesNotExist:
        raise Conflict(f"The skill {skill.name} has been deleted.") from None


def _append(
    skill: Skill, version: SkillVersion, author: Author, *, draft: bool = False, note: str = ""
) -> Skill:
    if not draft or not skill.current or skill.current.draft:
        skill.name, skill.current = version.name, None
    try:
        with transaction.atomic():
            skill.save()
    except IntegrityError:
        message = f"There is already a skill called {version.name}. Choose another name."
        raise Invalid(Finding("name", message)) from None
    if skill.name != version.name:
        raise Invalid(Finding("name", "A draft cannot rename a skill. Publish to rename it."))
    earlier = SkillVersion.objects.filter(Q(name=skill.name) | Q(skill=skill))
    version.number = (earlier.aggregate(last=Max("number"))["last"] or 0) + 1
    version.skill, version.draft, version.note = skill, draft, note
    version.author, version.source = author.name, author.source
    version.save()
    skill.current, skill.latest = skill.current or version, version
    skill.save()
    return skill


def _text(text: str) -> str:
    return re.sub(r"\r+\n?", "\n", text).strip()


def _texts(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(_text, texts))))


def _keywords(words: Iterable[str]) -> list[str]:
    return _texts(" ".join(word.lower().split()) for word in words)


_TIDY: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("name", "description", "body"), _text),
    **dict.fromkeys(("examples", "counter_examples", "only_models"), _texts),
    "keywords": _keywords,
    "only_keys": lambda ids: sorted(set(ids)),
}
