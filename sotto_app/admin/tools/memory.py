"""The one page on which memory is turned on and given to models."""

from functools import partial
from typing import Any

from django import forms
from django.conf import settings
from django.contrib import admin, messages
from django.db import transaction
from django.db.models import Count, QuerySet
from django.http import HttpRequest, HttpResponse
from unfold import widgets
from unfold.admin import ModelAdmin

from sotto_app.admin.tools.forms import several_of
from sotto_app.models import Memory, Model, Tool
from sotto_app.models.fields import seal
from sotto_app.services.tools.health import check_memory
from sotto_app.services.tools.registration import register_memory
from sotto_app.tools.stigmem.specs import SPECS


def _memory_tools() -> QuerySet[Tool]:
    return Tool.objects.filter(kind=Tool.Kind.MEMORY)


class MemoryForm(forms.ModelForm):
    api_key = forms.RegexField(
        r"\A[!-~]+\Z",
        label="API key",
        strip=True,
        required=False,
        widget=widgets.UnfoldAdminPasswordWidget({"autocomplete": "new-password"}),
        help_text="For a node that requires one. It is stored encrypted, and never shown again.",
    )
    remove_api_key = forms.BooleanField(
        label="Remove the saved key", required=False, widget=widgets.UnfoldBooleanSwitchWidget
    )
    models = several_of(Model.objects.all(), "These get all five tools in every request.")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        counted = Model.objects.filter(tools__kind=Tool.Kind.MEMORY).annotate(held=Count("tools"))
        self.initial["models"] = list(counted.filter(held=len(SPECS)))

    def clean(self) -> None:
        given, saved = self.cleaned_data, self.instance
        if "url" not in given or "api_key" not in given:
            return
        if given["api_key"] or given["remove_api_key"] or not given["url"]:
            saved.sealed_api_key = seal(given["api_key"])
        elif saved.sealed_api_key and given["url"] != saved.url:
            message = "The saved key is not sent to a new URL. Enter it again, or remove it."
            self.add_error("api_key", message)

    def attach_tools(self) -> None:
        """A model that was given only some of the tools keeps them."""
        tools, chosen = list(_memory_tools()), self.cleaned_data["models"]
        for model in set(self.initial["models"]).difference(chosen):
            model.tools.remove(*tools)
        for model in chosen:
            model.tools.add(*tools)


@admin.register(Memory)
class MemoryAdmin(ModelAdmin):
    form = MemoryForm
    change_form_before_template = "sotto/tools/memory_head.html"

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Memory | None = None) -> bool:
        return False

    def get_object(self, request: HttpRequest, *args: Any) -> Memory:
        return Memory.objects.first() or Memory(pk=1)

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        return self.change_view(request, "1")

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        context |= {
            "title": "Memory",
            "show_save_and_continue": False,
            "from_settings": bool(settings.STIGMEM_URL),
            "tools": _memory_tools().filter(withdrawn=False),
        }
        return super().render_change_form(request, context, *args, **kwargs)

    def get_fields(self, request: HttpRequest, obj: Any = None) -> list[str]:
        if not self.has_change_permission(request):
            return [] if settings.STIGMEM_URL else ["url", "source_entity"]
        if settings.STIGMEM_URL:
            return ["models"]
        removal = ["remove_api_key"] if obj.sealed_api_key else []
        return ["url", "api_key", *removal, "source_entity", "models"]

    def save_model(self, request: HttpRequest, obj: Memory, form: Any, change: bool) -> None:
        obj.save()
        register_memory()
        form.attach_tools()
        if Memory.is_on():
            transaction.on_commit(partial(_report_health, request, obj))


def _report_health(request: HttpRequest, memory: Memory) -> None:
    check = check_memory(memory)
    messages.add_message(request, messages.SUCCESS if check.ok else messages.ERROR, check.detail)
