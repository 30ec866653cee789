"""The form fields that say how to answer: a model, an effort, skills and tools."""

from typing import Any

from django import forms
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from unfold import widgets

from sotto_app.core.thinking import EFFORTS
from sotto_app.services.trying import options

EFFORT_CHOICES = [(e, "No thinking" if e == "none" else e.capitalize()) for e in EFFORTS]


class ModelInput(widgets.UnfoldAdminTextInputWidget):
    """Suggests the models that Sotto knows. The default upstream may have any other."""

    def render(self, name: str, value: Any, attrs: Any = None, renderer: Any = None) -> SafeString:
        attrs = {**(attrs or {}), "list": f"{name}-names", "autocomplete": "off"}
        names = format_html_join("", '<option value="{}">', zip(options.model_names()))
        box = super().render(name, value, attrs, renderer)
        return format_html('{}<datalist id="{}">{}</datalist>', box, attrs["list"], names)


def model_field(**given: Any) -> forms.CharField:
    return forms.CharField(max_length=200, widget=ModelInput, **given)


def choice_field(choices: Any, **given: Any) -> forms.ChoiceField:
    widget = widgets.UnfoldAdminSelectWidget
    return forms.ChoiceField(choices=choices, required=False, widget=widget, **given)


def several_field(choices: Any, **given: Any) -> forms.MultipleChoiceField:
    widget = widgets.UnfoldAdminSelect2MultipleWidget
    return forms.MultipleChoiceField(choices=choices, required=False, widget=widget, **given)


class TextField(forms.CharField):
    """Browsers send each line break as CRLF, which would make an untouched text look edited."""

    widget = widgets.UnfoldAdminTextareaWidget(attrs={"rows": 4})

    def to_python(self, value: Any) -> str:
        return (super().to_python(value) or "").replace("\r\n", "\n").replace("\r", "\n")
