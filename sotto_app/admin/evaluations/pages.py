"""The admin pages that start an evaluation, follow it and show its report."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import count
from math import ceil, floor, log10
from typing import Any, NamedTuple

from django import forms
from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import URLPattern
from django.views.decorators.http import require_POST
from unfold import widgets
from unfold.admin import ModelAdmin

from sotto_app.admin.pages import PlainDeletion, admin_route, render_page
from sotto_app.admin.review import fields
from sotto_app.admin.scoping import (
    ScopedAdmin,
    ScopedFilter,
    ScopedForm,
    get_current_caller,
    narrow,
)
from sotto_app.core.errors import SottoError
from sotto_app.models import Evaluation, TestSet
from sotto_app.services.evaluations import tuning
from sotto_app.services.evaluations.report import Report, Row, Score, build_report, count_progress
from sotto_app.services.evaluations.trials import (
    DEFAULT_CONCURRENCY,
    MATCHED_SKILLS,
    MAX_CONCURRENCY,
    NO_SKILLS,
    Design,
    Variant,
    cancel_evaluation,
    combine_variants,
    describe_cost,
    format_count,
    start_evaluation,
)

PAGE = "admin:sotto_app_evaluation_change"
ROWS_PER_PAGE = 100


def _list_skill_choices() -> list[tuple[str, str]]:
    usual = [(NO_SKILLS, "No skills"), (MATCHED_SKILLS, "Those that match")]
    return usual + fields.list_skill_versions()


class DesignForm(ScopedForm, forms.Form):
    """The fields that every evaluation has."""

    test_set = forms.ModelChoiceField(TestSet.objects.all(), widget=widgets.UnfoldAdminSelectWidget)
    judge = fields.make_model_field(
        required=False, help_text="The model for “Model as judge” cases. Empty: the first model."
    )
    concurrency = forms.IntegerField(
        label="Runs at once",
        initial=DEFAULT_CONCURRENCY,
        min_value=1,
        max_value=MAX_CONCURRENCY,
        widget=widgets.UnfoldAdminIntegerFieldWidget,
    )
    spending_cap = fields.make_cap_field(
        help_text="US dollars; empty for none. It stops there, and says what was not run.",
    )

    def build_design(self) -> Design:
        data, test_set = self.cleaned_data, self.cleaned_data["test_set"]
        return Design(
            test_set.name,
            list(test_set.cases.all()),
            (),
            test_set,
            judge=data["judge"],
            concurrency=data["concurrency"],
            user_id=get_current_caller().user_id,
            spending_cap=data["spending_cap"],
        )


class EvaluationForm(DesignForm):
    title, button = "New evaluation", "Start the evaluation"
    introduction = (
        "Every case is answered once by each combination of what you choose here. The report "
        "compares each combination with the first."
    )
    field_order = ["test_set", "models", "plain", "efforts", "skills"]

    models = fields.make_model_field(
        initial=fields.get_default_model, help_text="To compare several, put commas between them."
    )
    plain = forms.BooleanField(
        label="Compare with the plain model",
        help_text="The first model with no thinking and no skills.",
        initial=True,
        required=False,
        widget=widgets.UnfoldBooleanWidget,
    )
    efforts = fields.make_multiple_choice_field(
        fields.EFFORT_CHOICES, help_text="Each is tried. Empty: the model's usual effort."
    )
    skills = fields.make_multiple_choice_field(
        _list_skill_choices,
        help_text=(
            "Each is tried by itself: choose a skill and “No skills” to see whether it helps, or "
            "two of its versions to compare them. Empty: those that match."
        ),
    )

    def clean_models(self) -> list[str]:
        if names := [
            name.strip() for name in self.cleaned_data["models"].split(",") if name.strip()
        ]:
            return names
        raise forms.ValidationError("Name a model.")

    def build_design(self) -> Design:
        data = self.cleaned_data
        variants = combine_variants(
            data["models"], data["efforts"], data["skills"], plain=data["plain"]
        )
        return replace(super().build_design(), variants=variants)


class TuningForm(DesignForm):
    title, button = "Find the best settings", "Start the search"
    introduction = (
        "The same cases are answered with the model's present settings, and with the strategies, "
        "samples, judging and revisions that suit it. Nothing changes until you apply a setting."
    )
    field_order = ["model", "test_set", "spending_cap", "max_cases"]

    model = fields.make_model_field(initial=fields.get_default_model)
    max_cases = forms.IntegerField(
        label="Cases at most",
        initial=tuning.DEFAULT_CASES,
        min_value=1,
        widget=widgets.UnfoldAdminIntegerFieldWidget,
        help_text=(
            "Picked at random from a larger set. Each is run about ten times. A recommendation "
            f"needs {tuning.MIN_CASES} cases or more."
        ),
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["spending_cap"].initial = tuning.DEFAULT_CAP
        self.fields["judge"].help_text = "Grades “Model as judge” cases. Empty: the same model."

    def build_design(self) -> Design:
        data = self.cleaned_data
        return tuning.design_tuning(super().build_design(), data["model"], data["max_cases"])


def _show_start_form(
    request: HttpRequest, form_class: type[EvaluationForm | TuningForm]
) -> HttpResponse:
    form = form_class(request.POST or None, initial=request.GET.dict())
    context: dict[str, Any] = {"opts": Evaluation._meta, "form": form}
    if form.is_valid():
        try:
            design = form.build_design()
            # An edit of the form, or of its set, after the cost was shown shows the cost again.
            seen = sha256(repr((form.cleaned_data, len(design.cases))).encode()).hexdigest()
            if request.POST.get("cost_seen") == seen or not (cost := describe_cost(design)):
                return redirect(PAGE, start_evaluation(design).pk)
            context |= {"cost": cost, "cost_seen": seen}
        except SottoError as error:
            form.add_error(None, str(error))
    return render_page(request, "evaluations/start", form.title, **context)


@admin.register(Evaluation)
class EvaluationAdmin(ScopedAdmin, PlainDeletion, ModelAdmin):
    deletion_note = "with its report; its runs stay"
    list_display = ["__str__", "status", "progress", "compared", "created_at"]
    list_filter = ["status", ("test_set", ScopedFilter)]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Evaluation]:
        return narrow(Evaluation.objects.defer("cases"))

    @admin.display(description="Runs done")
    def progress(self, evaluation: Evaluation) -> str:
        return "{:,} of {:,}".format(*count_progress(evaluation))

    @admin.display(description="Variants")
    def compared(self, evaluation: Evaluation) -> str:
        if evaluation.tuned_setup:
            return format_count(len(evaluation.variants), "setting")
        return " · ".join(Variant(**each).label for each in evaluation.variants)

    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        if not self.has_add_permission(request):
            raise PermissionDenied
        return _show_start_form(request, EvaluationForm)

    def get_urls(self) -> list[URLPattern]:
        return [
            admin_route("tune/", self.tune_view, "sotto_app_evaluation_tune", "add_evaluation"),
            admin_route(
                "<int:pk>/apply/",
                require_POST(self.apply_view),
                "sotto_app_evaluation_apply",
                "view_evaluation",
                "change_model",
            ),
            *super().get_urls(),
        ]

    def tune_view(self, request: HttpRequest) -> HttpResponse:
        return _show_start_form(request, TuningForm)

    def apply_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        """Make one of the settings that were tried its model's defaults."""
        evaluation = get_object_or_404(self.get_queryset(request).exclude(tuned_setup=""), pk=pk)
        advice, given = tuning.build_advice(build_report(evaluation)), request.POST
        if not advice.model.pk and not request.user.has_perm("sotto_app.add_model"):
            raise PermissionDenied
        try:
            setting = tuning.apply_setting(advice, given.get("setting", ""), given.get("seen", ""))
        except SottoError as error:
            messages.error(request, str(error))
        else:
            label = setting.variant.thinking_label
            messages.success(request, f"The defaults of {advice.model} are now: {label}.")
        return redirect(PAGE, pk)

    def delete_model(self, request: HttpRequest, obj: Evaluation) -> None:
        cancel_evaluation(obj)  # or a worker would finish its runs
        super().delete_model(request, obj)

    def delete_queryset(self, request: HttpRequest, queryset: QuerySet[Evaluation]) -> None:
        for evaluation in queryset:
            self.delete_model(request, evaluation)

    def change_view(
        self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any
    ) -> HttpResponse:
        """Show an evaluation's progress or report. A POST cancels the evaluation."""
        may_cancel = self.has_add_permission(request)
        if not self.has_view_permission(request) or (request.method == "POST" and not may_cancel):
            raise PermissionDenied
        if not (evaluation := self.get_object(request, object_id)):
            raise Http404
        if request.method == "POST":
            cancel_evaluation(evaluation)
            return redirect(request.path)
        done, total = count_progress(evaluation)
        context = {"opts": self.opts, "original": evaluation, "done": done, "total": total}
        if evaluation.status not in (Evaluation.Status.QUEUED, Evaluation.Status.RUNNING):
            report = build_report(evaluation)
            context |= {"report": report, "plot": build_plot(report)}
            context["lists"] = _build_lists(request, report)
            if evaluation.tuned_setup:
                context["advice"] = tuning.build_advice(report)
        return render_page(request, "evaluations/report", str(evaluation), **context)


def _build_lists(request: HttpRequest, report: Report) -> dict[str, Any]:
    """Return the requested page of each list of cases, by the name of its query parameter."""
    lists: dict[str, Sequence[Row]] = {
        "paused": report.paused,
        "flipped": report.flipped,
        "errors": report.with_errors,
        "failed": report.failed,
        "left_out": report.left_out,
        "all": report.rows,
    }
    return {
        name: {
            "name": name,
            "page": Paginator(rows, ROWS_PER_PAGE).get_page(request.GET.get(name)),
            "is_asked_for": name in request.GET,
        }
        for name, rows in lists.items()
    }


LEFT, RIGHT, TOP, BOTTOM = 48, 490, 16, 216
TICKS = 4
LETTER_WIDTH = 14


class Tick(NamedTuple):
    at: int
    label: str


class Point(NamedTuple):
    score: Score
    x: int
    y: int
    low: int  # the ends of its interval
    high: int
    letter_x: int


@dataclass(frozen=True, slots=True)
class Plot:
    unit: str
    across: list[Tick]
    up: list[Tick]
    points: list[Point]


def build_plot(report: Report) -> Plot | None:
    """Lay out the plot of quality against cost, which a template draws as SVG."""
    if not report.spending:
        return None
    step = _round_up(max(spent for _, spent in report.spending) / TICKS or 1)
    decimals, sign = max(0, -floor(log10(step))), "$" if report.is_priced else ""

    def x(spent: float) -> int:
        return round(LEFT + (RIGHT - LEFT) * spent / (step * TICKS))

    def y(rate: float) -> int:
        return round(BOTTOM - (BOTTOM - TOP) * rate)

    points: list[Point] = []
    taken = [(x(spent), y(score.rate or 0)) for score, spent in report.spending]
    for (score, _), at in zip(report.spending, list(taken), strict=True):
        low, high = score.interval
        points.append(Point(score, *at, y(low), y(high), _place_letter(*at, taken)))
        taken.append((points[-1].letter_x, at[1]))
    return Plot(
        "Cost of a case" if report.is_priced else "Tokens for a case",
        [Tick(x(n * step), f"{sign}{n * step:,.{decimals}f}") for n in range(TICKS + 1)],
        [Tick(y(n / TICKS), f"{n / TICKS:.0%}") for n in range(TICKS + 1)],
        points,
    )


def _place_letter(x: int, y: int, taken: list[tuple[int, int]]) -> int:
    """Return a letter's x: the nearest place beside its point that no point or letter has."""
    inward = LETTER_WIDTH if x < (LEFT + RIGHT) / 2 else -LETTER_WIDTH
    places = (x + side * steps for steps in count(1) for side in (inward, -inward))
    return next(
        place
        for place in places
        if place > LEFT
        if all(abs(place - a) >= LETTER_WIDTH or abs(y - b) >= LETTER_WIDTH for a, b in taken)
    )


def _round_up(least: float) -> float:
    """Round a number up to one significant digit."""
    unit: float = 10 ** floor(log10(least))
    return ceil(least / unit) * unit
