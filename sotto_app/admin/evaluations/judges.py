"""Setting judges up, and seeing what they have scored and where they have failed."""

from typing import Any

from django import forms
from django.contrib import admin
from django.forms.models import model_to_dict
from django.http import HttpRequest
from unfold.admin import ModelAdmin
from unfold.widgets import UnfoldAdminTextareaWidget

from sotto_app.admin.gateway.keys import NamesField
from sotto_app.admin.pages import PlainDeletion, render_badges
from sotto_app.admin.review.fields import TextField, make_model_field
from sotto_app.admin.scoping import ScopedAdmin, narrow
from sotto_app.core.codec import compute_checksum
from sotto_app.core.errors import SottoError
from sotto_app.models import ApiKey, Judge, JudgeScore, Skill
from sotto_app.models.judges import MAX_RUBRIC_LENGTH
from sotto_app.services.access.keys import Caller, matches
from sotto_app.services.review import scores
from sotto_app.services.routing.models import model_catalog
from sotto_app.templatetags.review import dollars

Status = JudgeScore.Status

PROBLEMS = {Status.FAILED: "Failing", Status.UNREADABLE: "Unreadable", Status.SKIPPED: "Skipping"}
EXAMPLE_RUBRIC = "The answer is correct, says what to do next, and promises no refund."


class PairsField(forms.CharField):
    """Metadata, written as one `name=value` on each line."""

    widget = UnfoldAdminTextareaWidget({"rows": 2, "placeholder": "plan=pro"})

    def prepare_value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return "\n".join(map("=".join, value.items()))
        return value

    def to_python(self, value: Any) -> Any:
        pairs = [line.partition("=") for line in (value or "").splitlines() if line.strip()]
        if not all(sign for _, sign, _ in pairs):
            raise forms.ValidationError("Write each line as name=value, such as plan=pro.")
        return {name.strip(): text.strip() for name, _, text in pairs}


class JudgeForm(forms.ModelForm):
    rubric = TextField(
        max_length=MAX_RUBRIC_LENGTH,
        widget=UnfoldAdminTextareaWidget({"rows": 6, "placeholder": EXAMPLE_RUBRIC}),
        help_text="What a good answer does. The judge scores each from 1 (bad) to 5 (great).",
    )
    model = make_model_field(
        label="Judging model",
        help_text="It is sent the runs' text. Changing it or the rubric starts the figures afresh.",
    )
    only_models = NamesField("gpt-5*", "Empty means any.")
    only_keys = NamesField("Support bot", "The keys' names. Empty means any.")
    only_skills = NamesField("support-reply", "One of them must have fired. Empty means any run.")
    only_metadata = PairsField(required=False, help_text="One name=value on each line.")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.state = compute_checksum(model_to_dict(self.instance))

    def clean(self) -> None:
        """Refuse once to save over an edit that was made after the page was opened."""
        super().clean()
        if not self.instance.pk or self.data.get("seen", self.state) == self.state:
            return
        if differing := [name for name in self.changed_data if name in self.cleaned_data]:
            self.add_error(
                None,
                "This judge was changed after you opened the page, so nothing was saved. Save "
                "again to replace the values shown below, or reopen the judge to keep them.",
            )
            for name in differing:
                self.add_error(name, f"Saved now: {self._describe_saved(name)}")

    def _describe_saved(self, name: str) -> str:
        value = getattr(self.instance, name)
        if isinstance(value, bool):
            return "on" if value else "off"
        if isinstance(value, list | dict):
            value = self.fields[name].prepare_value(value)
        if value in (None, ""):
            return "nothing"
        return str(value)

    def clean_model(self) -> str:
        name, catalog = self.cleaned_data["model"], model_catalog.now()
        if name == self.instance.model:  # A judge whose model is broken can still be switched off.
            return name
        try:
            model = catalog.add_prices(catalog.get_model(name, Caller()))
        except SottoError as error:
            raise forms.ValidationError(str(error)) from None
        if any(route.target.prices is None for route in model.routes):
            raise forms.ValidationError(
                f"The price of '{name}' is unknown, so the budget could not hold. Under Models, "
                "set its price, or 0 if it is free."
            )
        return name


@admin.register(Judge)
class JudgeAdmin(ScopedAdmin, PlainDeletion, ModelAdmin):
    form = JudgeForm
    list_display = ("name", "team", "state", "model", "mean", "agreement", "spent")
    search_fields = ("name",)
    deletion_note = "with all its scores. To keep them, switch it off instead"
    list_before_template = "sotto/evaluations/judges_head.html"
    change_form_outer_before_template = "sotto/evaluations/judge_head.html"
    fieldsets = (
        (None, {"fields": ("name", "team", "enabled", "rubric", "model")}),
        ("How much", {"fields": ("sample_percent", "monthly_budget")}),
        ("Which runs", {"fields": ("only_models", "only_keys", "only_skills", "only_metadata")}),
    )

    def state(self, judge: Judge) -> str:
        if not judge.enabled:
            return render_badges(("Off", "muted"))
        latest = _find_latest(judge, Status.SCORED, *PROBLEMS)
        if latest and latest[0].status in PROBLEMS:
            return render_badges((PROBLEMS[Status(latest[0].status)], "warn"))
        return render_badges(("On", "good"))

    @admin.display(description="Its latest scores")
    def mean(self, judge: Judge) -> str:
        recent = scores.Scores(scores.list_recent_scores(judge))
        if not recent.total:
            return "None yet"
        return f"{recent.mean:.1f}, the mean of {recent.total:,}"

    @admin.display(description="Agrees with people")
    def agreement(self, judge: Judge) -> str:
        agreed, compared = scores.measure_agreement(judge.pk, judge.version)
        return f"{agreed:,} of {compared:,}" if compared else "Not compared yet"

    @admin.display(description="Spent this month")
    def spent(self, judge: Judge) -> str:
        return f"{dollars(scores.load_judge_spending(judge))} of {dollars(judge.monthly_budget)}"

    def render_change_form(
        self, request: HttpRequest, context: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # The form's own instance has the values that were typed, even if they were refused.
        edited = kwargs.get("obj")
        if edited and (judge := Judge.objects.filter(pk=edited.pk).first()):
            context["figures"] = figures = scores.load_judge_figures(judge)
            context["spent"] = self.spent(judge)
            context["is_behind"] = figures.statuses[Status.QUEUED] >= scores.MAX_QUEUED
            context["unmatched"] = _list_unmatched(judge)
            if request.user.has_perm("sotto_app.view_run"):
                context["problems"] = _find_latest(judge, *PROBLEMS)
        return super().render_change_form(request, context, *args, **kwargs)


def _find_latest(judge: Judge, *statuses: str) -> list[JudgeScore]:
    """Return the judge's latest row with each status, the newest first."""
    found = (narrow(judge.scores.filter(status=status)).last() for status in statuses)
    return sorted(filter(None, found), key=lambda score: -score.pk)


def _list_unmatched(judge: Judge) -> list[str]:
    """Return a warning for each part of the filter that no run of the judge's team could meet."""
    keys = list(ApiKey.objects.filter(team=judge.team_id).values_list("name", flat=True))
    owner = f"of {judge.team}" if judge.team else "without a team"
    if not keys:
        return [f"There is no API key {owner}, so the judge sees no runs."]
    skills = list(narrow(Skill.objects.all()).values_list("name", flat=True))
    named = ((f"API key {owner}", judge.only_keys, keys), ("skill", judge.only_skills, skills))
    return [
        f"No {kind} is called “{pattern}”."
        for kind, patterns, names in named
        for pattern in patterns
        if not any(matches([pattern], name) for name in names)
    ]
