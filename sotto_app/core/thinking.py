"""A request's thinking settings, and the strategy that they lead to."""

from dataclasses import dataclass

from sotto_app.core import fields
from sotto_app.core.messages import Json
from sotto_app.core.profiles import Profile

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
MODES = ("auto", "prompted", "native", "staged", "off")
NATIVE = ("visible_native", "hidden_native")
STRATEGIES = (*NATIVE, "prompted", "staged")
THINKING_TYPES = {"enabled": True, "adaptive": True, "disabled": False}
MOST_SAMPLES = 16

# How many tokens are set aside for thinking when the request gives no budget.
ALLOWANCE = {"minimal": 256, "low": 512, "medium": 2048, "high": 4096, "xhigh": 8192, "max": 16384}
NATIVE_ALLOWANCE_FACTOR = 4  # Models trained to reason write far more than prompted ones.

# A cap this small is a demand for an exact count, which only the upstream's tokenizer can meet.
EXACT_CAP_TOKENS = 32


@dataclass
class ThinkingConfig:
    enabled: bool = True
    effort: str = "medium"
    budget_tokens: int | None = None
    mode: str = "auto"
    max_tool_iterations: int = 8
    samples: int = 1

    def resolved_effort(self) -> str:
        """The effort in force: a budget, where there is one, picks it."""
        if self.budget_tokens is None:
            return self.effort
        if self.budget_tokens < 4096:
            return "low"
        return "medium" if self.budget_tokens < 16384 else "high"

    @property
    def is_off(self) -> bool:
        switched_off = not self.enabled or self.mode == "off"
        return switched_off or self.budget_tokens == 0 or self.resolved_effort() == "none"


def read_thinking(given: Json, most_rounds: int) -> Json:
    """The fields that are set, under `ThinkingConfig`'s names. Raises RequestError."""
    at = "thinking."
    read = {
        "enabled": fields.optional(given, "enabled", bool, at),
        "effort": fields.one_of(given, "effort", EFFORTS, at),
        "mode": fields.one_of(given, "mode", MODES, at),
        "budget_tokens": fields.whole_number(given, "budget_tokens", 0, at=at),
        "max_tool_iterations": fields.whole_number(
            given, "max_tool_iterations", 0, most_rounds, at
        ),
        "samples": fields.whole_number(given, "samples", 1, MOST_SAMPLES, at),
    }
    if kind := fields.one_of(given, "type", THINKING_TYPES, at):
        if read["enabled"] not in (None, THINKING_TYPES[kind]):
            raise fields.invalid("thinking.type", "contradicts 'thinking.enabled'")
        read["enabled"] = THINKING_TYPES[kind]
    # A provider's object, which has a `type`, has fields of its own. In Sotto's, they are slips.
    elif unknown := given.keys() - read.keys() - {"type"}:
        requirement = f"is unknown; the fields are: {', '.join(read)}"
        raise fields.invalid(at + min(unknown)[:50], requirement)
    return {name: value for name, value in read.items() if value is not None}


def wants_json(parameters: Json) -> bool:
    response_format = parameters.get("response_format") or {}
    return response_format.get("type") in ("json_object", "json_schema")


def base_strategy(config: ThinkingConfig, profile: Profile) -> str:
    """The strategy that the mode and the profile ask for, whatever else is in the request."""
    if config.is_off:
        return "off"
    if config.mode == "auto":
        return profile.strategy
    if config.mode == "native":
        return profile.strategy if profile.strategy in NATIVE else "visible_native"
    return config.mode


def choose_strategy(
    config: ThinkingConfig, profile: Profile, parameters: Json, has_tools: bool
) -> str:
    """The base strategy, or `staged` where one call could not keep the request's promises."""
    strategy = base_strategy(config, profile)
    constrained = wants_json(parameters) or (has_tools and profile.tools == "prompted")
    if strategy == "prompted":
        exact_cap = 0 < (parameters.get("max_tokens") or 0) <= EXACT_CAP_TOKENS
        return "staged" if constrained or exact_cap or config.budget_tokens else strategy
    forces_call = has_tools and parameters.get("tool_choice", "auto") not in ("auto", "none")
    if strategy in NATIVE and forces_call and not profile.thinks_with_forced_call:
        return "staged"
    if strategy == "visible_native":
        loses_thinking = constrained and not profile.thinks_with_json and config.mode == "auto"
        if loses_thinking or not holds_budget(config, profile):
            return "staged"
    return strategy


def holds_budget(config: ThinkingConfig, profile: Profile) -> bool:
    """Whether the provider itself can stop its native reasoning at the request's budget."""
    budget = config.budget_tokens
    return not budget or (bool(profile.budget_field) and budget >= profile.min_budget)
