"""Reading many skills at once, with their attached files: from a folder, a zip or an upload."""

import io
import logging
import os
import stat
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NoReturn

from sotto_app.skills.skill import (
    DEFAULT_LIMITS,
    SKILL_FILE,
    Limits,
    Problem,
    ReadError,
    Skill,
    check_attachment_path,
    check_path,
    format_size,
    is_junk,
    is_skill_file,
    list_parent_folders,
    make_printable,
    normalize_path,
)

logger = logging.getLogger(__name__)

LINK_MESSAGE = "Links and special files are not imported. Put a copy of the file in its place."
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError)
# Beside its files, a zip lists folders, macOS's shadow files and perhaps a whole .git.
_ZIP_ENTRIES_PER_FILE = 20


@dataclass(frozen=True, slots=True)
class SourceFile:
    path: str  # as the source spells it
    size: int
    read: Callable[[], bytes]  # gives at most `size` bytes, or raises ReadError
    fault: str | None = None  # why it must not be read


@dataclass(frozen=True, slots=True)
class Bundle:
    skills: list[Skill] = field(default_factory=list)  # in path order; no name is there twice
    problems: list[Problem] = field(default_factory=list)
    paths: dict[str, str] = field(default_factory=dict)  # each skill's SKILL.md, by its name


def load_skills(skills_dir: str | os.PathLike[str]) -> list[Skill]:
    """Return the skills under a folder, if it exists. A bad file is logged and skipped."""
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
        return _BundleReader(limits, path.name).read(_list_folder(path))
    try:
        size = path.stat().st_size if path.exists() else 0
        data = _read_from_disk(path, min(size, limits.total_bytes + 1))
    except ReadError as error:
        return Bundle(problems=[error.to_problem(make_printable(path.name))])
    return read_bytes(data, f"{path.parent.name}/{path.name}", limits)


def read_bytes(data: bytes, filename: str = SKILL_FILE, limits: Limits = DEFAULT_LIMITS) -> Bundle:
    """Read one uploaded file: a zip, or a SKILL.md by any name."""
    file = PurePosixPath(make_printable(normalize_path(filename)))
    if data.startswith((b"PK\x03\x04", b"PK\x05\x06")) or file.suffix.lower() == ".zip":
        return _BundleReader(limits, file.stem).read(_list_zip(data, limits))
    folder = file.parent.name if is_skill_file(file.name) else file.stem
    return _BundleReader(limits, folder).read(_list_upload({SKILL_FILE: data}))


def read_upload(files: Mapping[str, bytes], limits: Limits = DEFAULT_LIMITS) -> Bundle:
    """Read a browser's folder upload, given by relative path."""
    return _BundleReader(limits, "").read(_list_upload(files))


def read_listed_files(files: Iterable[SourceFile], limits: Limits, root_name: str) -> Bundle:
    """Read files from anywhere else. A nameless skill at the top is called `root_name`."""
    return _BundleReader(limits, root_name).read(files)


class _BundleReader:
    def __init__(self, limits: Limits, root_name: str) -> None:
        self.limits = limits
        self.root_name = make_printable(root_name)  # for a nameless skill at the top
        self.problems: list[Problem] = []

    def read(self, source: Iterable[SourceFile]) -> Bundle:
        try:
            files = self._filter_usable(self._enforce_limits(source))
        except ReadError as error:
            return Bundle(problems=[error.to_problem("")])
        skills = self._drop_duplicates(self._read_skills(files))
        if not skills and not self.problems:
            self._refuse("", f"There is no {SKILL_FILE} in it. Each skill needs one.")
        return Bundle(
            list(skills.values()),
            sorted(self.problems, key=lambda problem: problem.path),
            {skill.name: path for path, skill in skills.items()},
        )

    def _refuse(self, path: str, message: str) -> None:
        self.problems.append(Problem(make_printable(path), message, refused=True))

    def _enforce_limits(self, source: Iterable[SourceFile]) -> list[SourceFile]:
        files, size = [], 0
        for file in source:
            if is_junk(normalize_path(file.path)):
                continue
            files.append(file)
            size += file.size
            if len(files) > self.limits.files:
                _refuse_count(self.limits)
            if size > self.limits.total_bytes:
                _refuse_size(self.limits)
        return files

    def _filter_usable(self, files: list[SourceFile]) -> dict[str, SourceFile]:
        usable: dict[str, SourceFile] = {}
        named = [(normalize_path(file.path), file) for file in files]
        for path, file in sorted(named, key=lambda pair: pair[0].split("/")):
            if fault := file.fault or check_path(path, usable):
                self._refuse(path, fault)
            elif path in usable:
                self._refuse(path, "This path is there twice. The first is used.")
            else:
                usable[path] = file
        return usable

    def _read_skills(self, files: dict[str, SourceFile]) -> dict[str, Skill]:
        """Return skills by their SKILL.md's path. Other files go to the nearest skill above."""
        owners: dict[str, Skill | None] = {}  # by folder; None where the skill was refused
        skills: dict[str, Skill] = {}
        attachments = dict(files)
        for path in sorted(filter(is_skill_file, files), key=lambda p: p.count("/")):
            folder = path.rpartition("/")[0]
            if folder in owners:
                continue
            skill, problems = self._parse(path, files[path])
            if not skill and any(owners.get(above) for above in list_parent_folders(folder)):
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
                limit = format_size(self.limits.skill_file_bytes)
                raise ReadError(f"It is over the limit of {limit}. Move detail to attached files.")
            return parse_skill(file.read(), path, self.root_name)
        except ReadError as error:
            return None, [error.to_problem(path)]

    def _attach(self, path: str, file: SourceFile, owners: dict[str, Skill | None]) -> None:
        folder = next((above for above in list_parent_folders(path) if above in owners), None)
        if folder is None or not (skill := owners[folder]):
            return
        relative = path[len(folder) :].removeprefix("/")
        try:
            if fault := check_attachment_path(relative, skill.files):
                raise ReadError(fault)
            skill.files[relative] = file.read()
        except ReadError as error:
            self.problems.append(error.to_problem(path))

    def _drop_duplicates(self, skills: dict[str, Skill]) -> dict[str, Skill]:
        """Keep one skill for each name: the one in a folder of that name, or else the first."""
        kept: dict[str, str] = {}
        for path in sorted(
            skills, key=lambda path: self._get_folder_name(path) != skills[path].name
        ):
            name = skills[path].name
            if kept.setdefault(name, path) != path:
                self._refuse(path, f"The name {name} is taken by {kept[name]}. Rename one of them.")
        return {path: skill for path, skill in skills.items() if kept[skill.name] == path}

    def _get_folder_name(self, path: str) -> str:
        return PurePosixPath(path).parent.name or self.root_name


def _list_upload(files: Mapping[str, bytes]) -> Iterator[SourceFile]:
    for path, data in files.items():
        yield SourceFile(path, len(data), partial(bytes, data))


def _list_folder(root: Path) -> Iterator[SourceFile]:
    folders = [root]
    while folders:
        folder = folders.pop()
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if not entry.is_dir(follow_symlinks=False):
                        yield _describe_disk_file(entry, root)
                    elif not is_junk(entry.name):
                        folders.append(Path(entry))
        except OSError as error:
            yield SourceFile(
                folder.relative_to(root).as_posix(), 0, bytes, _describe_os_error(error)
            )


def _list_zip(data: bytes, limits: Limits) -> Iterator[SourceFile]:
    if len(data) > limits.total_bytes:
        _refuse_size(limits)
    # zipfile builds an object for every entry on opening, whatever count the header claims.
    if data.count(b"PK\x01\x02") > limits.files * _ZIP_ENTRIES_PER_FILE:
        _refuse_count(limits)
    try:
        archive = _open_zip(data)
    except _ZIP_ERRORS:
        raise ReadError("The zip is damaged or incomplete. Make it again.") from None
    if sum(entry.compress_size for entry in archive.infolist()) > len(data):
        raise ReadError("The zip's entries overlap, as those of a zip bomb do. Make it again.")
    for entry in archive.infolist():
        if not entry.orig_filename.endswith(("/", "\\")):
            read = partial(_unpack, archive, entry)
            yield SourceFile(entry.orig_filename, entry.file_size, read, _check_zip_entry(entry))


def _read_from_disk(path: Path, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise ReadError(_describe_os_error(error)) from None


def _refuse_size(limits: Limits) -> NoReturn:
    limit = format_size(limits.total_bytes)
    raise ReadError(f"The import is over the limit of {limit}, unpacked. Import it in parts.")


def _refuse_count(limits: Limits) -> NoReturn:
    raise ReadError(f"The import is over the limit of {limits.files:,} files. Import it in parts.")


def _describe_disk_file(entry: os.DirEntry[str], root: Path) -> SourceFile:
    path = Path(entry).relative_to(root).as_posix()
    if not entry.is_file(follow_symlinks=False):
        return SourceFile(path, 0, bytes, LINK_MESSAGE)
    size = entry.stat().st_size
    return SourceFile(path, size, partial(_read_from_disk, Path(entry), size))


def _describe_os_error(error: OSError) -> str:
    return f"It cannot be read: {error.strerror}."


def _open_zip(data: bytes) -> zipfile.ZipFile:
    try:  # macOS writes names in UTF-8 without saying so
        return zipfile.ZipFile(io.BytesIO(data), metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return zipfile.ZipFile(io.BytesIO(data))


def _check_zip_entry(entry: zipfile.ZipInfo) -> str | None:
    if stat.S_ISLNK(entry.external_attr >> 16):
        return LINK_MESSAGE
    if entry.flag_bits & 1:
        return "The file has a password. Make the zip again without one."
    # zipfile cannot stop bzip2 or LZMA at a given size, so a few bytes could fill the memory.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return "The file is packed by an unusual method. Make the zip again with Deflate."
    return None


def _unpack(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    try:
        with archive.open(entry) as file:
            # With a size, unpacking stops there, and an understated one fails the checksum.
            return file.read(entry.file_size + 1)
    except (*_ZIP_ERRORS, OverflowError):
        raise ReadError("The file is damaged, or larger than the zip says. Zip it again.") from None
