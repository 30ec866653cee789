"""Reading skills: the live ones as this process caches them, stored versions, and their files."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from hashlib import sha256
from io import BytesIO
from typing import Any
from zipfile import ZipFile

from django.db.models import Q

from sotto_app import models
from sotto_app.core.codec import make_storable
from sotto_app.core.messages import Json
from sotto_app.models import SkillFile, SkillVersion
from sotto_app.services.access.keys import Teams, matches
from sotto_app.services.platform.cache import Cached
from sotto_app.skills.skill import MEGABYTE, Skill, format_size

MAX_PDF_PAGES = 1_000
MAX_WORD_BYTES = 50 * MEGABYTE
MAX_INLINED_FILE_CHARACTERS, MAX_INLINED_CHARACTERS = 8_000, 24_000
FILE_HEADING = "### Attached file: "

_PDF, _ZIP = b"%PDF-", b"PK\x03\x04"
_NOT_TEXT = "It is not UTF-8 text, a PDF or a .docx file. Save it as one of those."
# "Bash(git add:*)" is one entry, although it has a space in it.
_TOOL = re.compile(r"[^\s,(]+(?:\([^)]*\))?")


class UnreadableFile(Exception):
    """An attached file has no text that a model could be given."""


@dataclass(frozen=True, slots=True)
class CatalogEntry:
    skill: Skill
    only_models: tuple[str, ...]
    only_keys: frozenset[int]
    skill_id: int
    team_id: int | None
    is_public: bool
    version_key: tuple[int, object]  # its id and time, since a restored database reuses ids

    @classmethod
    def from_version(cls, version: SkillVersion) -> "CatalogEntry":
        limits = tuple(version.only_models), frozenset(version.only_keys)
        return cls(
            to_skill(version),
            *limits,
            version.skill_id,
            version.skill.team_id,
            version.public,
            (version.pk, version.created_at),
        )

    def admits(self, model: str | None, key_id: int | None, teams: Teams) -> bool:
        """Return whether a request may have the skill. A trial in the admin passes None."""
        if self.team_id and teams and self.team_id not in teams:
            return False
        if self.only_keys and key_id is not None and key_id not in self.only_keys:
            return False
        if not self.only_models or model is None:
            return True
        return matches(self.only_models, model)


class SkillCatalog:
    def __init__(self, entries: Iterable[CatalogEntry]) -> None:
        self.entries = {entry.skill.name: entry for entry in entries}
        self.matchable = [e.skill for e in self.entries.values() if not lacks_memory(e.skill)]
        self.always_on = [s for s in self.matchable if s.always_on and not s.by_name_only]
        self._limited = [
            e for e in self.entries.values() if e.only_models or e.only_keys or e.team_id
        ]
        self._all_but = lru_cache(64)(frozenset(self.entries).difference)
        self.allowed = lru_cache(256)(self._list_allowed)

    @cached_property
    def by_tool(self) -> dict[str, list[str]]:
        """Return, for each tool, the skills whose `allowed-tools` names it."""
        skills: dict[str, list[str]] = {}
        for name, entry in self.entries.items():
            for tool in parse_allowed_tools(entry.skill.frontmatter):
                skills.setdefault(tool, []).append(name)
        return skills

    def _list_allowed(
        self, model: str | None, key_id: int | None, teams: Teams
    ) -> frozenset[str] | None:
        """Return the names that may fire, or None for all. Equal limits share one set."""
        barred = tuple(e.skill.name for e in self._limited if not e.admits(model, key_id, teams))
        return self._all_but(barred) if barred else None


def lacks_memory(skill: Skill) -> bool:
    """Return whether this is the memory starter skill while the memory tools are off."""
    is_starter = skill.name == "memory" and "assert_fact" in parse_allowed_tools(skill.frontmatter)
    return is_starter and not models.Memory.is_on()


class _CatalogLoader:
    """Reads only the versions that are new since the last load."""

    def __init__(self) -> None:
        self._loaded: dict[tuple[Any, ...], CatalogEntry] = {}

    def __call__(self) -> SkillCatalog:
        enabled = models.Skill.objects.filter(live__enabled=True)
        # A database that is restored from a backup gives out the same ids again.
        wanted = list(enabled.values_list("live", "live__created_at", "team"))
        new = SkillVersion.objects.select_related("skill").in_bulk(
            [k[0] for k in wanted if k not in self._loaded]
        )
        self._loaded = {
            key: self._loaded.get(key) or CatalogEntry.from_version(new[key[0]]) for key in wanted
        }
        return SkillCatalog(self._loaded.values())


skill_catalog = Cached(_CatalogLoader(), "skills")


def read_skill_text(name: str, version: int | None) -> str | None:
    found = find_version(name, version)
    return found.body if found else None


def list_skill_files(name: str, version: int | None) -> list[str]:
    """Return the paths of the files that a model can read."""
    found = find_version(name, version)
    files = examine_files(found.files) if found else {}
    return [path for path, file in files.items() if not file.problem]


def read_skill_file(name: str, version: int | None, path: str) -> str | None:
    """Return a file's text, or None if there is no such file. Raise UnreadableFile."""
    found = find_version(name, version)
    if found is None or path not in found.files:
        return None
    return read_file_text(found.files[path])


def render_small_files(name: str, version: int | None) -> str:
    """Return a skill's small files as prompt text, starting with those that it mentions."""
    found = find_version(name, version)
    if found is None:
        return ""
    files, parts, room = examine_files(found.files), [], MAX_INLINED_CHARACTERS
    for path in sorted(files, key=lambda path: path not in found.body):
        if files[path].problem:
            continue
        text = read_file_text(files[path].digest)
        part = f"\n\n{FILE_HEADING}{path}\n{text.strip()}"
        if len(text) <= MAX_INLINED_FILE_CHARACTERS and len(part) <= room:
            parts.append(part)
            room -= len(part)
    return "".join(parts)


def list_enabled_scripts(name: str, version: int | None) -> list[str]:
    found = find_version(name, version)
    return found.scripts if found and found.scripts_enabled else []


def list_skill_tools(name: str, version: int | None) -> list[str]:
    """Return the tools that are linked to a skill, and those in this version's `allowed-tools`."""
    found = find_version(name, version)
    if found is None:
        return []
    linked = models.Tool.objects.filter(skills=found.skill_id, skills__deleted_at=None)
    return [*linked.values_list("name", flat=True), *parse_allowed_tools(found.frontmatter)]


def find_pinned_version(name: str, number: int) -> SkillVersion | None:
    """Find `name@number`, where the name is the one the version had or the one its skill has."""
    versions = SkillVersion.objects.filter(number=number).select_related("skill")
    version = versions.filter(name=name).first()
    version = version or versions.filter(skill__name=name, skill__deleted_at=None).first()
    if version is None or version.skill.deleted_at:
        return None
    return version


def build_usage_filter(name: str) -> Q:
    """Return a filter for the RunSkill rows of a skill, under this name and its former ones."""
    renamed = SkillVersion.objects.filter(skill__name=name, skill__deleted_at=None)
    numbers = defaultdict(list)
    for former, number in renamed.exclude(name=name).values_list("name", "number"):
        numbers[former].append(number)
    found = Q(name=name)
    for former, used in numbers.items():
        found |= Q(name=former, version__in=used)
    return found


def parse_allowed_tools(frontmatter: Json) -> list[str]:
    """Parse `allowed-tools`, which people write as a list, or as text with spaces or commas."""
    given = frontmatter.get("allowed-tools")
    entries = given if isinstance(given, list) else [given]
    return [tool for entry in entries if isinstance(entry, str) for tool in _TOOL.findall(entry)]


def to_skill(version: SkillVersion) -> Skill:
    """Convert a version to the library's Skill, without its files."""
    return Skill(
        version.name,
        version.description,
        version.body,
        version.keywords,
        version.examples,
        version.counter_examples,
        version.always_on,
        version.by_name_only,
        version.frontmatter,
        version=version.number,
    )


def find_version(name: str, version: int | None) -> SkillVersion | None:
    return SkillVersion.objects.filter(name=name, number=version or 0).first()


def hash_files(files: Mapping[str, bytes]) -> dict[str, str]:
    return {path: sha256(data).hexdigest() for path, data in sorted(files.items())}


def store_files(contents: Iterable[bytes]) -> None:
    rows = [SkillFile(sha256(data).hexdigest(), len(data), data) for data in set(contents)]
    SkillFile.objects.bulk_create(rows, batch_size=20, ignore_conflicts=True)


def read_files(digests: Mapping[str, str]) -> dict[str, bytes]:
    stored = SkillFile.objects.in_bulk(set(digests.values()))
    return {path: bytes(stored[digest].data) for path, digest in digests.items()}


def read_file_sizes(digests: Mapping[str, str]) -> dict[str, int]:
    stored = SkillFile.objects.only("size").in_bulk(set(digests.values()))
    return {path: stored[digest].size for path, digest in digests.items()}


def examine_files(digests: Mapping[str, str]) -> dict[str, SkillFile]:
    """Return each file's size and problem, by path. A file is examined only the first time."""
    stored = SkillFile.objects.only("size", "problem").in_bulk(set(digests.values()))
    for digest, file in stored.items():
        if file.problem is None:
            stored[digest].problem = _load_file(digest).problem
    return {path: stored[digests[path]] for path in sorted(digests)}


def read_file_text(digest: str) -> str:
    """Return a stored file's text, or raise UnreadableFile."""
    file = _load_file(digest)
    if file.problem:
        raise UnreadableFile(file.problem)
    return file.document_text or extract_text(bytes(file.data))


def _load_file(digest: str) -> SkillFile:
    file = SkillFile.objects.get(pk=digest)
    if file.problem is None:
        data = bytes(file.data)
        try:
            text, file.problem = extract_text(data), ""
            file.document_text = text if data.startswith((_PDF, _ZIP)) else ""
        except UnreadableFile as error:
            file.problem = str(error)
        file.save(update_fields=["problem", "document_text"])
    return file


def extract_text(data: bytes) -> str:
    """Return the text of a PDF, a Word document or a UTF-8 file, or raise UnreadableFile."""
    if data.startswith(_PDF):
        return _read_document(_read_pdf, data, "It is a damaged PDF. Save it again.")
    if data.startswith(_ZIP):
        return _read_document(_read_word, data, "It is not a Word document (.docx), or is damaged.")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UnreadableFile(_NOT_TEXT) from None
    if "\0" in text:
        raise UnreadableFile(_NOT_TEXT)
    return text


def _read_document(read: Callable[[BytesIO], Iterable[str]], data: bytes, damaged: str) -> str:
    try:
        text = "\n".join(read(BytesIO(data))).strip()
    except UnreadableFile:
        raise
    except Exception:  # The parsers raise errors of many kinds on a damaged file.
        raise UnreadableFile(damaged) from None
    if not text:
        raise UnreadableFile("It has no text. If it is a scan, run it through OCR first.")
    return make_storable(text)


def _read_pdf(file: BytesIO) -> Iterable[str]:
    import pypdf  # Imported late, since most processes never read a document.

    reader = pypdf.PdfReader(file)
    if reader.is_encrypted and not reader.decrypt(""):
        raise UnreadableFile("It has a password. Save it without one.")
    if len(reader.pages) > MAX_PDF_PAGES:
        raise UnreadableFile(f"It has over {MAX_PDF_PAGES:,} pages. Split it.")
    return (page.extract_text() for page in reader.pages)


def _read_word(file: BytesIO) -> Iterable[str]:
    import docx  # Imported late, as pypdf is.

    if sum(entry.file_size for entry in ZipFile(file).infolist()) > MAX_WORD_BYTES:
        raise UnreadableFile(f"It is over {format_size(MAX_WORD_BYTES)}, unpacked. Split it.")
    return _read_word_blocks(docx.Document(file))


def _read_word_blocks(container: Any) -> Iterator[str]:
    """Yield the paragraphs of a document or a table's cell, and a line for each row of a table."""
    for block in container.iter_inner_content():
        if hasattr(block, "rows"):
            for row in block.rows:
                yield " | ".join(" ".join(_read_word_blocks(cell)) for cell in row.cells)
        else:
            yield block.text
