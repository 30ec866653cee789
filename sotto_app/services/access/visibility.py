"""What a caller may read. Every read of a team's things, in the API and the admin, passes here."""

from dataclasses import replace
from typing import Any, TypeVar

from django.db.models import Model, Q, QuerySet

from sotto_app.models import ApiKey, Run, Skill, Tally, Team
from sotto_app.services.access.keys import Caller, Teams

M = TypeVar("M", bound=Model)

# A row with no `team` of its own belongs to the team of the first of these that it has.
PARENTS = ("run", "key", "test_set", "evaluation", "skill", "judge")


def build_caller(user: Any) -> Caller:
    """Return a person as a caller. Someone in no team works with the things of no team."""
    joined = tuple(user.teams.values_list("pk", flat=True))
    caller = Caller(team_id=next(iter(joined), None), user_id=user.pk)
    if user.has_perm("sotto_app.view_all_teams") or not Team.objects.exists():
        return caller
    return replace(caller, teams=joined or (None,))


def visible_to(queryset: QuerySet[M], caller: Caller) -> QuerySet[M]:
    """Narrow rows to those that the caller may read.

    An administrator's key reads all, an ordinary key its own runs, and a person their teams' rows.
    """
    if caller.is_admin:
        return queryset
    if caller.key_id is not None:
        key = "key" if hasattr(queryset.model, "key") else "run__key"
        return queryset.filter(**{key: caller.key_id})
    if not caller.teams:
        return queryset
    return queryset.filter(_match_teams(queryset.model, caller.teams))


def works_in(caller: Caller, team_id: int | None) -> bool:
    """Return whether a person's roles reach a team, or with None the things of no team."""
    return not caller.teams or team_id in caller.teams


def get_team_id(run: Run) -> int | None:
    return run.key.team_id if run.key else run.team_id


def _match_teams(model: type[Model], teams: Teams, path: str = "") -> Q:
    def match(field: str) -> Q:
        if teams == (None,):
            return Q(**{f"{field}__isnull": True})
        return Q(**{f"{field}__in": teams})

    if model is Team:
        return match(f"{path}id")
    if model is Tally:
        return Q(team_id__in=[team or 0 for team in teams])
    if model is Skill:
        return match(f"{path}team") | Q(**{f"{path}team": None})
    if model is Run:
        keyed = Q(**{f"{path}key__in": ApiKey.objects.filter(match("team"))})
        return keyed | (Q(**{f"{path}key": None}) & match(f"{path}team"))
    links: dict[str, Any] = {field.name: field.related_model for field in model._meta.fields}
    if links.get("team"):
        return match(f"{path}team")
    for name in PARENTS:
        if links.get(name):
            return _match_teams(links[name], teams, f"{path}{name}__")
    raise TypeError(f"{model.__name__} belongs to no team.")
