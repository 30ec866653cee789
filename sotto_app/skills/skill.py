"""A skill, the Agent Skills rules (agentskills.io) for it, and the errors of reading one."""

import re
import unicodedata
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from sotto_app.core.messages import Json, take_tokens
from sotto_app.skills.words import extract_terms


@dataclass
class Skill:
    name: str
    description: str
    body: str
    keywords: list[str] = field(default_factory=list)
    examples: list[str] = field(default_factory=list)
    counter_examples: list[str] = field(default_factory=list)
    always_on: bool = False
    by_name_only: bool = False  # `disable-model-invocation` in frontmatter
    frontmatter: Json = field(default_factory=dict)  # the keys that Sotto has no field for
    files: dict[str, bytes] = field(default_factory=dict, repr=False)  # by relative POSIX path
    version: int | None = None  # None unless it came from the database

    @property
    def needs_description(self) -> bool:
        """Return whether the skill has no other way to fire."""
        return not (self.keywords or self.examples or self.always_on or self.by_name_only)

    def terms(self) -> list[str]:
        """Return the keywords if there are any, else the description's significant words."""
        if self.keywords:
            return list(self.keywords)
        return extract_terms(self.description)


MEGABYTE = 1024 * 1024

# NUL and half a surrogate pair: PostgreSQL stores neither.
UNSTORABLE = re.compile("[\0\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Limits:
    skill_file_bytes: int = MEGABYTE
    total_bytes: int = 100 * MEGABYTE  # of one import, unpacked
    files: int = 5000


DEFAULT_LIMITS = Limits()


@dataclass(frozen=True, slots=True)
class Problem:
    """A refusal, after which the file is left out, or a warning, after which it is kept."""

    path: str  # empty when it is about the import as a whole
    message: str
    line: int | None = None
    refused: bool = False

    def __str__(self) -> str:
        place = f"{self.path}:{self.line}" if self.line else self.path
        verdict = f"{'refused' if self.refused else 'warning'}: {self.message}"
        return f"{place}: {verdict}" if place else verdict


class ReadError(Exception):
    """Stops the reading of a file or an import. Callers outside this package get a Problem."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line

    def to_problem(self, path: str) -> Problem:
        return Problem(path, str(self), self.line, refused=True)


def format_size(size: int) -> str:
    if size and size % MEGABYTE == 0:
        return f"{size // MEGABYTE} MB"
    return f"{size:,} bytes"


SKILL_FILE = "SKILL.md"
MAX_PATH_BYTES = 1024
MAX_PART_BYTES = 255

_JUNK = {
    *("__macosx", ".ds_store", "thumbs.db", "desktop.ini"),
    *(".git", ".venv", "node_modules", "__pycache__"),
}
_NOT_IN_A_NAME = re.compile("[\0-\x1f\x7f\\\\\ud800-\udfff]")


def normalize_path(path: str) -> str:
    """Remove backslashes, doubled slashes and `.` from a path. A leading slash stays."""
    path = path.replace("\\", "/")
    parts = "/".join(part for part in path.split("/") if part not in ("", "."))
    return f"/{parts}" if path.startswith("/") else parts


def is_junk(path: str) -> bool:
    """Return whether an operating system or a build tool made the file."""
    return any(part.lower() in _JUNK or part.startswith("._") for part in path.split("/"))


def is_skill_file(path: str) -> bool:
    return path.rpartition("/")[2].lower() == SKILL_FILE.lower()


def list_parent_folders(path: str) -> Iterator[str]:
    """Yield a path's folders from the nearest up to the root, which is the empty string."""
    while path:
        path = path.rpartition("/")[0]
        yield path


def check_path(path: str, others: Container[str] = ()) -> str | None:
    """Return why a file cannot be written at this path beside the others, or None."""
    parts = path.split("/")
    if ".." in parts or re.match(r"/|[A-Za-z]:", path):
        return "The path leaves the skill's folder. Use one inside it, such as scripts/run.py."
    if _NOT_IN_A_NAME.search(path) or "" in parts or "." in parts:
        return "This is not a usable file name. Use one such as scripts/run.py."
    if len(path.encode()) > MAX_PATH_BYTES or any(len(p.encode()) > MAX_PART_BYTES for p in parts):
        return f"A path may have {MAX_PATH_BYTES:,} bytes, and a name in it {MAX_PART_BYTES}."
    if any(folder and folder in others for folder in list_parent_folders(path)):
        return "A file has the same name as this one's folder. Rename one of them."
    return None


def check_attachment_path(path: str, others: Container[str]) -> str | None:
    """Return why a file at this path would not survive export and import, or None."""
    if is_skill_file(path.partition("/")[0]):
        return f"The name {SKILL_FILE} is taken by the skill itself. Rename the file."
    if is_junk(path):
        return "Imports skip this name as a system or build file. Rename the file."
    return check_path(path, others)


def make_printable(path: str) -> str:
    """Make a refused path safe to show and to store."""
    return "".join(c if c.isprintable() else "\ufffd" for c in path[:MAX_PATH_BYTES])


MAX_NAME_LENGTH = 64
MAX_DESCRIPTION_LENGTH = 1024
MAX_COMPATIBILITY_LENGTH = 500
ADVISED_TOKENS = 5000
ADVISED_LINES = 500

_STANDARD_KEYS = ("license", "compatibility", "metadata", "allowed-tools")
_TEXT_FIELDS = ("name", "description", "body", "keywords", "examples", "counter_examples")


@dataclass(frozen=True, slots=True)
class Finding:
    field: str  # an attribute of Skill
    message: str
    advice: bool = False  # False: a rule is broken
    key: str = ""  # which one, where the field is `frontmatter`


def check_skill(skill: Skill) -> list[Finding]:
    checks = (
        _check_name,
        _check_description,
        _check_body,
        _check_frontmatter,
        _check_files,
        _check_characters,
    )
    return [finding for check in checks for finding in check(skill)]


def standardize_name(text: str) -> str:
    """Return the nearest valid name: "Code Review" gives "code-review"."""
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).lower())
    # Cut by bytes as well, because the name is also that of a folder.
    name = "-".join(words)[:MAX_NAME_LENGTH].encode()[:240].decode(errors="ignore")
    return name.strip("-") or "skill"


def _check_name(skill: Skill) -> Iterator[Finding]:
    if not skill.name:
        yield Finding("name", "Give the skill a name, such as code-review.")
    elif len(skill.name) > MAX_NAME_LENGTH:
        yield Finding("name", _describe_too_long("name", skill.name, MAX_NAME_LENGTH))
    elif (standard := standardize_name(skill.name)) != skill.name:
        rule = "A name is lowercase letters and digits, with single hyphens between words."
        yield Finding("name", f"{rule} Try {standard}.")


def _check_description(skill: Skill) -> Iterator[Finding]:
    if not skill.description.strip():
        yield Finding("description", "Add a description: what the skill does, and when to use it.")
    elif len(skill.description) > MAX_DESCRIPTION_LENGTH:
        yield Finding(
            "description",
            _describe_too_long("description", skill.description, MAX_DESCRIPTION_LENGTH),
        )


def _check_body(skill: Skill) -> Iterator[Finding]:
    body = skill.body.strip()
    if not body:
        message = "There are no instructions, so the skill tells the model nothing."
        yield Finding("body", message, advice=True)
    elif body.count("\n") >= ADVISED_LINES or take_tokens(body, ADVISED_TOKENS) != body:
        advised = f"{ADVISED_TOKENS:,} tokens or {ADVISED_LINES} lines"
        message = f"The instructions are over the advised {advised}. Move detail to attached files."
        yield Finding("body", message, advice=True)


def _check_frontmatter(skill: Skill) -> Iterator[Finding]:
    keys = skill.frontmatter
    for key in ("license", "compatibility", "allowed-tools"):
        if not isinstance(keys.get(key, ""), str):
            yield Finding("frontmatter", f"`{key}` should be one piece of text.", key=key)
    if (
        "compatibility" in keys
        and not 0 < len(str(keys["compatibility"])) <= MAX_COMPATIBILITY_LENGTH
    ):
        message = f"`compatibility` should have 1 to {MAX_COMPATIBILITY_LENGTH} characters."
        yield Finding("frontmatter", message, key="compatibility")
    metadata = keys.get("metadata", {})
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        yield Finding(
            "frontmatter", "`metadata` should hold only `key: text` pairs.", key="metadata"
        )
    if others := ", ".join(f"`{key}`" for key in keys if key not in _STANDARD_KEYS):
        message = f"Sotto keeps {others}, but strict tools accept extra keys only under `metadata`."
        yield Finding("frontmatter", message, advice=True)


def _check_files(skill: Skill) -> Iterator[Finding]:
    for path in skill.files:
        if fault := check_attachment_path(path, skill.files):
            yield Finding("files", f"{path!r}: {fault}")
        elif path.lower().endswith(f"/{SKILL_FILE.lower()}"):
            message = f"{path!r} may be imported as a skill of its own. Rename it."
            yield Finding("files", message, advice=True)


def _check_characters(skill: Skill) -> Iterator[Finding]:
    for name in _TEXT_FIELDS:
        value = getattr(skill, name)
        if UNSTORABLE.search(value if isinstance(value, str) else "".join(value)):
            yield Finding(name, "This has a NUL or half a character in it. Remove that.")


def _describe_too_long(what: str, text: str, limit: int) -> str:
    return f"The {what} has {len(text):,} characters. Shorten it to {limit:,} or fewer."
