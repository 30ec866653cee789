"""The plan: everything about a run that is settled before its first step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from sotto_app.core.equipment import SkillChoice, ToolSpec
from sotto_app.core.messages import Json, Message
from sotto_app.core.profiles import Profile
from sotto_app.core.prompts import PROMPTS, Prompts
from sotto_app.core.thinking import ThinkingConfig, choose_strategy
from sotto_app.core.turns import Turn
from sotto_app.core.usage import Usage


@dataclass(frozen=True, slots=True)
class Prices:
    """US dollars for a million tokens."""

    input: float
    output: float
    cached_input: float

    def cost_of(self, usage: Usage) -> float:
        read = (usage.prompt - usage.cached) * self.input + usage.cached * self.cached_input
        return (read + usage.completion * self.output) / 1e6


@dataclass(frozen=True, slots=True)
class Target:
    """One place where the run's model calls can go."""

    upstream: str
    model: str
    profile: Profile
    prices: Prices | None = None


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
    strategy: str = ""  # set by `settled`
    parameters: Json = field(default_factory=dict)  # the client's other fields, in chat's names
    choices: int = 1
    streamed: bool = False
    skills: SkillChoice = field(default_factory=SkillChoice)
    tools: tuple[Json, ...] = ()  # all that the model is offered, the client's own first
    server_tools: tuple[ToolSpec, ...] = ()  # those of them that Sotto runs
    limits: Limits = field(default_factory=Limits)
    prompts: Prompts = PROMPTS
    # By the index of an assistant message that Sotto wrote: the turns that led to it.
    earlier: Mapping[int, Sequence[Turn]] = field(default_factory=dict)
    recorded: tuple[RecordedResult, ...] = ()

    @property
    def is_live(self) -> bool:
        """Whether text is passed on as it is written. Samples wait until one is chosen."""
        return self.streamed and self.thinking.samples == 1

    @property
    def client_tools(self) -> tuple[Json, ...]:
        return self.tools[: len(self.tools) - len(self.server_tools)]

    def settled(self) -> "Plan":
        """The plan with its strategy chosen, for its first target."""
        return replace(self, strategy=self._strategy_at(self.targets[0]))

    def strategy_for(self, target: Target) -> str:
        """A fallback may think in another way, but a run is staged everywhere or nowhere."""
        if self.strategy == "staged" or target is self.targets[0]:
            return self.strategy
        strategy = self._strategy_at(target)
        return "prompted" if strategy == "staged" else strategy

    def _strategy_at(self, target: Target) -> str:
        return choose_strategy(self.thinking, target.profile, self.parameters, bool(self.tools))

    def server_tool(self, name: str) -> ToolSpec | None:
        return next((tool for tool in self.server_tools if tool.name == name), None)

    def is_clients(self, name: str) -> bool:
        """Whether a call to this tool is handed back to the client."""
        if not self.server_tools:
            return True
        return self.server_tool(name) is None and name in map(tool_name, self.tools)


def tool_name(tool: Json) -> str:
    described = tool.get("function") or tool.get("custom") or {}
    return str(described.get("name", ""))
