"""The admin pages for test sets and their cases."""

from itertools import chain, islice
from typing import Any
from uuid import UUID

from django import forms
from django.contrib import admin, messages
from django.db.models import Count, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern, reverse
from django.utils.html import format_html, format_html_join
from django.views.decorators.http import require_POST
from unfold import widgets
from unfold.admin import ModelAdmin
from unfold.widgets import UnfoldAdminFileFieldWidget, UnfoldAdminTextareaWidget

from sotto_app.admin.pages import admin_route, get_caller, render_page
from sotto_app.admin.review.fields import TextField
from sotto_app.admin.review.runs import get_run, list_visible_runs
from sotto_app.admin.scoping import ScopedAdmin, ScopedFilter, narrow
from sotto_app.core.codec import make_storable
from sotto_app.core.errors import RequestError
from sotto_app.core.messages import extract_text
from sotto_app.models import Case, Team, TestSet
from sotto_app.services.evaluations.case_files import (
    MAX_FILE_BYTES,
    CaseFile,
    UnreadableCases,
    read_cases,
)
from sotto_app.services.evaluations.cases import (
    MAX_SAVED_RUNS,
    SAVED_RUNS,
    SavedRuns,
    add_cases,
    expect_answer,
    load_source_answer,
    save_run,
    save_runs,
)
from sotto_app.services.evaluations.checks import validate_expected
from sotto_app.services.review import search
from sotto_app.services.runs.forks import replace_last_user_text


class TestSetForm(forms.ModelForm):
    file = forms.FileField(
        label="Import cases",
        required=False,
        widget=UnfoldAdminFileFieldWidget,
        help_text=(
            "A CSV or JSON Lines file with the columns <b>input</b> and <b>expected</b>. A third, "
            "<b>check</b>, may say answer (the default), exact, contains, number, pattern, schema "
            "or judge. GSM8K, NQ-open, promptfoo's CSV, OpenAI evals and exported runs load as "
            "they are."
        ),
    )

    class Meta:
        model = TestSet
        fields = ["name", "description"]
        widgets = {"description": UnfoldAdminTextareaWidget(attrs={"rows": 2})}

    def clean_file(self) -> CaseFile:
        if not (file := self.cleaned_data["file"]):
            return CaseFile()
        try:
            return read_cases(file.read(MAX_FILE_BYTES + 1))
        except UnreadableCases as error:
            raise forms.ValidationError(list(error.problems)) from None


@admin.register(TestSet)
class TestSetAdmin(ScopedAdmin, ModelAdmin):
    form = TestSetForm
    list_display = ["name", "team", "size", "description", "created_at"]
    search_fields = ["name"]
    change_form_outer_after_template = "sotto/evaluations/set_cases.html"

    class Media:
        css = {"all": ["sotto/experiments.css"]}

    def get_queryset(self, request: HttpRequest) -> QuerySet[TestSet]:
        return narrow(TestSet.objects.annotate(size=Count("cases"))).order_by("name")

    def get_fields(self, request: HttpRequest, obj: TestSet | None = None) -> list[str]:
        may_import = request.user.has_perm("sotto_app.add_case") and (
            obj is None or self.has_change_permission(request, obj)
        )
        names = ["name", "description"]
        if Team.objects.exists():
            names.append("team")
        if may_import:
            names.append("file")
        return names

    @admin.display(description="Cases", ordering="size")
    def size(self, test_set: Any) -> str:
        cases = reverse("admin:sotto_app_case_changelist", query={"test_set": test_set.pk})
        return format_html('<a class="sotto-link" href="{}">{}</a>', cases, test_set.size)

    def save_model(self, request: HttpRequest, obj: TestSet, form: Any, change: bool) -> None:
        obj.save()
        if request.user.has_perm("sotto_app.add_case") and (
            cases := form.cleaned_data["file"].cases
        ):
            added = add_cases(obj, cases)
            summary = f"Cases imported: {added:,}."
            if added < len(cases):
                summary += f" Already in the set: {len(cases) - added:,}."
            messages.success(
                request, f"{summary} {form.cleaned_data['file'].describe_skipped()}".strip()
            )

    def response_post_save_add(self, request: HttpRequest, obj: TestSet) -> HttpResponse:
        return redirect("admin:sotto_app_testset_change", obj.pk)

    response_post_save_change = response_post_save_add


CHECKS_HELP = (
    "<b>Final answer</b>: the number or phrase that it arrives at; give several as a JSON list. "
    "<b>Exact</b>: the whole answer, whatever its capitals and spacing. <b>Contains</b>: a part of "
    "it. <b>Number</b>: its final number, such as 42 or 3.14 ± 0.01. <b>Pattern</b>: a regular "
    "expression. <b>JSON schema</b>: the answer is JSON that fits. <b>Model as judge</b>: a model "
    "decides whether the answer meets what you write below, and it can be wrong. "
    "<b>promptfoo assertions</b>: one, such as icontains: Lima, or a JSON list of them."
)


class CaseForm(forms.ModelForm):
    input = TextField(help_text="The message that the model is to answer.")
    expected = TextField(required=False)
    accept = forms.BooleanField(
        label="The run's answer is right",
        required=False,
        widget=widgets.UnfoldBooleanSwitchWidget,
        help_text="Expect that answer, in place of the check and text below.",
    )

    class Meta:
        model = Case
        fields = ["test_set", "check_kind", "expected"]
        help_texts = {"check_kind": CHECKS_HELP}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial["input"] = self._as_shown = make_storable(self.instance.question)

    def clean(self) -> None:
        data, case = self.cleaned_data, self.instance
        if data.get("accept"):
            data["check_kind"], data["expected"] = expect_answer(load_source_answer(case))
        if "check_kind" in data and "expected" in data:
            try:
                validate_expected(data["check_kind"], data["expected"])
            except ValueError as error:
                self.add_error("expected", str(error))
        if (text := data.get("input")) and text != TextField().to_python(self._as_shown):
            if any(message["role"] == "user" for message in case.messages):
                case.messages = replace_last_user_text(case.messages, text)
            else:
                case.messages = [*case.messages, {"role": "user", "content": text}]


class SaveRunsForm(forms.Form):
    runs = forms.CharField(widget=forms.HiddenInput)
    name = forms.CharField(
        label="Test set",
        max_length=200,
        initial=SAVED_RUNS,
        widget=widgets.UnfoldAdminTextInputWidget({"list": "set-names"}),
        help_text="A new name makes a new set.",
    )
    trust_unrated = forms.BooleanField(
        label="Take unrated answers as right",
        required=False,
        widget=widgets.UnfoldBooleanWidget,
        help_text="Otherwise only answers rated 4 or 5 are expected, and you fill in the others.",
    )

    def clean_runs(self) -> list[UUID]:
        ids = self.cleaned_data["runs"].split()
        if len(ids) > MAX_SAVED_RUNS:
            raise forms.ValidationError(f"At most {MAX_SAVED_RUNS:,} runs can be saved at once.")
        return [forms.UUIDField().clean(id) for id in ids]


def _find_run_ids(request: HttpRequest) -> str:
    """Return the ids that the form is for, so that a run which arrives later is not saved."""
    filters = search.FilterForm(request.GET)
    if request.method == "POST" or not filters.is_valid():
        return ""
    if ticked := request.GET.getlist("run"):
        return " ".join(ticked)
    batches = search.find_batches(list_visible_runs(request), filters.to_filters(), 500)
    return " ".join(map(str, islice(chain.from_iterable(batches), MAX_SAVED_RUNS + 1)))


def _report_saved(request: HttpRequest, counts: SavedRuns) -> None:
    messages.success(request, f"Runs saved: {counts.saved:,}.")
    if counts.unsaid:
        messages.warning(request, f"Cases for which you must say what is right: {counts.unsaid:,}.")
    if counts.skipped:
        reason = "unfinished or without text"
        messages.warning(request, f"Runs left out as {reason}: {counts.skipped:,}.")


@admin.register(Case)
class CaseAdmin(ScopedAdmin, ModelAdmin):
    form = CaseForm
    list_display = ["__str__", "check_kind", "expects", "test_set"]
    list_filter = [
        ("test_set", ScopedFilter),
        "check_kind",
        ("expected", admin.EmptyFieldListFilter),
    ]
    list_select_related = ["test_set"]
    search_fields = ["messages", "expected"]
    readonly_fields = ["conversation", "source", "source_answer"]

    def get_fields(self, request: HttpRequest, obj: Case | None = None) -> list[str]:
        is_read_only = obj and not self.has_change_permission(request, obj)
        names = ["test_set", "input", "check_kind", "expected"]
        if is_read_only:
            names.remove("input")
        elif obj and not obj.expected and load_source_answer(obj):
            names[2:2] = ["source_answer", "accept"]
        if obj and (is_read_only or len(obj.messages) > 1):
            names.append("conversation")
        if obj and obj.source_run_id:
            names.append("source")
        return names

    @admin.display(description="Expected")
    def expects(self, case: Case) -> str:
        return case.expected[:120]

    @admin.display(description="Whole conversation")
    def conversation(self, case: Case) -> str:
        said = (
            (each["role"], make_storable(extract_text(each)[:2000])) for each in case.messages[-50:]
        )
        return format_html_join("", "<p><b>{}</b>: {}</p>", said)

    @admin.display(description="The run's answer")
    def source_answer(self, case: Case) -> str:
        return format_html('<pre class="sotto-code">{}</pre>', load_source_answer(case))

    @admin.display(description="Made from")
    def source(self, case: Case) -> str:
        page = reverse("admin:sotto_app_run_change", args=[case.source_run_id])
        return format_html('<a class="sotto-link" href="{}">This run</a>', page)

    def get_urls(self) -> list[URLPattern]:
        view, name = require_POST(self.save_run_view), "sotto_app_case_from_run"
        own = admin_route("from-run/<run:id>/", view, name, "view_run", "add_case")
        bulk = admin_route("from-runs/", self.save_runs_view, f"{name}s", "view_run", "add_case")
        return [own, bulk, *super().get_urls()]

    def save_runs_view(self, request: HttpRequest) -> HttpResponse:
        """Ask for a set, and save to it the ticked runs, or else all that the filter finds."""
        form = SaveRunsForm(request.POST or None, initial={"runs": _find_run_ids(request)})
        if form.is_valid():
            data = form.cleaned_data
            if request.user.has_perm("sotto_app.add_testset"):
                team = {"team_id": get_caller(request).team_id}
                TestSet.objects.get_or_create(team, name=data["name"])
            if test_set := narrow(TestSet.objects.filter(name=data["name"])).first():
                runs = list_visible_runs(request).filter(id__in=data["runs"]).order_by("id")
                _report_saved(request, save_runs(list(runs), test_set, data["trust_unrated"]))
                return redirect("admin:sotto_app_testset_change", test_set.pk)
            form.add_error("name", "You have no such set, and cannot add one with this name.")
        return render_page(
            request,
            "evaluations/save_runs",
            "Save runs as test cases",
            opts=self.opts,
            form=form,
            count=len((form["runs"].value() or "").split()),
            limit=MAX_SAVED_RUNS,
            names=narrow(TestSet.objects.all()).values_list("name", flat=True),
        )

    def save_run_view(self, request: HttpRequest, id: UUID) -> HttpResponse:
        try:
            case = save_run(get_run(request, id), trust_unrated=False)
        except RequestError as error:
            messages.error(request, str(error))
            return redirect("admin:sotto_app_run_change", id)
        if case.expected:
            messages.success(request, f"Saved in “{case.test_set}”. Check what it expects.")
        else:
            messages.warning(request, f"Saved in “{case.test_set}”. Now say what is right.")
        return redirect("admin:sotto_app_case_change", case.pk)

    def response_post_save_add(self, request: HttpRequest, obj: Case) -> HttpResponse:
        return redirect("admin:sotto_app_testset_change", obj.test_set_id)

    response_post_save_change = response_post_save_add
