"""Cases: written by hand, or saved from a run in one click."""

from typing import Any
from uuid import UUID

from django import forms
from django.contrib import admin, messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import URLPattern, reverse
from django.utils.html import format_html, format_html_join
from django.views.decorators.http import require_POST
from unfold.admin import ModelAdmin

from sotto_app.admin.pages import route
from sotto_app.admin.trying.fields import TextField
from sotto_app.core.errors import RequestError
from sotto_app.core.messages import text_of
from sotto_app.models import Case, Run
from sotto_app.models.fields import storable
from sotto_app.services.evaluations.checks import check_expected
from sotto_app.services.evaluations.sets import save_run
from sotto_app.services.trying.forks import with_message

CHECKS_HELP = (
    "<b>Exact</b>: the whole answer, whatever its capitals and spacing. <b>Contains</b>: a part of "
    "it. <b>Number</b>: its last number, such as 42 or 3.14 ± 0.01. <b>Pattern</b>: a regular "
    "expression. <b>JSON schema</b>: the answer is JSON that fits. <b>Model as judge</b>: a model "
    "decides whether the answer meets what you write below, and it can be wrong."
)


class CaseForm(forms.ModelForm):
    input = TextField(help_text="The message that the model is to answer.")
    expected = TextField()

    class Meta:
        model = Case
        fields = ["test_set", "check_kind", "expected"]
        help_texts = {"check_kind": CHECKS_HELP}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial["input"] = self._as_shown = storable(self.instance.question)

    def clean(self) -> None:
        data, case = self.cleaned_data, self.instance
        if "check_kind" in data and "expected" in data:
            try:
                check_expected(data["check_kind"], data["expected"])
            except ValueError as error:
                self.add_error("expected", str(error))
        if (text := data.get("input")) and text != TextField().to_python(self._as_shown):
            asks = any(message["role"] == "user" for message in case.messages)
            added = [*case.messages, {"role": "user", "content": text}]
            case.messages = with_message(case.messages, text) if asks else added


@admin.register(Case)
class CaseAdmin(ModelAdmin):
    form = CaseForm
    list_display = ["__str__", "check_kind", "expects", "test_set"]
    list_filter = ["test_set", "check_kind"]
    list_select_related = ["test_set"]
    search_fields = ["messages", "expected"]
    readonly_fields = ["conversation", "source"]

    def get_fields(self, request: HttpRequest, obj: Case | None = None) -> list[str]:
        is_read_only = obj and not self.has_change_permission(request, obj)
        names = ["test_set", *["input"] * (not is_read_only), "check_kind", "expected"]
        if obj and (is_read_only or len(obj.messages) > 1):
            names.append("conversation")
        return [*names, "source"] if obj and obj.source_run_id else names

    @admin.display(description="Expected")
    def expects(self, case: Case) -> str:
        return case.expected[:120]

    @admin.display(description="Whole conversation")
    def conversation(self, case: Case) -> str:
        said = ((each["role"], storable(text_of(each)[:2000])) for each in case.messages[-50:])
        return format_html_join("", "<p><b>{}</b>: {}</p>", said)

    @admin.display(description="Made from")
    def source(self, case: Case) -> str:
        page = reverse("admin:sotto_app_run_change", args=[case.source_run_id])
        return format_html('<a class="sotto-link" href="{}">This run</a>', page)

    def get_urls(self) -> list[URLPattern]:
        view, name = require_POST(self.from_run), "sotto_app_case_from_run"
        own = route("from-run/<uuid:id>/", view, name, "view_run", "add_case")
        return [own, *super().get_urls()]

    def from_run(self, request: HttpRequest, id: UUID) -> HttpResponse:
        try:
            case = save_run(get_object_or_404(Run, pk=id))
        except RequestError as error:
            messages.error(request, str(error))
            return redirect("admin:sotto_app_run_change", id)
        if case.expected:
            messages.success(request, f"Saved in “{case.test_set}”. Check what it expects.")
        else:
            messages.warning(request, f"Saved in “{case.test_set}”. Now say what to expect.")
        return redirect("admin:sotto_app_case_change", case.pk)

    def response_post_save_add(self, request: HttpRequest, obj: Case) -> HttpResponse:
        return redirect("admin:sotto_app_testset_change", obj.test_set_id)

    response_post_save_change = response_post_save_add
