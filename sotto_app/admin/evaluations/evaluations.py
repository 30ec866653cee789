"""Starting an evaluation, following it, and reading its report."""

from typing import Any

from django import forms
from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from unfold import widgets
from unfold.admin import ModelAdmin

from sotto_app.admin.deleting import PlainDeletion
from sotto_app.admin.evaluations.plot import plot_of
from sotto_app.admin.pages import page
from sotto_app.admin.trying import fields
from sotto_app.core.errors import SottoError
from sotto_app.models import Evaluation, TestSet
from sotto_app.services.evaluations import leases, variants
from sotto_app.services.evaluations.report import progress_of, report_of
from sotto_app.services.evaluations.starting import MOST_AT_ONCE, USUAL_AT_ONCE, Design, start
from sotto_app.services.trying import options


def _skill_choices() -> list[tuple[str, str]]:
    usual = [(variants.NO_SKILLS, "No skills"), (variants.MATCHED_SKILLS, "Those that match")]
    return usual + options.skill_versions()


class EvaluationForm(forms.Form):
    test_set = forms.ModelChoiceField(TestSet.objects.all(), widget=widgets.UnfoldAdminSelectWidget)
    models = fields.model_field(
        initial=options.usual_model, help_text="To compare several, put commas between them."
    )
    plain = forms.BooleanField(
        label="Compare with the plain model",
        help_text="The first model with no thinking and no skills.",
        initial=True,
        required=False,
        widget=widgets.UnfoldBooleanWidget,
    )
    efforts = fields.several_field(
        fields.EFFORT_CHOICES, help_text="Each is tried. Empty: the model's usual effort."
    )
    skills = fields.several_field(
        _skill_choices,
        help_text=(
            "Each is tried by itself: choose a skill and “No skills” to see whether it helps, or "
            "two of its versions to compare them. Empty: those that match."
        ),
    )
    judge = fields.model_field(
        required=False, help_text="The model for “Model as judge” cases. Empty: the first model."
    )
    concurrency = forms.IntegerField(
        label="Runs at once",
        initial=USUAL_AT_ONCE,
        min_value=1,
        max_value=MOST_AT_ONCE,
        widget=widgets.UnfoldAdminIntegerFieldWidget,
    )

    def clean_models(self) -> list[str]:
        if names := [
            name.strip() for name in self.cleaned_data["models"].split(",") if name.strip()
        ]:
            return names
        raise forms.ValidationError("Name a model.")

    def design(self) -> Design:
        data, test_set = self.cleaned_data, self.cleaned_data["test_set"]
        return Design(
            test_set.name,
            list(test_set.cases.all()),
            variants.combine(data["models"], data["efforts"], data["skills"], plain=data["plain"]),
            test_set,
            judge=data["judge"],
            concurrency=data["concurrency"],
        )


@admin.register(Evaluation)
class EvaluationAdmin(PlainDeletion, ModelAdmin):
    deletion_note = "with its report; its runs stay"
    list_display = ["__str__", "status", "progress", "compared", "created_at"]
    list_filter = ["status", "test_set"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Evaluation]:
        return Evaluation.objects.defer("cases")

    @admin.display(description="Runs done")
    def progress(self, evaluation: Evaluation) -> str:
        return "{:,} of {:,}".format(*progress_of(evaluation))

    @admin.display(description="Variants")
    def compared(self, evaluation: Evaluation) -> str:
        return " · ".join(variants.Variant(**each).label for each in evaluation.variants)

    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        if not self.has_add_permission(request):
            raise PermissionDenied
        form = EvaluationForm(request.POST or None, initial=request.GET.dict())
        if form.is_valid():
            try:
                return redirect("admin:sotto_app_evaluation_change", start(form.design()).pk)
            except SottoError as error:
                form.add_error(None, str(error))
        return page(request, "evaluations/start", "New evaluation", opts=self.opts, form=form)

    def change_view(
        self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any
    ) -> HttpResponse:
        """Its report. All that can be changed is to cancel it."""
        may_cancel = self.has_add_permission(request)
        if not self.has_view_permission(request) or (request.method == "POST" and not may_cancel):
            raise PermissionDenied
        if not (evaluation := self.get_object(request, object_id)):
            raise Http404
        if request.method == "POST":
            leases.cancel(evaluation)
            return redirect(request.path)
        done, total = progress_of(evaluation)
        context = {"opts": self.opts, "original": evaluation, "done": done, "total": total}
        if evaluation.status not in (Evaluation.Status.QUEUED, Evaluation.Status.RUNNING):
            report = report_of(evaluation)
            context |= {"report": report, "plot": plot_of(report)}
        return page(request, "evaluations/report", str(evaluation), **context)
