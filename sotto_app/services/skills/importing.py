"""Importing skills: first what would happen, then doing it."""

import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from django.conf import settings
from django.db import IntegrityError, transaction
from django.db.models import Max

from sotto_app.models import Skill, SkillVersion
from sotto_app.services import cache
from sotto_app.services.skills.editing import Author, Conflict, proposed
from sotto_app.services.skills.exporting import content_of
from sotto_app.services.skills.files import store_files
from sotto_app.skills.bundle import Bundle, read_bytes, read_path, read_upload
from sotto_app.skills.problems import Limits, Problem

logger = logging.getLogger(__name__)

_BATCH = 200


@dataclass(frozen=True, slots=True)
class Change:
    path: str
    version: SkillVersion  # as the import would save it
    skill: Skill | None  # the one that it replaces

    @property
    def fields(self) -> list[str]:
        """Those that differ from the version in force."""
        return self.version.changes_from(self.skill.in_force) if self.skill else []

    @property
    def action(self) -> Literal["added", "changed", "unchanged"]:
        if self.skill is None:
            return "added"
        return "changed" if self.fields or self.skill.in_force.draft else "unchanged"


@dataclass(frozen=True, slots=True)
class Report:
    changes: list[Change]
    problems: list[Problem]

    def names(self, action: str) -> list[str]:
        return [change.version.name for change in self.changes if change.action == action]

    @property
    def summary(self) -> str:
        counts = [f"{len(self.names(a))} {a}" for a in ("added", "changed", "unchanged")]
        return ", ".join([*counts, f"{sum(p.refused for p in self.problems)} refused"])


def import_limits() -> Limits:
    return Limits(
        settings.SOTTO_MAX_SKILL_BYTES,
        settings.SOTTO_MAX_IMPORT_BYTES,
        settings.SOTTO_MAX_IMPORT_FILES,
    )


def read_uploads(files: Mapping[str, bytes]) -> Bundle:
    """One file by any name, or a folder's files by their paths."""
    if len(files) == 1:
        [(name, data)] = files.items()
        return read_bytes(data, name, import_limits())
    return read_upload(files, import_limits())


def preview(bundle: Bundle) -> Report:
    names = [skill.name for skill in bundle.skills]
    stored = Skill.objects.select_related("current").order_by().in_bulk(names, field_name="name")
    changes, problems = [], list(bundle.problems)
    for incoming in bundle.skills:
        skill, path = stored.get(incoming.name), bundle.paths[incoming.name]
        before = skill.in_force if skill else None
        content, warnings = content_of(incoming, before)
        changes.append(Change(path, proposed(before, content), skill))
        problems += [Problem(path, warning) for warning in warnings]
    return Report(changes, problems)


def import_bundle(bundle: Bundle, author: Author) -> Report:
    try:
        with transaction.atomic():
            report = preview(bundle)
            changes = [change for change in report.changes if change.action != "unchanged"]
            if changes:
                store_files(data for skill in bundle.skills for data in skill.files.values())
                _publish([change.version for change in changes], author)
    except IntegrityError:
        raise Conflict("Someone saved one of these skills just now. Import again.") from None
    return report


def import_skills_dir() -> None:
    """Bring in `SKILLS_DIR`, but never over an edit or a deletion made elsewhere."""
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
    taken_over = _taken_over()
    bundle = replace(bundle, skills=[s for s in bundle.skills if s.name not in taken_over])
    try:
        import_bundle(bundle, Author("", SkillVersion.Source.FOLDER))
    except Conflict:
        logger.info("Another process is importing %s.", folder)


def _taken_over() -> set[str]:
    """The names of skills that were last saved by someone, or were deleted or renamed."""
    following = Skill.objects.filter(latest__source=SkillVersion.Source.FOLDER).values("name")
    others = SkillVersion.objects.exclude(name__in=following)
    return set(others.order_by().values_list("name", flat=True).distinct())


def _publish(versions: list[SkillVersion], author: Author) -> None:
    """As `editing` saves one version, but in a few queries for each batch."""
    for start in range(0, len(versions), _BATCH):
        batch = {version.name: version for version in versions[start : start + _BATCH]}
        Skill.objects.bulk_create([Skill(name=name) for name in batch], ignore_conflicts=True)
        skills = list(Skill.objects.select_for_update().filter(name__in=batch))
        earlier = SkillVersion.objects.filter(name__in=batch).order_by()
        last = dict(earlier.values_list("name").annotate(Max("number")))
        for skill in skills:
            version = batch[skill.name]
            version.skill, version.number = skill, last.get(skill.name, 0) + 1
            version.author, version.source = author.name, author.source
        SkillVersion.objects.bulk_create(batch.values())
        for skill in skills:
            skill.current = skill.latest = batch[skill.name]
        Skill.objects.bulk_create(
            skills, update_conflicts=True, unique_fields=["id"], update_fields=["current", "latest"]
        )
    cache.changed(Skill.cache_topic)
