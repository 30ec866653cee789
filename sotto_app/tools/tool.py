"""What every kind of tool has in common."""

from collections.abc import Collection
from typing import Protocol

from sotto_app.core.equipment import ToolSpec
from sotto_app.core.messages import Json

TIMEOUT_SECONDS = 60.0
MAX_RESULT_BYTES = 1024 * 1024


class ToolError(Exception):
    """A failure whose message is written for the model, or the admin, to act on."""


class Tool(Protocol):
    """Call one through `run_tool`, which checks its arguments and enforces its limits."""

    @property
    def spec(self) -> ToolSpec: ...

    @property
    def timeout(self) -> float: ...

    @property
    def max_bytes(self) -> int: ...

    @property
    def secrets(self) -> Collection[str]:
        """Values that must not appear in a result."""

    async def call(self, arguments: Json, idempotency_key: str) -> str: ...
