"""A run before its first step: what the client asked for, and the plan that is made from it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from uuid import UUID

from sotto_app.core.messages import Fingerprint, Json, Message, Native
from sotto_app.core.prompts import PROMPTS, Prompts
from sotto_app.core.steps import Usage
from sotto_app.core.turns import Branch, Turn


@dataclass
class ThinkingConfig:
    enabled: bool = True
    effort: str = "medium"
    budget_tokens: int | None = None
    mode: str = "auto"
    max_tool_iterations: int = 8
    samples: int = 1
    select: str = "vote"
    judge_model: str = ""
    revisions: int = 0

    def resolved_effort(self) -> str:
        """Return the effort in force. A budget, where there is one, picks it."""
        if self.budget_tokens is None:
            return self.effort
        if self.budget_tokens < 4096:
            return "low"
        return "medium" if self.budget_tokens < 16384 else "high"

    @property
    def has_drafts(self) -> bool:
        """Tell whether an answer may still be passed over or rewritten once it is written."""
        return self.samples > 1 or self.revisions > 0

    @property
    def is_off(self) -> bool:
        switched_off = not self.enabled or self.mode == "off"
        return switched_off or self.budget_tokens == 0 or self.resolved_effort() == "none"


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
    warning: str = ""  # why matching may have missed a skill


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """A tool that Sotto runs itself."""

    name: str
    description: str = ""
    parameters: Json = field(default_factory=lambda: {"type": "object", "properties": {}})
    read_only: bool = False
    retry_safe: bool = False
    needs_approval: bool = False
    row_id: int | None = None  # of a registered tool, which a run finds even if it is renamed
    is_from_skill: bool = False  # neither the request nor the model asked for it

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


@dataclass(frozen=True, slots=True)
class Prices:
    """US dollars for a million tokens."""

    input: float
    output: float
    cached_input: float
    cache_write: float | None = None  # None: as input
    service_tier: str = ""  # Only a variant has these two conditions.
    above_tokens: int = 0
    variants: tuple["Prices", ...] = ()  # The last variant that applies to a call is used instead.

    def compute_cost(self, usage: Usage, service_tier: object = None) -> float:
        rates = self
        for variant in self.variants:
            if variant.service_tier in ("", service_tier) and usage.prompt > variant.above_tokens:
                rates = variant
        cache_write = rates.input if rates.cache_write is None else rates.cache_write
        return (
            max(0, usage.prompt - usage.cached - usage.cache_write) * rates.input
            + usage.cached * rates.cached_input
            + usage.cache_write * cache_write
            + usage.completion * rates.output
        ) / 1e6


@dataclass(frozen=True, slots=True)
class Profile:
    """How one model, at one provider, differs from plain chat completions.

    `providers` has the values, and docs/providers.md explains each field.
    A `*_field` is a dotted path into the request body.
    """

    provider: str = "generic"
    strategy: str = "prompted"

    # Where reasoning comes back.
    reasoning_fields: list[str] = field(default_factory=lambda: ["reasoning_content", "reasoning"])
    opens_block: bool = False
    usually_opens_block: bool = False

    # How native reasoning is steered.
    on: Json = field(default_factory=dict)
    off: Json = field(default_factory=dict)
    effort_field: str = ""
    efforts: Json = field(default_factory=dict)
    budget_field: str = ""
    min_budget: int = 1
    thinks_with_json: bool = False
    thinks_with_forced_call: bool = True

    # What an earlier assistant turn must carry.
    replay: str = "as_received"
    replay_every_turn: bool = False
    opaque_fields: list[str] = field(default_factory=lambda: ["reasoning_details", "extra_content"])
    unsigned_call: Json = field(default_factory=dict)
    signs_history: bool = False
    marks_phase: bool = False
    call_id_pattern: str = ""

    # What the provider accepts.
    system_role: bool = True
    late_instructions: bool = False
    takes_user_after_tool: bool = True
    takes_forced_call: bool = True
    takes_prefill: bool = True
    prefills_thinking: bool | None = None  # None: once a reply shows the need
    prefill_fields: Json = field(default_factory=dict)
    takes_cache_key: bool = False
    takes_hosted_tools: bool = False
    max_output_tokens: int = 64_000
    refused: list[str] = field(default_factory=list)
    refused_while_thinking: list[str] = field(default_factory=list)
    renamed: Json = field(default_factory=dict)
    max_tokens_field: str = "max_tokens"
    tools: str = "native"
    api: str = "chat"
    auth: str = "bearer"

    @property
    def has_native_reasoning(self) -> bool:
        return self.strategy in ("visible_native", "hidden_native")

    @property
    def always_reasons(self) -> bool:
        """Tell whether the model reasons whatever it is asked, because it has no off switch."""
        return self.has_native_reasoning and not self.off

    @property
    def offers_hosted_tools(self) -> bool:
        return self.takes_hosted_tools and self.api.startswith("responses")

    def can_hold_budget(self, budget: int | None) -> bool:
        """Tell whether the provider itself can stop the model's reasoning at this many tokens."""
        return not budget or (bool(self.budget_field) and budget >= self.min_budget)


@dataclass(frozen=True, slots=True)
class Target:
    """One place where the run's model calls can go."""

    upstream: str
    model: str
    profile: Profile
    prices: Prices | None = None
    upstream_id: int | None = None  # An upstream may be renamed while a run waits.


@dataclass(frozen=True, slots=True)
class Limits:
    """When a run's tool loop must end, beside its count of rounds. None means no limit."""

    seconds: float | None = None
    tokens: int | None = None
    context_tokens: int | None = None
    result_characters: int | None = None  # how much of one tool result the model is shown
    stop_repeats: bool = False


@dataclass(frozen=True, slots=True)
class RecordedResult:
    """A tool result from the run that this one was forked from."""

    name: str
    arguments: str
    text: str
    failed: bool = False


@dataclass(frozen=True, slots=True)
class Plan:
    model: str
    targets: tuple[Target, ...]  # in the order in which they are tried
    messages: Sequence[Message]
    thinking: ThinkingConfig = field(default_factory=ThinkingConfig)
    strategy: str = ""  # set by `thinking.with_strategy`
    parameters: Json = field(default_factory=dict)  # the client's other fields, in chat's names
    choices: int = 1
    streamed: bool = False
    hides_reasoning: bool = False  # the client must see no thinking
    skills: SkillChoice = field(default_factory=SkillChoice)
    tools: tuple[Json, ...] = ()  # all that the model is offered, the client's own first
    server_tools: tuple[ToolSpec, ...] = ()  # those of them that Sotto runs
    limits: Limits = field(default_factory=Limits)
    prompts: Prompts = PROMPTS
    # By the index of an assistant message that Sotto wrote: the turns that led to it.
    earlier: Mapping[int, Sequence[Turn]] = field(default_factory=dict)
    recorded: tuple[RecordedResult, ...] = ()
    is_unattended: bool = False  # a call that needs approval is refused, as nobody will be asked
    dropped_messages: range = range(0)  # indexes of the messages that truncation leaves out
    native: Native | None = None
    cache_key: str = ""  # the same for requests that are likely to share a cached prefix
    judges: tuple[Target, ...] = ()  # those of `thinking.judge_model`
    hosted: Json = field(default_factory=dict)  # see `RunRequest.hosted`

    @property
    def is_live(self) -> bool:
        """Tell whether text is passed on as it is written. A draft is held back."""
        return self.streamed and not self.thinking.has_drafts

    @property
    def client_tools(self) -> tuple[Json, ...]:
        return self.tools[: len(self.tools) - len(self.server_tools)]

    @property
    def wants_json(self) -> bool:
        return asks_for_json(self.parameters)

    def needs_json(self, profile: Profile) -> bool:
        """Tell whether the reply must be JSON: for the client, or to call prompted tools."""
        return self.wants_json or (bool(self.tools) and profile.tools == "prompted")

    def get_server_tool(self, name: str) -> ToolSpec | None:
        return next((tool for tool in self.server_tools if tool.name == name), None)

    def is_client_tool(self, name: str) -> bool:
        """Tell whether a call to this tool is handed back to the client."""
        if not self.server_tools:
            return True
        offered = list(map(get_tool_name, self.tools))
        if self.native:  # It may have tools that chat format cannot describe.
            offered += [tool.get("name") for tool in self.native.body.get("tools") or ()]
        return self.get_server_tool(name) is None and name in offered

    def ends_in_client_call(self, branch: Branch) -> bool:
        """Tell whether the branch's last turn called a tool that the client has to run."""
        return any(self.is_client_tool(c.name) for turn in branch.turns[-1:] for c in turn.calls)

    def is_out_of_rounds(self, branch: Branch) -> bool:
        """Tell whether a limit allows the branch no more tool rounds."""
        has_none = bool(self.server_tools) and self.thinking.max_tool_iterations <= 0
        return has_none or bool(branch.find_notices("limit"))


def asks_for_json(parameters: Json) -> bool:
    response_format = parameters.get("response_format") or {}
    return response_format.get("type") in ("json_object", "json_schema")


def get_tool_name(tool: Json) -> str:
    described = tool.get("function") or tool.get("custom") or {}
    return str(described.get("name", ""))


@dataclass(frozen=True, slots=True)
class RunRequest:
    """A checked request, in the terms of chat completions whatever protocol it came by."""

    origin: str
    model: str
    messages: Sequence[Message]
    parameters: Json = field(default_factory=dict)
    tools: Sequence[Json] = ()
    thinking: Json = field(default_factory=dict)  # only the fields that the request set
    choices: int = 1
    streamed: bool = False
    skills: Sequence[str] | None = None  # None: by matching
    server_tools: Sequence[str] = ()
    end_user: str = ""
    metadata: dict[str, str] = field(default_factory=dict)
    details: Json = field(default_factory=dict)
    # For each of the last assistant messages, the run that the client names as its source.
    reply_runs: Sequence[UUID | None] = ()
    reply_links: Mapping[str, str] = field(default_factory=dict)  # of the run that it continues
    native: Native | None = None
    truncates: bool = False  # the earliest turns may be dropped to fit the model's context
    is_side_call: bool = False  # gets no skill and no server tool
    cache_key: str = ""  # the client's `prompt_cache_key`
    session: str = ""  # the id that the client gave its session
    # The `tools` that an upstream would run itself, with their other fields of a Responses request.
    hosted: Json = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class PlannedRun:
    """A plan, with the id of its run and who asked for it."""

    id: UUID
    created_at: datetime
    origin: str
    plan: Plan
    key_id: int | None
    conversation: UUID
    fingerprint: Fingerprint
    end_user: str = ""
    metadata: dict[str, str] = field(default_factory=dict)
    details: Json = field(default_factory=dict)
    loopback_only: bool = False
    keeps_text: bool = True
    reply_links: Mapping[str, str] = field(default_factory=dict)  # see `Run.reply_links`
    session: str = ""
    team_id: int | None = None  # These two are stored only for a run without a key.
    user_id: int | None = None
    is_masked: bool = False

    @property
    def is_verbatim(self) -> bool:
        return self.keeps_text and not self.is_masked


def build_scope(key_id: int | None, end_user: str) -> str:
    """Name the scope within which messages and replies are shared, and never beyond."""
    return f"{key_id} {len(end_user)} {end_user}"
