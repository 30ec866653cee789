"""Setting teams up, and the page where members see their spending and manage their own keys."""

from datetime import date, timedelta
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.db.models import F, Q, QuerySet, Sum
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.utils import timezone
from django.utils.html import format_html
from django.views.decorators.http import require_POST
from unfold import widgets
from unfold.admin import ModelAdmin

from sotto_app.admin.gateway.keys import NamesField, render_secrets
from sotto_app.admin.pages import Checkboxes, admin_route, get_caller, render_page
from sotto_app.admin.scoping import ScopedAdmin
from sotto_app.models import ApiKey, DailyUsage, Team
from sotto_app.services.access import keys
from sotto_app.services.access.budgets import Payer, load_spending
from sotto_app.services.access.limits import annotate_spending
from sotto_app.services.access.visibility import visible_to


class TeamForm(forms.ModelForm):
    allowed_models = NamesField("gpt-5*", "They bind all its keys. Empty allows all.")


@admin.register(Team)
class TeamAdmin(ScopedAdmin, Checkboxes, ModelAdmin):
    form = TeamForm
    list_display = ("name", "people", "spent")
    search_fields = ("name",)

    def people(self, team: Team) -> int:
        return team.members.count()

    @admin.display(description="Spent this month")
    def spent(self, team: Team) -> str:
        text = f"${load_spending(Payer(team_id=team.pk)):,.2f}"
        if team.monthly_budget is not None:
            text += f" of ${team.monthly_budget:,.2f}"
        page = reverse("team:page", args=[team.pk])
        return format_html('<a class="sotto-link" href="{}">{}</a>', page, text)


class OwnKeyForm(forms.ModelForm):
    """A member's key has no tools, webhook or shared memory, which only an operator grants."""

    class Meta:
        model = ApiKey
        fields = ["name", "monthly_budget"]
        widgets = {
            "name": widgets.UnfoldAdminTextInputWidget,
            "monthly_budget": widgets.UnfoldAdminDecimalFieldWidget,
        }
        help_texts = {"monthly_budget": "US dollars. Optional: the team's budget binds it anyway."}


def _list_teams(request: HttpRequest) -> QuerySet[Team]:
    if request.user.has_perm("sotto_app.view_apikey"):
        return visible_to(Team.objects.all(), get_caller(request))
    return Team.objects.filter(members=request.user.pk)


def show_team(request: HttpRequest, pk: int | None = None) -> HttpResponse:
    """Show a team's spending in a month, and on POST make the member a key."""
    teams, user_id = _list_teams(request), request.user.pk or 0
    team = teams.filter(pk=pk or get_caller(request).team_id or 0).first()
    if team is None:
        raise Http404
    is_member = team.members.filter(pk=user_id).exists()
    form = OwnKeyForm(request.POST or None, instance=ApiKey(team=team, owner_id=user_id))
    if is_member and form.is_valid():
        key = form.instance
        key.secret = keys.issue_secret(key)
        return render_secrets(request, key, back=request.path)
    month = _read_month(request)
    usage: Any = DailyUsage.objects.filter(team=team, day__year=month.year, day__month=month.month)
    sums = {
        "spent": Sum("cost", default=0),
        "own": Sum("cost", filter=Q(key__owner=user_id), default=0),
        "used": Sum("tokens", default=0),
    }
    tables = {
        "Day": usage.values(label=F("day")).annotate(**sums).order_by("-label"),
        "Model": usage.values(label=F("model")).annotate(**sums).order_by("-spent"),
        "Key": usage.values("key", label=F("key__name")).annotate(**sums).order_by("-spent"),
    }
    return render_page(
        request,
        "gateway/team",
        team.name,
        team=team,
        teams=teams,
        form=form if is_member else None,
        own_keys=annotate_spending().filter(team=team, owner=user_id, revoked_at=None),
        month=month,
        earlier=month - timedelta(days=1),
        total=usage.aggregate(**sums),
        tables=tables,
    )


def _read_month(request: HttpRequest) -> date:
    try:
        return max(date.fromisoformat(f"{request.GET.get('month')}-01"), date(2000, 1, 1))
    except ValueError:
        return timezone.now().date().replace(day=1)


@require_POST
def revoke_own_key(request: HttpRequest, pk: int, key_id: int) -> HttpResponse:
    key = get_object_or_404(ApiKey, pk=key_id, team=pk, owner=request.user.pk)
    keys.revoke(key)
    messages.success(request, f"Revoked: {key}.")
    return redirect("team:page", pk)


app_name = "team"
urlpatterns = [
    admin_route("", show_team, "own"),
    admin_route("<int:pk>/", show_team, "page"),
    admin_route("<int:pk>/keys/<int:key_id>/revoke/", revoke_own_key, "revoke"),
]
