"""Forms that take a URL with its secrets, and never show a secret again."""

import json
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.db.models import Count, QuerySet
from django.utils.html import escape
from unfold import widgets

from sotto_app.models import Model, Skill, Tool
from sotto_app.models.fields import update_secret
from sotto_app.models.tools import (
    FLAGS,
    Endpoint,
    clean_secret_headers,
    no_parameters,
    validate_parameters,
)
from sotto_app.services.tools.kinds import MEMORY_KIND
from sotto_app.tools.stigmem_tools import SPECS

CODE_ATTRIBUTES = {"class": "sotto-tool-code", "spellcheck": "false"}


class SecretTextarea(widgets.UnfoldAdminTextareaWidget):
    def format_value(self, value: Any) -> None:
        """Show no value, even when a form comes back with errors."""


class SchemaField(forms.JSONField):
    def prepare_value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return json.dumps(value, indent=2, ensure_ascii=False).encode(errors="replace").decode()
        return value

    def bound_data(self, data: Any, initial: Any) -> Any:
        """Return the text as it was typed, for a form that comes back with errors."""
        return data

    def to_python(self, value: Any) -> Any:
        try:
            return super().to_python(value)
        except RecursionError:
            raise ValidationError("The schema is nested too deeply.") from None


def _build_multiple_choice(
    choices: QuerySet[Any], help_text: str
) -> "forms.ModelMultipleChoiceField[Any]":
    return forms.ModelMultipleChoiceField(
        choices,
        required=False,
        widget=widgets.UnfoldAdminSelect2MultipleWidget,
        help_text=help_text,
    )


class EndpointForm(forms.ModelForm):
    headers = forms.CharField(
        label="Secret headers",
        required=False,
        widget=SecretTextarea(
            CODE_ATTRIBUTES | {"rows": 2, "placeholder": "Authorization: Bearer …"}
        ),
        help_text="One on each line. They are stored encrypted, and never shown again.",
    )
    remove_headers = forms.BooleanField(
        label="Remove the saved headers", required=False, widget=widgets.UnfoldBooleanSwitchWidget
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if names := self.instance.header_names:
            saved = f"Saved: {', '.join(names)}. Leave this empty to keep them."
            self.fields["headers"].help_text = escape(saved)

    def clean_headers(self) -> dict[str, str]:
        lines = [line for line in self.cleaned_data["headers"].splitlines() if line.strip()]
        if not all(":" in line for line in lines):
            raise ValidationError("Write each header as Name: value.")
        return clean_secret_headers([line.partition(":")[::2] for line in lines])

    def clean(self) -> None:
        """Replace or remove the saved headers, or keep them if the URL is unchanged."""
        super().clean()
        data = self.cleaned_data
        if "url" not in data or "headers" not in data:
            return
        if data["headers"] or data["remove_headers"]:
            self.instance.set_headers(data["headers"])
            return
        try:
            self.instance.check_headers_destination(data["url"])
        except ValidationError as error:
            self.add_error("headers", error)

    def full_clean(self) -> None:
        """Validate the form, and ask for the headers again if it has errors."""
        super().full_clean()
        if self.errors and self.cleaned_data.get("headers"):
            self.add_error("headers", "Enter these again: a secret is never sent back to the page.")


def list_endpoint_fields(saved: Endpoint | None) -> list[str]:
    """Return the form fields for a URL and its headers, with a switch to remove saved headers."""
    if saved and saved.header_names:
        return ["url", "headers", "remove_headers"]
    return ["url", "headers"]


class FlagsForm(forms.ModelForm):
    """Saves only the switches that were moved, so a stale page cannot undo a colleague's change."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name in self.fields.keys() & FLAGS:
            self.fields[name].show_hidden_initial = bool(self.instance.pk)

    def clean(self) -> None:
        super().clean()
        for name in self.fields.keys() & FLAGS:
            if self[name].html_initial_name in self.data and name not in self.changed_data:
                self.cleaned_data[name] = getattr(self.instance, name)


class ToolForm(FlagsForm):
    models = _build_multiple_choice(Model.objects.all(), "Offered in every request to these.")
    skills = _build_multiple_choice(Skill.objects.all(), "Offered whenever one of these fires.")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.instance.pk:
            self.initial["models"] = list(self.instance.offered_by.all())


class HttpToolForm(EndpointForm, ToolForm):
    parameters = SchemaField(
        required=False,
        validators=[validate_parameters],
        widget=widgets.UnfoldAdminTextareaWidget(CODE_ATTRIBUTES | {"rows": 10}),
        help_text=Tool._meta.get_field("parameters").help_text,
    )

    def clean_parameters(self) -> Any:
        return self.cleaned_data["parameters"] or no_parameters()


def find_memory_tools() -> QuerySet[Tool]:
    return Tool.objects.filter(kind=MEMORY_KIND)


class MemoryForm(forms.ModelForm):
    api_key = forms.RegexField(
        r"\A[!-~]+\Z",
        label="API key",
        strip=True,
        required=False,
        widget=widgets.UnfoldAdminPasswordWidget({"autocomplete": "new-password"}),
        help_text="For a node that requires one. It is stored encrypted, and never shown again.",
    )
    remove_api_key = forms.BooleanField(
        label="Remove the saved key", required=False, widget=widgets.UnfoldBooleanSwitchWidget
    )
    models = _build_multiple_choice(
        Model.objects.all(), "These get all five tools in every request."
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        counted = Model.objects.filter(tools__kind=MEMORY_KIND).annotate(count=Count("tools"))
        self.initial["models"] = list(counted.filter(count=len(SPECS)))

    def clean(self) -> None:
        """Replace or remove the saved key, or keep it if the URL is unchanged."""
        data, saved = self.cleaned_data, self.instance
        if "url" not in data or "api_key" not in data:
            return
        key = None
        if data["api_key"] or data["remove_api_key"] or not data["url"]:
            key = data["api_key"]
        try:
            saved.sealed_api_key = update_secret(saved.sealed_api_key, key, saved.url, data["url"])
        except ValidationError as error:
            self.add_error("api_key", error)

    def attach_tools(self) -> None:
        """Give the memory tools to the chosen models, and take them from models no longer chosen.

        A model that was given only some of the tools keeps them.
        """
        tools, chosen = list(find_memory_tools()), self.cleaned_data["models"]
        for model in set(self.initial["models"]).difference(chosen):
            model.tools.remove(*tools)
        for model in chosen:
            model.tools.add(*tools)
