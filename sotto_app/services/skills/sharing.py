"""The catalogue that agents read: the published skills that a key may use, or the public skills."""

from functools import lru_cache
from hashlib import sha256

from sotto_app.models import SkillVersion
from sotto_app.services.access.keys import Caller, matches
from sotto_app.services.skills.catalog import CatalogEntry, read_files, skill_catalog, to_skill
from sotto_app.skills.skill import MAX_DESCRIPTION_LENGTH, Skill


def list_shared(caller: Caller | None) -> dict[str, CatalogEntry]:
    """Return the skills by name. None is a visitor with no key."""
    entries = skill_catalog.now().entries
    return {name: entries[name] for name in sorted(entries) if _is_shared(entries[name], caller)}


def _is_shared(entry: CatalogEntry, caller: Caller | None) -> bool:
    if entry.is_public and not entry.only_keys:
        return True
    # Reasoning is hidden from a key because it may quote a skill.
    if caller is None or caller.hide_reasoning:
        return False
    if not entry.admits(None, caller.key_id, caller.teams):
        return False
    if not entry.only_models:
        return True
    granted = [*caller.allowed_models, *caller.team_models]
    matching = (m for m in granted if matches(entry.only_models, m))
    return any(map(caller.may_use_model, (*entry.only_models, *matching)))


def describe(skill: Skill) -> str:
    """Return a description that clients accept. They drop a skill with none, or a long one."""
    return (skill.description or ", ".join(skill.keywords) or skill.name)[:MAX_DESCRIPTION_LENGTH]


def build_archive(entry: CatalogEntry) -> bytes:
    """Return a zip of the skill, without the limits that name this server's keys and models."""
    return _build_archive(entry.version_key[0])


def compute_digest(entry: CatalogEntry) -> str:
    return _compute_digest(entry.version_key)


@lru_cache(20_000)
def _compute_digest(version_key: tuple[int, object]) -> str:
    return f"sha256:{sha256(_build_archive(version_key[0])).hexdigest()}"


def _build_archive(version_id: int) -> bytes:
    from sotto_app.skills.export import export_archive

    version = SkillVersion.objects.get(pk=version_id)
    skill = to_skill(version)
    skill.description, skill.files = describe(skill), read_files(version.files)
    return export_archive(skill)
