"""Stored skills as standard folders hold them, and the way back."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

from sotto_app import models
from sotto_app.core.messages import Json
from sotto_app.models import ApiKey, SkillVersion
from sotto_app.models.fields import storable
from sotto_app.services.skills.files import digests_of, read_files
from sotto_app.services.skills.reading import as_skill
from sotto_app.skills.skill import Skill

# The format has no keys for who gets a skill, so these go under `metadata`, as text.
_DISABLED, _MODELS, _KEYS = "sotto-disabled", "sotto-models", "sotto-keys"


class UnknownSkills(Exception):
    pass


def versions_named(names: Collection[str]) -> list[SkillVersion]:
    """The versions in force of these skills, or of every skill if none is named."""
    skills = models.Skill.objects.exclude(current=None).select_related("current")
    found = list(skills.filter(name__in=map(storable, names)) if names else skills)
    if unknown := set(names) - {skill.name for skill in found}:
        raise UnknownSkills(f"There is no skill called {', '.join(sorted(unknown))}.")
    return [skill.in_force for skill in found]


def exported(versions: Iterable[SkillVersion]) -> Iterator[Skill]:
    key_names = dict(ApiKey.objects.values_list("pk", "name"))
    for version in versions:
        settings = {
            _DISABLED: "true" if version.draft or not version.enabled else "",
            _MODELS: "\n".join(version.only_models),
            _KEYS: "\n".join(key_names.get(pk, "(a deleted key)") for pk in version.only_keys),
        }
        frontmatter = _with(version.frontmatter, {k: text for k, text in settings.items() if text})
        yield replace(as_skill(version), frontmatter=frontmatter, files=read_files(version.files))


def content_of(skill: Skill, before: SkillVersion | None) -> tuple[dict[str, Any], list[str]]:
    """A version's fields, and any warnings. Limits that the file does not mention are left out."""
    frontmatter, settings = _without_settings(skill.frontmatter)
    content = {name: getattr(skill, name) for name in SkillVersion.CONTENT if hasattr(skill, name)}
    content |= {"frontmatter": frontmatter, "files": digests_of(skill.files)}
    if _DISABLED in settings:
        content["enabled"] = settings[_DISABLED].lower() not in ("true", "yes", "on", "1")
    if _MODELS in settings:
        content["only_models"] = settings[_MODELS].splitlines()
    if not (names := settings.get(_KEYS, "").splitlines()):
        return content, []
    keys = ApiKey.objects.filter(name__in=names)
    # Names need not be unique, so the keys that the skill already has come first.
    had = keys.filter(pk__in=before.only_keys if before else [])
    keys = had | keys.exclude(name__in=had.values("name"))
    if ids := list(keys.values_list("pk", flat=True)):
        return content | {"only_keys": ids}, []
    warning = f"It is limited to API keys that are not here ({', '.join(names)}), so it is off."
    return content | {"enabled": False}, [warning]


def _with(frontmatter: Json, settings: dict[str, str]) -> Json:
    metadata = frontmatter.get("metadata") or {}
    if settings and isinstance(metadata, dict):
        return frontmatter | {"metadata": metadata | settings}
    return frontmatter | settings


def _without_settings(frontmatter: Json) -> tuple[Json, dict[str, str]]:
    rest = dict(frontmatter)
    holder = rest
    if isinstance(rest.get("metadata"), dict):
        holder = rest["metadata"] = dict(rest["metadata"])
    given = {key: holder.pop(key) for key in (_DISABLED, _MODELS, _KEYS) if key in holder}
    if not rest.get("metadata"):
        rest.pop("metadata", None)
    return rest, {key: _as_text(value) for key, value in given.items()}


def _as_text(value: object) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value).strip()
