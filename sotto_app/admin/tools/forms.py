"""Forms that take a URL with its secrets, and never show a secret again."""

import json
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.utils.html import escape
from unfold import widgets

from sotto_app.models import Model, Skill, Tool
from sotto_app.models.tools import Addressed, no_parameters, validate_parameters
from sotto_app.services.tools.headers import check_kept_headers, checked_headers

CODE = {"class": "sotto-tool-code", "spellcheck": "false"}


class SecretLines(widgets.UnfoldAdminTextareaWidget):
    def format_value(self, value: Any) -> None:
        """Empty, even when a form comes back with errors."""


class SchemaField(forms.JSONField):
    def prepare_value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return json.dumps(value, indent=2, ensure_ascii=False).encode(errors="replace").decode()
        return value

    def bound_data(self, data: Any, initial: Any) -> Any:
        """A refused form shows the text as it was typed."""
        return data

    def to_python(self, value: Any) -> Any:
        try:
            return super().to_python(value)
        except RecursionError:
            raise ValidationError("The schema is nested too deeply.") from None


def several_of(choices: QuerySet[Any], help_text: str) -> "forms.ModelMultipleChoiceField[Any]":
    return forms.ModelMultipleChoiceField(
        choices,
        required=False,
        widget=widgets.UnfoldAdminSelect2MultipleWidget,
        help_text=help_text,
    )


class AddressedForm(forms.ModelForm):
    headers = forms.CharField(
        label="Secret headers",
        required=False,
        widget=SecretLines(CODE | {"rows": 2, "placeholder": "Authorization: Bearer …"}),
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
        return checked_headers([line.partition(":")[::2] for line in lines])

    def clean(self) -> None:
        super().clean()
        given = self.cleaned_data
        if "url" not in given or "headers" not in given:
            return
        if given["headers"] or given["remove_headers"]:
            self.instance.set_headers(given["headers"])
            return
        try:
            check_kept_headers(self.instance, given["url"])
        except ValidationError as error:
            self.add_error("headers", error)

    def full_clean(self) -> None:
        super().full_clean()
        if self.errors and self.cleaned_data.get("headers"):
            self.add_error("headers", "Enter these again: a secret is never sent back to the page.")


def address_fields(saved: Addressed | None) -> list[str]:
    return ["url", "headers", *(["remove_headers"] if saved and saved.header_names else [])]


class ToolForm(forms.ModelForm):
    models = several_of(Model.objects.all(), "Offered in every request to these.")
    skills = several_of(Skill.objects.all(), "Offered whenever one of these fires.")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.instance.pk:
            self.initial["models"] = list(self.instance.offered_by.all())


class HttpToolForm(AddressedForm, ToolForm):
    parameters = SchemaField(
        required=False,
        validators=[validate_parameters],
        widget=widgets.UnfoldAdminTextareaWidget(CODE | {"rows": 10}),
        help_text=Tool._meta.get_field("parameters").help_text,
    )

    def clean_parameters(self) -> Any:
        return self.cleaned_data["parameters"] or no_parameters()
