"""Reading many skills at once, with their attached files: from a folder, a zip or an upload."""

import logging
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from sotto_app.skills import paths, sources
from sotto_app.skills.problems import DEFAULT_LIMITS, Limits, Problem, Refusal, size_in_words
from sotto_app.skills.skill import Skill
from sotto_app.skills.sources import SourceFile

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Bundle:
    skills: list[Skill] = field(default_factory=list)  # in path order; no name is there twice
    problems: list[Problem] = field(default_factory=list)
    paths: dict[str, str] = field(default_factory=dict)  # each skill's SKILL.md, by its name


def load_skills(skills_dir: str | os.PathLike[str]) -> list[Skill]:
    """The skills under a folder. A bad file is logged and skipped; a missing folder has none."""
    if not Path(skills_dir).exists():
        return []
    # The folder is the program's own, so one large skill must not cost it all the others.
    bundle = read_path(skills_dir, Limits(total_bytes=sys.maxsize, files=sys.maxsize))
    for problem in bundle.problems:
        logger.log(
            logging.WARNING if problem.refused else logging.INFO, "%s: %s", skills_dir, problem
        )
    return bundle.skills


def read_path(path: str | os.PathLike[str], limits: Limits = DEFAULT_LIMITS) -> Bundle:
    """Read a folder, a zip or a lone SKILL.md from the disk."""
    path = Path(path).resolve()
    if path.is_dir():
        return _Import(limits, path.name).read(sources.folder_files(path))
    try:
        size = path.stat().st_size if path.exists() else 0
        data = sources.read_from_disk(path, min(size, limits.total_bytes + 1))
    except Refusal as refusal:
        return Bundle(problems=[refusal.at(paths.printable(path.name))])
    return read_bytes(data, f"{path.parent.name}/{path.name}", limits)


def read_bytes(
    data: bytes, filename: str = paths.SKILL_FILE, limits: Limits = DEFAULT_LIMITS
) -> Bundle:
    """Read one uploaded file: a zip, or a SKILL.md by any name."""
    file = PurePosixPath(paths.printable(paths.normalised(filename)))
    if data.startswith((b"PK\x03\x04", b"PK\x05\x06")) or file.suffix.lower() == ".zip":
        return _Import(limits, file.stem).read(sources.zip_files(data, limits))
    folder = file.parent.name if paths.is_skill_file(file.name) else file.stem
    return _Import(limits, folder).read(sources.uploaded_files({paths.SKILL_FILE: data}))


def read_upload(files: Mapping[str, bytes], limits: Limits = DEFAULT_LIMITS) -> Bundle:
    """Read a browser's folder upload, given by relative path."""
    return _Import(limits, "").read(sources.uploaded_files(files))


class _Import:
    def __init__(self, limits: Limits, root_name: str) -> None:
        self.limits = limits
        self.root_name = paths.printable(root_name)  # for a nameless skill at the top
        self.problems: list[Problem] = []

    def read(self, source: Iterable[SourceFile]) -> Bundle:
        try:
            files = self._usable(self._within_limits(source))
        except Refusal as refusal:
            return Bundle(problems=[refusal.at("")])
        skills = self._without_repeats(self._read_skills(files))
        if not skills and not self.problems:
            self._refuse("", f"There is no {paths.SKILL_FILE} in it. Each skill needs one.")
        return Bundle(
            list(skills.values()),
            sorted(self.problems, key=lambda problem: problem.path),
            {skill.name: path for path, skill in skills.items()},
        )

    def _refuse(self, path: str, message: str) -> None:
        self.problems.append(Problem(paths.printable(path), message, refused=True))

    def _within_limits(self, source: Iterable[SourceFile]) -> list[SourceFile]:
        files, size = [], 0
        for file in source:
            if paths.is_junk(paths.normalised(file.path)):
                continue
            files.append(file)
            size += file.size
            if len(files) > self.limits.files:
                sources.refuse_count(self.limits)
            if size > self.limits.total_bytes:
                sources.refuse_size(self.limits)
        return files

    def _usable(self, files: list[SourceFile]) -> dict[str, SourceFile]:
        usable: dict[str, SourceFile] = {}
        named = [(paths.normalised(file.path), file) for file in files]
        for path, file in sorted(named, key=lambda pair: pair[0].split("/")):
            if fault := file.fault or paths.path_fault(path, usable):
                self._refuse(path, fault)
            elif path in usable:
                self._refuse(path, "This path is there twice. The first is used.")
            else:
                usable[path] = file
        return usable

    def _read_skills(self, files: dict[str, SourceFile]) -> dict[str, Skill]:
        """By the path of its SKILL.md. Any other file goes to the nearest skill above it."""
        owners: dict[str, Skill | None] = {}  # by folder; None where the skill was refused
        skills: dict[str, Skill] = {}
        attachments = dict(files)
        for path in sorted(filter(paths.is_skill_file, files), key=lambda p: p.count("/")):
            folder = path.rpartition("/")[0]
            if folder in owners:
                continue
            skill, problems = self._parse(path, files[path])
            if not skill and any(owners.get(above) for above in paths.folders_above(folder)):
                # A template or a page of notes, as likely as a broken skill.
                message = f"Kept as an attached file, not as a skill. {problems[0].message}"
                self.problems.append(Problem(path, message, problems[0].line))
                continue
            self.problems += problems
            owners[folder] = skill
            del attachments[path]
            if skill:
                skills[path] = skill
        for path, file in attachments.items():
            self._attach(path, file, owners)
        return {path: skills[path] for path in files if path in skills}

    def _parse(self, path: str, file: SourceFile) -> tuple[Skill | None, list[Problem]]:
        # Imported here so that the library can be imported without PyYAML.
        from sotto_app.skills.skill_file import parse_skill

        try:
            if file.size > self.limits.skill_file_bytes:
                limit = size_in_words(self.limits.skill_file_bytes)
                raise Refusal(f"It is over the limit of {limit}. Move detail to attached files.")
            return parse_skill(file.read(), path, self.root_name)
        except Refusal as refusal:
            return None, [refusal.at(path)]

    def _attach(self, path: str, file: SourceFile, owners: dict[str, Skill | None]) -> None:
        folder = next((above for above in paths.folders_above(path) if above in owners), None)
        if folder is None or not (skill := owners[folder]):
            return
        relative = path[len(folder) :].removeprefix("/")
        try:
            if fault := paths.attachment_fault(relative, skill.files):
                raise Refusal(fault)
            skill.files[relative] = file.read()
        except Refusal as refusal:
            self.problems.append(refusal.at(path))

    def _without_repeats(self, skills: dict[str, Skill]) -> dict[str, Skill]:
        """Of skills with one name, keep that in a folder of the name, or else the first."""
        kept: dict[str, str] = {}
        for path in sorted(skills, key=lambda path: self._folder_name(path) != skills[path].name):
            name = skills[path].name
            if kept.setdefault(name, path) != path:
                self._refuse(path, f"The name {name} is taken by {kept[name]}. Rename one of them.")
        return {path: skill for path, skill in skills.items() if kept[skill.name] == path}

    def _folder_name(self, path: str) -> str:
        return PurePosixPath(path).parent.name or self.root_name
