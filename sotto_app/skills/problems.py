"""What can go wrong in an import, and the limits that it is held to."""

import re
from dataclasses import dataclass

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


class Refusal(Exception):
    """Stops the reading of a file or an import. Callers outside this package get a Problem."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line

    def at(self, path: str) -> Problem:
        return Problem(path, str(self), self.line, refused=True)


def size_in_words(size: int) -> str:
    return f"{size // MEGABYTE} MB" if size and size % MEGABYTE == 0 else f"{size:,} bytes"
