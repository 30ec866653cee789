"""What a profile can say about a model. `providers` holds the profiles themselves."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

from sotto_app.core.messages import Json

CHOICES = {
    "strategy": ("visible_native", "hidden_native", "prompted", "staged"),
    "replay": ("as_received", "reasoning_content", "reasoning", "parts", "none"),
    "api": ("chat", "responses", "responses_with_tools"),
    "auth": ("bearer", "azure"),
    "tools": ("native", "prompted"),
    "max_tokens_field": ("max_tokens", "max_completion_tokens"),
}
OWN_FIELDS = {"model", "messages", "stream"}


@dataclass(frozen=True, slots=True)
class Profile:
    """How one model, at one provider, differs from plain chat completions.

    docs/providers.md explains each field. A `*_field` is a dotted path into the request body.
    """

    provider: str = "generic"
    strategy: str = "prompted"

    # Where reasoning comes back.
    reasoning_fields: list[str] = field(default_factory=lambda: ["reasoning_content", "reasoning"])
    opens_block: bool = False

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

    # What the provider accepts.
    system_role: bool = True
    late_instructions: bool = False
    refused: list[str] = field(default_factory=list)
    refused_while_thinking: list[str] = field(default_factory=list)
    renamed: Json = field(default_factory=dict)
    max_tokens_field: str = "max_tokens"
    tools: str = "native"
    api: str = "chat"
    auth: str = "bearer"

    def overridden(self, overrides: Json) -> "Profile":
        """A copy with some fields changed. Raises ValueError, naming the field at fault."""
        names = [each.name for each in fields(self) if each.name != "provider"]
        for name, value in overrides.items():
            if name not in names:
                raise ValueError(f"A profile has no field '{name}'. It has: {', '.join(names)}.")
            _check_field(name, value, type(getattr(self, name)))
        return replace(self, **overrides)


def _check_field(name: str, value: object, kind: type) -> None:
    words = {str: "text", bool: "true or false", int: "a whole number", dict: "an object"}
    if type(value) is not kind:
        raise ValueError(f"'{name}' must be {words.get(kind, 'a list of names')}.")
    if name in CHOICES and value not in CHOICES[name]:
        raise ValueError(f"'{name}' must be one of: {', '.join(CHOICES[name])}.")
    names = value.values() if name == "renamed" and isinstance(value, dict) else value
    if (kind is list or name == "renamed") and not all(isinstance(n, str) for n in names):  # type: ignore[attr-defined]
        raise ValueError(f"'{name}' may hold only names.")
    if taken := OWN_FIELDS & set(_body_fields(name, value)):
        raise ValueError(f"'{name}' may not change '{min(taken)}', which Sotto itself sets.")


def _body_fields(name: str, value: Any) -> list[str]:
    """The fields of a request's body that this part of a profile writes or removes."""
    if name in ("effort_field", "budget_field"):
        return [value.partition(".")[0]]
    if name == "renamed":
        return [*value, *value.values()]
    return list(value) if name in ("on", "off", "refused", "refused_while_thinking") else []
