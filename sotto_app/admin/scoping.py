"""Keeps the admin's lists, forms and filters within the signed-in person's teams."""

from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from unfold.widgets import UnfoldAdminSelectWidget

from sotto_app.admin.pages import get_caller
from sotto_app.models import Skill, Team, TestSet
from sotto_app.services.access.keys import Caller
from sotto_app.services.access.visibility import M, visible_to
from sotto_app.services.platform.requests import current_request

OWNED = (Team, Skill, TestSet)


def get_current_caller() -> Caller:
    return get_caller(current_request.get())


def narrow(rows: QuerySet[M]) -> QuerySet[M]:
    """Keep what the signed-in person may read, in code that is not given the request."""
    return visible_to(rows, get_current_caller())


def make_team_choice(**options: Any) -> "forms.ModelChoiceField[Team]":
    return forms.ModelChoiceField(
        Team.objects.all(), required=False, widget=UnfoldAdminSelectWidget, **options
    )


class ScopedForm(forms.BaseForm):
    """A form that offers only the teams, skills and test sets that the person sees."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        caller = get_current_caller()
        for field in self.fields.values():
            choices = getattr(field, "queryset", None)
            if choices is not None and choices.model in OWNED:
                field.queryset = narrow(choices)  # type: ignore[attr-defined]
        if team := self.fields.get("team"):
            team.required = any(caller.teams)
            if not getattr(getattr(self, "instance", None), "pk", None):
                self.initial["team"] = self.initial.get("team") or caller.team_id

    def full_clean(self) -> None:
        """Validate the form, and keep the links to other teams' skills, which it did not show."""
        super().full_clean()
        if self.is_bound and "skills" in self.cleaned_data:
            linked = [skill for skill in self.initial.get("skills", ()) if isinstance(skill, Skill)]
            shown = set(narrow(Skill.objects.all())) if linked else set()
            if hidden := [skill for skill in linked if skill not in shown]:
                self.cleaned_data["skills"] = [*self.cleaned_data["skills"], *hidden]


class ScopedFormAdmin:
    """A ModelAdmin mixin that makes its form a ScopedForm."""

    def get_form(self, *args: Any, **kwargs: Any) -> Any:
        form = super().get_form(*args, **kwargs)  # type: ignore[misc]
        return type(form)(form.__name__, (ScopedForm, form), {})


class ScopedAdmin(ScopedFormAdmin):
    """A ModelAdmin mixin for rows that belong to a team."""

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return visible_to(super().get_queryset(request), get_caller(request))  # type: ignore[misc]

    def get_list_display(self, request: HttpRequest) -> list[Any]:
        columns = super().get_list_display(request)  # type: ignore[misc]
        return [column for column in columns if column != "team" or Team.objects.exists()]


class ScopedFilter(admin.RelatedFieldListFilter):
    def field_choices(self, field: Any, request: HttpRequest, model_admin: Any) -> list[Any]:
        rows = visible_to(field.related_model.objects.all(), get_caller(request))
        return [(row.pk, str(row)) for row in rows]

    def has_output(self) -> bool:
        return bool(self.lookup_choices)
