"""The two protocols behind every server-side tool: a kind of tool, and a tool ready to call."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol
from uuid import UUID

from sotto_app.core.messages import Json, Message
from sotto_app.core.plan import SkillChoice, ToolSpec
from sotto_app.tools.addresses import AddressPolicy

TIMEOUT_SECONDS = 60.0
MAX_RESULT_BYTES = 1024 * 1024


class ToolError(Exception):
    """A failure whose message is written for the model, or the admin, to act on."""


class Tool(Protocol):
    """A tool that is ready to call through `run_tool`, which checks arguments and limits.

    Implement it as a dataclass: `timeout` and `max_bytes` are replaced with the configured limits.
    """

    @property
    def spec(self) -> ToolSpec: ...

    @property
    def timeout(self) -> float: ...

    @property
    def max_bytes(self) -> int: ...

    @property
    def secrets(self) -> Collection[str]:
        """Return the values that must not appear in a result."""

    async def call(self, arguments: Json, idempotency_key: str) -> str:
        """Run the tool with validated arguments, and return its result as text."""


@dataclass(frozen=True, slots=True)
class ToolSource:
    """Where a registered tool is defined, and the URL that its calls go to, if there is one."""

    name: str = ""  # The tool's name at its source. Models may know it by another name.
    server_name: str = ""  # The MCP server that has it.
    url: str = field(default="", repr=False)
    read_headers: Callable[[], dict[str, str]] = dict  # Decrypts the secret headers.


class Session(Protocol):
    def close(self) -> None:
        """Start to close, without waiting."""


@dataclass(slots=True)
class ToolSessions:
    """What one run's tools keep open between calls, by server. It is closed with the run."""

    open: dict[str, Session] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)  # The servers called so far, also before a resume.

    def add(self, server_name: str, session: Session) -> None:
        if replaced := self.open.get(server_name):
            replaced.close()
        self.open[server_name] = session
        self.used.add(server_name)

    def close(self) -> None:
        for session in self.open.values():
            session.close()


@dataclass(frozen=True, slots=True)
class ToolContext:
    """Everything that a tool may know about the call that it is bound for."""

    policy: AddressPolicy
    source: ToolSource = field(default_factory=ToolSource)
    run_id: UUID | None = None  # None when the tool is tried from the admin.
    key_id: int | None = None  # None when the run was started from the admin.
    end_user: str = ""
    sessions: ToolSessions | None = None
    skills: SkillChoice = field(default_factory=SkillChoice)
    messages: Sequence[Message] = field(default=(), repr=False)  # The request's.
    skill_prompt: str = ""  # The template that shows a skill to the model.
    offered_tools: tuple[str, ...] = ()  # The names of the run's server-side tools.
    result_characters: int | None = None  # How much of a result the model is shown.


@dataclass(frozen=True, slots=True)
class ToolListing:
    """All the tools that one source defines now. Its other registered tools are withdrawn."""

    specs: Mapping[str, ToolSpec]  # By each tool's name at the source.
    server_name: str = ""
    enabled: bool = True  # Whether a newly registered tool starts enabled.
    skipped: Mapping[str, str] = field(default_factory=dict)  # The reason, by a tool's name.


class ToolKind(Protocol):
    """One kind of server-side tool. Subclass it, and add an entry to `TOOL_KINDS`.

    Only `label` and `bind` are required. The other members have defaults.
    """

    label: str  # The kind's name in the admin.
    is_built_in: bool = False  # A built-in kind's tools have no rows in the database.
    needs_grant: bool = True  # Whether a key gets its registered tools only by `allowed_tools`.
    has_own_limits: bool = False  # Whether its tools keep the `timeout` that `bind` gives them.

    def bind(self, spec: ToolSpec, context: ToolContext) -> Tool:
        """Return the tool ready for one call, or raise ToolError.

        This runs in a thread, so it may import large libraries and query the database.
        """

    def list_tools(self, policy: AddressPolicy) -> Iterable[ToolListing]:
        """Return the tools to register when Sotto starts, as one listing for each source."""
        return ()

    def provides(self, spec: ToolSpec) -> bool:
        """Return whether `spec` describes one of this kind's built-in tools."""
        return False

    def build_health_checks(self, policy: AddressPolicy) -> dict[str, Awaitable[str]]:
        """Return checks for `sotto doctor`, by subject.

        A check returns a sentence on what it found, or raises ToolError. It calls no tool.
        """
        return {}

    def describe_source(self, source: ToolSource) -> str:
        """Return a few words for the admin on where a tool comes from."""
        return self.label

    def explain_withdrawn(self, source: ToolSource) -> str:
        """Return the reason to give for a tool that its source no longer lists."""
        return "Its source no longer defines it."
