"""The skills and tools that a run is given."""

import json
from dataclasses import dataclass, field

from sotto_app.core.messages import Json


@dataclass(frozen=True, slots=True)
class SkillUse:
    """A skill that fired, as the model reads it."""

    name: str
    text: str
    reason: str
    version: int | None = None  # None for a skill read from a folder by the library
    score: float | None = None  # None when it was named or is always on
    message_index: int | None = None  # the user message it is attached to; None: the system prompt


@dataclass(frozen=True, slots=True)
class NearMiss:
    """A skill that came close to firing."""

    name: str
    description: str
    reason: str
    score: float
    version: int | None = None


@dataclass(frozen=True, slots=True)
class SkillChoice:
    fired: tuple[SkillUse, ...] = ()
    near_misses: tuple[NearMiss, ...] = ()


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """A tool that Sotto runs itself."""

    name: str
    description: str = ""
    parameters: Json = field(default_factory=lambda: {"type": "object", "properties": {}})
    read_only: bool = False
    retry_safe: bool = False
    needs_approval: bool = False

    def as_openai_tool(self) -> Json:
        described = {"name": self.name, "description": self.description}
        return {"type": "function", "function": described | {"parameters": self.parameters}}


@dataclass(frozen=True, slots=True)
class ToolResult:
    """What a tool gave back. A failure's text is `{"error": ...}`, for the model to read."""

    text: str
    failed: bool = False

    @classmethod
    def error(cls, message: str) -> "ToolResult":
        return cls(json.dumps({"error": message}), failed=True)
