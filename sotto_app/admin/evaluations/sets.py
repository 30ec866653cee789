"""Test sets. A file of cases is imported through a set's own form."""

from typing import Any

from django import forms
from django.contrib import admin, messages
from django.db.models import Count, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.utils.html import format_html
from unfold.admin import ModelAdmin
from unfold.widgets import UnfoldAdminFileFieldWidget, UnfoldAdminTextareaWidget

from sotto_app.models import Case, TestSet
from sotto_app.services.evaluations import case_files
from sotto_app.services.evaluations.sets import add_cases


class TestSetForm(forms.ModelForm):
    file = forms.FileField(
        label="Import cases",
        required=False,
        widget=UnfoldAdminFileFieldWidget,
        help_text=(
            "A CSV or JSON Lines file with the columns <b>input</b> and <b>expected</b>. A third, "
            "<b>check</b>, may say exact, contains (the default), number, pattern, schema or judge."
        ),
    )

    class Meta:
        model = TestSet
        fields = ["name", "description"]
        widgets = {"description": UnfoldAdminTextareaWidget(attrs={"rows": 2})}

    def clean_file(self) -> list[Case]:
        if not (file := self.cleaned_data["file"]):
            return []
        try:
            return case_files.read_cases(file.read(case_files.LARGEST_FILE + 1))
        except case_files.UnreadableCases as error:
            raise forms.ValidationError(list(error.problems)) from None


@admin.register(TestSet)
class TestSetAdmin(ModelAdmin):
    form = TestSetForm
    list_display = ["name", "size", "description", "created_at"]
    search_fields = ["name"]
    change_form_outer_after_template = "sotto/evaluations/set_cases.html"

    class Media:
        css = {"all": ["sotto/trying.css"]}

    def get_queryset(self, request: HttpRequest) -> QuerySet[TestSet]:
        return TestSet.objects.annotate(size=Count("cases")).order_by("name")

    def get_fields(self, request: HttpRequest, obj: TestSet | None = None) -> list[str]:
        may_import = request.user.has_perm("sotto_app.add_case") and (
            obj is None or self.has_change_permission(request, obj)
        )
        return ["name", "description", *["file"] * may_import]

    @admin.display(description="Cases", ordering="size")
    def size(self, test_set: Any) -> str:
        cases = reverse("admin:sotto_app_case_changelist", query={"test_set": test_set.pk})
        return format_html('<a class="sotto-link" href="{}">{}</a>', cases, test_set.size)

    def save_model(self, request: HttpRequest, obj: TestSet, form: Any, change: bool) -> None:
        obj.save()
        if request.user.has_perm("sotto_app.add_case") and (cases := form.cleaned_data["file"]):
            added = add_cases(obj, cases)
            repeats = f" Already in the set: {len(cases) - added:,}." * (added < len(cases))
            messages.success(request, f"Cases imported: {added:,}.{repeats}")

    def response_post_save_add(self, request: HttpRequest, obj: TestSet) -> HttpResponse:
        return redirect("admin:sotto_app_testset_change", obj.pk)

    response_post_save_change = response_post_save_add
