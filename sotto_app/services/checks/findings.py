from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Finding:
    """A fault makes requests fail. With a warning Sotto works, but not as well as it could."""

    level: Literal["ok", "warning", "fault"]
    subject: str
    detail: str
    fix: str = ""
