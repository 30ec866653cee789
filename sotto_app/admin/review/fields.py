"""The form fields that say how to answer: a model, an effort, skills and tools."""

from collections.abc import Sequence
from typing import Any

from django import forms
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from unfold import widgets

from sotto_app.admin.scoping import narrow
from sotto_app.core.plan import SkillUse
from sotto_app.core.thinking import EFFORTS
from sotto_app.models import Run, Skill, SkillVersion
from sotto_app.models.fields import MAX_DOLLARS
from sotto_app.services.review import scores
from sotto_app.services.routing.models import model_catalog
from sotto_app.services.skills.catalog import find_pinned_version
from sotto_app.services.tools.registry import tool_registry

RECENT_RUNS = 200

EFFORT_CHOICES = [(e, "No thinking" if e == "none" else e.capitalize()) for e in EFFORTS]


def list_model_names() -> list[str]:
    """Return the models that answered lately, the latest first, then the rest of the admin's."""
    answered = Run.objects.filter(status=Run.Status.COMPLETED).exclude(origin=scores.ORIGIN)
    recent = narrow(answered).values_list("model", flat=True)
    held = model_catalog.now().models
    names = dict.fromkeys([*recent[:RECENT_RUNS], *sorted(held)])
    return [name for name in names if name not in held or held[name].routes]


def get_default_model() -> str:
    return next(iter(list_model_names()), "")


def list_skill_versions() -> list[tuple[str, str]]:
    """Return each `name@version` with its label, a skill's oldest first."""
    live = set(Skill.objects.values_list("live", flat=True))
    versions = narrow(SkillVersion.objects.filter(skill__deleted_at=None)).order_by(
        "name", "number"
    )
    choices = []
    for pk, name, number, is_draft in versions.values_list("pk", "name", "number", "draft"):
        label = f"{name}, version {number}"
        if is_draft:
            label += " (draft)"
        elif pk in live:
            label += " (live)"
        choices.append((f"{name}@{number}", label))
    return choices


def find_newest_versions(used: Sequence[SkillUse]) -> list[str]:
    """Return these skills as they are now, drafts included. One that was deleted is left out."""
    versions = (find_pinned_version(each.name, each.version or 0) for each in used)
    return [str(found.skill.draft or found.skill.live) for found in versions if found]


def list_tool_choices() -> list[tuple[str, str]]:
    return [(name, name) for name in sorted(tool_registry.now().specs)]


class ModelInput(widgets.UnfoldAdminTextInputWidget):
    """Suggests the models that Sotto knows. The default upstream may have any other."""

    def render(self, name: str, value: Any, attrs: Any = None, renderer: Any = None) -> SafeString:
        attrs = {**(attrs or {}), "list": f"{name}-names", "autocomplete": "off"}
        names = format_html_join("", '<option value="{}">', zip(list_model_names()))
        box = super().render(name, value, attrs, renderer)
        return format_html('{}<datalist id="{}">{}</datalist>', box, attrs["list"], names)


def make_model_field(**given: Any) -> forms.CharField:
    return forms.CharField(max_length=200, widget=ModelInput, **given)


def make_cap_field(**given: Any) -> forms.FloatField:
    widget = widgets.UnfoldAdminDecimalFieldWidget
    return forms.FloatField(
        required=False, min_value=0, max_value=MAX_DOLLARS, widget=widget, **given
    )


def make_choice_field(choices: Any, **given: Any) -> forms.ChoiceField:
    widget = widgets.UnfoldAdminSelectWidget
    return forms.ChoiceField(choices=choices, required=False, widget=widget, **given)


def make_multiple_choice_field(choices: Any, **given: Any) -> forms.MultipleChoiceField:
    widget = widgets.UnfoldAdminSelect2MultipleWidget
    return forms.MultipleChoiceField(choices=choices, required=False, widget=widget, **given)


class TextField(forms.CharField):
    """A text area. Browsers send line breaks as CRLF, which would make any text look edited."""

    widget = widgets.UnfoldAdminTextareaWidget(attrs={"rows": 4})

    def to_python(self, value: Any) -> str:
        return (super().to_python(value) or "").replace("\r\n", "\n").replace("\r", "\n")
