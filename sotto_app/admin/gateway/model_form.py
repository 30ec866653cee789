"""A model's form, which spreads its thinking defaults and one profile field over plain inputs."""

import json
from typing import Any

from django import forms
from django.conf import settings
from unfold import widgets

from sotto_app.core.thinking import EFFORTS, MODES, MOST_SAMPLES, THINKING_TYPES
from sotto_app.models.validators import validate_profile

STRATEGIES = {
    "": "As the provider's profile says",
    "visible_native": "It reasons by itself, and shows it (visible_native)",
    "hidden_native": "It reasons by itself, out of sight (hidden_native)",
    "prompted": "Ask it to think inside tags (prompted)",
    "staged": "One call to think and one to answer (staged)",
}
THINKING_FIELDS = ("effort", "budget_tokens", "mode", "samples", "max_tool_iterations")


def _choice(label: str | None, choices: dict[str, str], help_text: str) -> forms.ChoiceField:
    return forms.ChoiceField(
        label=label,
        choices=list(choices.items()),
        required=False,
        widget=widgets.UnfoldAdminSelectWidget,
        help_text=help_text,
    )


def _count(label: str, least: int, most: int, help_text: str) -> forms.IntegerField:
    return forms.IntegerField(
        label=label,
        min_value=least,
        max_value=most,
        required=False,
        widget=widgets.UnfoldAdminIntegerFieldWidget,
        help_text=help_text,
    )


class OverridesField(forms.JSONField):
    def prepare_value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return json.dumps(value, indent=2) if value else ""
        return "" if value is None else super().prepare_value(value)


class ModelForm(forms.ModelForm):
    strategy = _choice("How it thinks", STRATEGIES, "Unsure? Save, then press Check model.")
    effort = _choice(
        "Default effort",
        {"": "Sotto's default (medium)", **{e: e for e in EFFORTS}, "none": "none: no thinking"},
        "For requests that do not set one.",
    )
    budget_tokens = _count("Default budget", 0, 2**31 - 1, "The most tokens of thinking.")
    mode = _choice(
        "Default mode",
        {"": "auto", **{mode: mode for mode in MODES if mode != "auto"}},
        "Anything but auto overrules “How it thinks”.",
    )
    samples = _count("Default samples", 1, MOST_SAMPLES, "Answers to choose among. Empty means 1.")
    max_tool_iterations = _count(
        "Default tool rounds", 0, settings.SOTTO_MAX_TOOL_ROUNDS, "Empty means 8."
    )
    prompted_tools = forms.BooleanField(
        label="Offer tools through the prompt",
        required=False,
        widget=widgets.UnfoldBooleanSwitchWidget,
        help_text="For a model that ignores tools. Clients still get ordinary tool calls.",
    )
    profile = OverridesField(
        label="Profile overrides",
        required=False,
        validators=[validate_profile],
        widget=widgets.UnfoldAdminTextareaWidget(
            {"rows": 4, "spellcheck": "false", "placeholder": '{"refused": ["seed"]}'}
        ),
        help_text="JSON, for a model whose rules differ from its provider's profile.",
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        thinking, profile = self.instance.thinking or {}, dict(self.instance.profile or {})
        self.initial.update({name: thinking[name] for name in THINKING_FIELDS if name in thinking})
        if thinking.get("enabled", THINKING_TYPES.get(thinking.get("type", ""))) is False:
            self.initial["effort"] = "none"
        if profile.get("tools") == "prompted":
            del profile["tools"]
            self.initial.update(prompted_tools=True, profile=profile)

    def clean(self) -> None:
        super().clean()
        given = self.cleaned_data
        set_ones = (name for name in THINKING_FIELDS if given.get(name) not in (None, ""))
        self.instance.thinking = {name: given[name] for name in set_ones}
        if "profile" in given:
            prompted = {"tools": "prompted"} if given["prompted_tools"] else {}
            given["profile"] = (given["profile"] or {}) | prompted
