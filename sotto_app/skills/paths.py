"""Which paths a skill's files may have. Paths are relative, with forward slashes."""

import re
from collections.abc import Container, Iterator

SKILL_FILE = "SKILL.md"
MAX_PATH_BYTES = 1024
MAX_PART_BYTES = 255

_JUNK = {
    *("__macosx", ".ds_store", "thumbs.db", "desktop.ini"),
    *(".git", ".venv", "node_modules", "__pycache__"),
}
_NOT_IN_A_NAME = re.compile("[\0-\x1f\x7f\\\\\ud800-\udfff]")


def normalised(path: str) -> str:
    """The path with backslashes, doubled slashes and `.` gone. A leading slash stays."""
    path = path.replace("\\", "/")
    parts = "/".join(part for part in path.split("/") if part not in ("", "."))
    return f"/{parts}" if path.startswith("/") else parts


def is_junk(path: str) -> bool:
    """Whether an operating system or a build tool left it there."""
    return any(part.lower() in _JUNK or part.startswith("._") for part in path.split("/"))


def is_skill_file(path: str) -> bool:
    return path.rpartition("/")[2].lower() == SKILL_FILE.lower()


def folders_above(path: str) -> Iterator[str]:
    """From the nearest up to the root, which is the empty string."""
    while path:
        path = path.rpartition("/")[0]
        yield path


def path_fault(path: str, others: Container[str] = ()) -> str | None:
    """Why a file cannot be written at this path beside the others, if it cannot."""
    parts = path.split("/")
    if ".." in parts or re.match(r"/|[A-Za-z]:", path):
        return "The path leaves the skill's folder. Use one inside it, such as scripts/run.py."
    if _NOT_IN_A_NAME.search(path) or "" in parts or "." in parts:
        return "This is not a usable file name. Use one such as scripts/run.py."
    if len(path.encode()) > MAX_PATH_BYTES or any(len(p.encode()) > MAX_PART_BYTES for p in parts):
        return f"A path may have {MAX_PATH_BYTES:,} bytes, and a name in it {MAX_PART_BYTES}."
    if any(folder and folder in others for folder in folders_above(path)):
        return "A file has the same name as this one's folder. Rename one of them."
    return None


def attachment_fault(path: str, others: Container[str]) -> str | None:
    """Why a file attached at this path would not survive export and import, if it would not."""
    if is_skill_file(path.partition("/")[0]):
        return f"The name {SKILL_FILE} is taken by the skill itself. Rename the file."
    if is_junk(path):
        return "Imports skip this name as a system or build file. Rename the file."
    return path_fault(path, others)


def printable(path: str) -> str:
    """A refused path, made safe to show and to store."""
    return "".join(c if c.isprintable() else "\ufffd" for c in path[:MAX_PATH_BYTES])
