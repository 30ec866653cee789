"""Importing skills, after a preview, and exporting them as standard folders."""

import logging
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path, PurePosixPath
from typing import Any, Literal, TypeVar

from django.conf import settings
from django.db import IntegrityError, transaction
from django.db.models import Max

from sotto_app import models
from sotto_app.core.codec import make_storable
from sotto_app.core.messages import Json
from sotto_app.models import ApiKey, SkillVersion
from sotto_app.services.access import audit
from sotto_app.services.platform import cache
from sotto_app.services.skills.catalog import (
    UnreadableFile,
    extract_text,
    hash_files,
    read_files,
    store_files,
    to_skill,
)
from sotto_app.services.skills.editing import Author, Conflict, build_version, follow_file
from sotto_app.skills.bundle import Bundle, read_bytes, read_path, read_upload
from sotto_app.skills.skill import Limits, Problem, Skill

logger = logging.getLogger(__name__)

T = TypeVar("T")

_BATCH = 200
_FOLDER = Author("", SkillVersion.Source.FOLDER)

# The format has no keys for who gets a skill, so these go under `metadata`, as text.
_DRAFT, _DISABLED, _MODELS, _KEYS = "sotto-draft", "sotto-disabled", "sotto-models", "sotto-keys"
_DOCUMENT_SUFFIXES = (".txt", ".md", ".csv", ".pdf", ".doc", ".docx")
_TRUE = ("true", "yes", "on", "1")


@dataclass(frozen=True, slots=True)
class Change:
    path: str
    version: SkillVersion  # as the import would save it; a draft if the file says so
    skill: models.Skill | None  # the stored skill of that name
    before: SkillVersion | None  # the version that it is compared with
    state: str

    @property
    def fields(self) -> list[str]:
        return self.version.changes_from(self.before) if self.before else []

    @property
    def action(self) -> Literal["added", "changed", "unchanged"]:
        if self.before is None:
            return "added"
        if self.fields or (self.before.draft and not self.version.draft):
            return "changed"
        return "unchanged"


@dataclass(frozen=True, slots=True)
class Report:
    changes: list[Change]
    problems: list[Problem]

    def names(self, action: str) -> list[str]:
        return [change.version.name for change in self.changes if change.action == action]

    @property
    def state(self) -> str:
        """Return a token that changes when any of the stored skills does."""
        return sha256(" ".join(change.state for change in self.changes).encode()).hexdigest()

    @property
    def summary(self) -> str:
        counts = [f"{len(self.names(a))} {a}" for a in ("added", "changed", "unchanged")]
        return ", ".join([*counts, f"{sum(p.refused for p in self.problems)} refused"])


def get_import_limits() -> Limits:
    return Limits(
        settings.SOTTO_MAX_SKILL_BYTES,
        settings.SOTTO_MAX_IMPORT_BYTES,
        settings.SOTTO_MAX_IMPORT_FILES,
    )


def read_uploads(files: Mapping[str, bytes]) -> Bundle:
    """Read one file of any name, or a folder's files by their paths."""
    if len(files) == 1:
        [(name, data)] = files.items()
        return read_bytes(data, name, get_import_limits())
    return read_upload(files, get_import_limits())


def preview(bundle: Bundle, team_id: int | None = None) -> Report:
    """Return what an import would do. A new skill would go to the given team."""
    reviewed = set(
        models.Team.objects.filter(second_person_publishes=True).values_list("pk", flat=True)
    )
    stored: dict[str, models.Skill] = {}
    for batch in _split_batches([skill.name for skill in bundle.skills]):
        found = models.Skill.objects.filter(name__in=batch).select_related("live", "draft")
        stored |= {skill.name: skill for skill in found}
    changes, problems = [], list(bundle.problems)
    for incoming in bundle.skills:
        skill, path = stored.get(incoming.name), bundle.paths[incoming.name]
        before = skill.current if skill else None
        needs_review = (skill.team_id if skill else team_id) in reviewed
        if skill and skill.draft and (needs_review or _is_draft(incoming)):
            before = skill.draft
        version, warnings = build_imported(incoming, before)
        version.draft = version.draft or needs_review
        changes.append(Change(path, version, skill, before, skill.state if skill else "new"))
        problems += [Problem(path, warning) for warning in warnings]
    return Report(changes, problems)


def check_documents(bundle: Bundle) -> Iterator[Problem]:
    """Warn of each attached file that is named as a document, but that a model could not read."""
    for skill in bundle.skills:
        folder = PurePosixPath(bundle.paths[skill.name]).parent
        for path, data in skill.files.items():
            try:
                if path.lower().endswith(_DOCUMENT_SUFFIXES):
                    extract_text(data)
            except UnreadableFile as error:
                yield Problem(str(folder / path), f"The model cannot read this file. {error}")


def import_bundle(bundle: Bundle, author: Author, *, state: str | None = None) -> Report:
    """Import skills, provided that the stored ones are in the `state` that a preview gave."""
    try:
        with transaction.atomic():
            for batch in _split_batches(sorted(skill.name for skill in bundle.skills)):
                list(models.Skill.objects.select_for_update().filter(name__in=batch))
            report = preview(bundle, author.team_id)
            if state not in (None, report.state):
                raise Conflict("Someone changed one of these skills since the preview.")
            changes = [change for change in report.changes if change.action != "unchanged"]
            if changes:
                store_files(data for skill in bundle.skills for data in skill.files.values())
                for some in _split_batches(changes):
                    _save_changes(some, author)
                audit.record(
                    "imported", "skills", {"versions": [None, [str(c.version) for c in changes]]}
                )
                cache.invalidate(models.Skill.cache_topic)
    except IntegrityError:
        raise Conflict("Someone saved one of these skills just now. Import again.") from None
    return report


def _split_batches(items: list[T]) -> Iterator[list[T]]:
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))


def _save_changes(changes: list[Change], author: Author) -> None:
    """Save many versions in a few queries. A published one leaves a waiting draft as it is."""
    skills = [
        change.skill or models.Skill(name=change.version.name, team_id=author.team_id)
        for change in changes
    ]
    models.Skill.objects.bulk_create([skill for skill in skills if not skill.pk])
    earlier = SkillVersion.objects.order_by()
    by_name = earlier.filter(name__in=[skill.name for skill in skills]).values_list("name")
    by_skill = earlier.filter(skill__in=skills).values_list("skill")
    last = dict([*by_name.annotate(Max("number")), *by_skill.annotate(Max("number"))])
    for skill, change in zip(skills, changes, strict=True):
        version = change.version
        version.number = max(last.get(skill.name, 0), last.get(skill.pk, 0)) + 1
        version.skill, version.base = skill, skill.live if version.draft else None
        version.author, version.source = author.name, author.source
    SkillVersion.objects.bulk_create([change.version for change in changes])
    for skill, change in zip(skills, changes, strict=True):
        if change.version.draft:
            skill.draft = change.version
        else:
            skill.live = change.version
            if skill.draft and not skill.draft.changes_from(skill.live):
                skill.draft = None
        if author.source == SkillVersion.Source.FOLDER:
            skill.file_version, skill.file_path = change.version, change.path
    fields = ["live", "draft", "file_version", "file_path"]
    models.Skill.objects.bulk_create(
        skills, update_conflicts=True, unique_fields=["id"], update_fields=fields
    )


def import_skills_dir() -> None:
    """Add the new skills of `SKILLS_DIR`, and merge each changed file into its skill."""
    folder = Path(settings.SKILLS_DIR)
    if not folder.exists():
        logger.warning("SKILLS_DIR is %s, which does not exist.", folder)
        return
    if folder.is_dir() and not any(folder.iterdir()):
        return
    # The folder is the operator's own, so the limits on one upload do not apply.
    bundle = read_path(folder, Limits(settings.SOTTO_MAX_SKILL_BYTES, sys.maxsize, sys.maxsize))
    for problem in bundle.problems:
        logger.warning("%s: %s", folder, problem)
    skills = list(models.Skill.with_deleted.select_related("file_version").order_by("pk"))
    owners = {skill.name: skill for skill in skills if not skill.file_version}
    owners |= {skill.file_version.name: skill for skill in skills if skill.file_version}
    published = SkillVersion.objects.filter(draft=False).order_by().values_list("name", flat=True)
    taken = {*owners, *published.distinct(), *(skill.name for skill in skills)}
    try:
        for incoming in bundle.skills:
            if (owner := owners.get(incoming.name)) and not (owner.deleted_at or owner.source_id):
                _update_from_file(owner, incoming, bundle.paths[incoming.name])
        new = [incoming for incoming in bundle.skills if incoming.name not in taken]
        import_bundle(replace(bundle, skills=new), _FOLDER)
    except Conflict:
        logger.info("Another process is importing %s.", folder)


def _update_from_file(skill: models.Skill, incoming: Skill, path: str) -> None:
    version, _ = build_imported(incoming, skill.file_version or skill.current)
    if not skill.file_version or version.changes_from(skill.file_version):
        store_files(incoming.files.values())
        follow_file(skill, version, path, _FOLDER, may_publish=not version.draft)
    elif skill.file_path != path:
        models.Skill.objects.filter(pk=skill.pk).update(file_path=path)


class UnknownSkills(Exception):
    pass


def find_versions(names: Collection[str]) -> list[SkillVersion]:
    """Return the current versions of the named skills, or of every skill if none is named."""
    skills = models.Skill.objects.select_related("live", "draft")
    found = list(skills.filter(name__in=map(make_storable, names)) if names else skills)
    if unknown := set(names) - {skill.name for skill in found}:
        raise UnknownSkills(f"There is no skill called {', '.join(sorted(unknown))}.")
    return [skill.current for skill in found]


def export_versions(versions: Iterable[SkillVersion]) -> Iterator[Skill]:
    key_names = dict(ApiKey.objects.values_list("pk", "name"))
    for version in versions:
        settings = {
            _DRAFT: "true" if version.draft else "",
            _DISABLED: "" if version.enabled else "true",
            _MODELS: "\n".join(version.only_models),
            _KEYS: "\n".join(key_names.get(pk, "(a deleted key)") for pk in version.only_keys),
        }
        frontmatter = _add_settings(
            version.frontmatter, {k: text for k, text in settings.items() if text}
        )
        yield replace(to_skill(version), frontmatter=frontmatter, files=read_files(version.files))


def _is_draft(skill: Skill) -> bool:
    return _split_settings(skill.frontmatter)[1].get(_DRAFT, "").lower() in _TRUE


def build_imported(skill: Skill, before: SkillVersion | None) -> tuple[SkillVersion, list[str]]:
    """Return the unsaved version that a file stands for, and any warnings."""
    content, warnings = _extract_content(skill, before)
    version = build_version(before, content)
    version.draft = _is_draft(skill)
    return version, warnings


def _extract_content(skill: Skill, before: SkillVersion | None) -> tuple[dict[str, Any], list[str]]:
    """Return a version's fields and any warnings, without limits that the file omits."""
    frontmatter, settings = _split_settings(skill.frontmatter)
    content = {name: getattr(skill, name) for name in SkillVersion.CONTENT if hasattr(skill, name)}
    content |= {"frontmatter": frontmatter, "files": hash_files(skill.files)}
    if _DISABLED in settings:
        content["enabled"] = settings[_DISABLED].lower() not in _TRUE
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


def _add_settings(frontmatter: Json, settings: dict[str, str]) -> Json:
    metadata = frontmatter.get("metadata") or {}
    if settings and isinstance(metadata, dict):
        return frontmatter | {"metadata": metadata | settings}
    return frontmatter | settings


def _split_settings(frontmatter: Json) -> tuple[Json, dict[str, str]]:
    rest = dict(frontmatter)
    holder = rest
    if isinstance(rest.get("metadata"), dict):
        holder = rest["metadata"] = dict(rest["metadata"])
    given = {key: holder.pop(key) for key in (_DRAFT, _DISABLED, _MODELS, _KEYS) if key in holder}
    if not rest.get("metadata"):
        rest.pop("metadata", None)
    return rest, {key: _to_text(value) for key, value in given.items()}


def _to_text(value: object) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value).strip()
