"""The built-in roles. Each is one of Django's groups."""

from typing import Any

from django.apps import AppConfig
from django.contrib.auth.management import create_permissions
from django.contrib.auth.models import Group, Permission

from sotto_app.services.access import audit

ALL = ("view", "add", "change", "delete")
EVALUATING = {"testset": ALL, "case": ALL, "evaluation": ALL}

# Adding a run is trying one, in the playground or as a fork. Changing one is approving or
# cancelling it. No role manages users or teams, since its holders could give themselves the rest.
ROLES: dict[str, dict[str, tuple[str, ...]]] = {
    "Reader": dict.fromkeys(("run", "tally", "skill", "judge", *EVALUATING), ("view",)),
    "Skill author": {"skill": ALL, "run": ("add",), "judge": ("view",), **EVALUATING},
    "Reviewer": {
        "run": ("view", "add"),
        "rating": ("add",),
        "tally": ("view",),
        "judge": ALL,
        **EVALUATING,
    },
    "Approver": {"run": ("view", "change")},
    "Operator": dict.fromkeys(
        ("upstream", "model", "route", "apikey", "tool", "mcpserver", "memory", "tally"), ALL
    ),
    "All teams": {"all_teams": ("view",)},
}


@audit.pause()  # After `migrate` to an earlier version, the log's table may not exist.
def create_groups(app_config: AppConfig, **details: Any) -> None:
    """Create the missing groups after each `migrate`. An existing group is left as it is."""
    create_permissions(app_config, **details)  # Django's own receiver comes after this one.
    permissions = Permission.objects.filter(content_type__app_label=app_config.label)
    for name, models in ROLES.items():
        group, is_new = Group.objects.get_or_create(name=name)
        if is_new:
            names = [f"{action}_{model}" for model, actions in models.items() for action in actions]
            group.permissions.set(permissions.filter(codename__in=names))
