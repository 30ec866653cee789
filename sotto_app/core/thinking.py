"""Read a request's thinking settings, and choose the strategy that they lead to."""

from dataclasses import replace

from sotto_app.core import fields
from sotto_app.core.messages import Json
from sotto_app.core.plan import Plan, Profile, Target, ThinkingConfig
from sotto_app.core.strategies import STRATEGIES, WRAPPERS
from sotto_app.core.strategies.base import Strategy

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
THINKING_TYPES = {"enabled": True, "adaptive": True, "disabled": False, "between_tools": False}
SELECTIONS = ("vote", "judge")
MAX_SAMPLES = 16
MAX_REVISIONS = 4


def list_modes() -> tuple[str, ...]:
    """Return the values that `thinking.mode` can have."""
    return tuple(dict.fromkeys(["auto", *(strategy.mode for strategy in STRATEGIES.values())]))


def list_model_strategies() -> list[tuple[str, str]]:
    """Return the name and label of each strategy that can be a model's own."""
    return [
        (name, f"{each.label} ({name})") for name, each in STRATEGIES.items() if each.is_for_models
    ]


def read_thinking(given: Json, max_rounds: int) -> Json:
    """Return the fields that are set, under `ThinkingConfig`'s names, or raise RequestError."""
    at = "thinking."
    read = {
        "enabled": fields.optional(given, "enabled", bool, at),
        "effort": fields.read_choice(given, "effort", EFFORTS, at),
        "mode": fields.read_choice(given, "mode", list_modes(), at),
        "budget_tokens": fields.read_whole_number(given, "budget_tokens", 0, at=at),
        "max_tool_iterations": fields.read_whole_number(
            given, "max_tool_iterations", 0, max_rounds, at
        ),
        "samples": fields.read_whole_number(given, "samples", 1, MAX_SAMPLES, at),
        "select": fields.read_choice(given, "select", SELECTIONS, at),
        "judge_model": fields.optional(given, "judge_model", str, at),
        "revisions": fields.read_whole_number(given, "revisions", 0, MAX_REVISIONS, at),
    }
    if kind := fields.read_choice(given, "type", THINKING_TYPES, at):
        if read["enabled"] not in (None, THINKING_TYPES[kind]):
            raise fields.invalid("thinking.type", "contradicts 'thinking.enabled'")
        read["enabled"] = THINKING_TYPES[kind]
    # A provider's object, which has a `type`, has fields of its own. In Sotto's, they are typos.
    elif unknown := given.keys() - read.keys() - {"type"}:
        requirement = f"is unknown; the fields are: {', '.join(read)}"
        raise fields.invalid(at + min(unknown)[:50], requirement)
    return {name: value for name, value in read.items() if value is not None}


def with_strategy(plan: Plan) -> Plan:
    """Return the plan with the strategy that suits its first target."""
    return replace(plan, strategy=_choose_strategy(plan, plan.targets[0].profile))


def build_strategy(plan: Plan, target: Target) -> Strategy:
    """Return the strategy for calls to a target, inside the wrappers that the plan asks for.

    A fallback may think in another way than the first target, as long as both take one call.
    """
    strategy = STRATEGIES[plan.strategy]
    if strategy.is_single_call and target is not plan.targets[0]:
        strategy = STRATEGIES[_choose_strategy(plan, target.profile)]
        if not strategy.is_single_call:
            strategy = STRATEGIES["prompted"]
    for name, wrap in WRAPPERS.items():
        if getattr(plan.thinking, name) != getattr(ThinkingConfig, name):
            strategy = wrap(strategy)
    return strategy


def _choose_strategy(plan: Plan, profile: Profile) -> str:
    """Name the strategy that the mode asks for, or `staged` if that cannot serve the request."""
    if plan.native and STRATEGIES["as_sent"].can_serve(plan, profile):
        return "as_sent"
    if plan.thinking.is_off:
        return "off"
    name, mode = profile.strategy, plan.thinking.mode
    if mode not in ("auto", STRATEGIES[name].mode):
        name = next(name for name, strategy in STRATEGIES.items() if strategy.mode == mode)
    return name if STRATEGIES[name].can_serve(plan, profile) else "staged"
