"""The ready-made groups. One that exists is left as its administrators have made it."""

from typing import Any

from django.apps import AppConfig
from django.contrib.auth.management import create_permissions
from django.contrib.auth.models import Group, Permission

ALL = ("view", "add", "change", "delete")
PROVING = {"testset": ALL, "case": ALL, "evaluation": ALL}

# Adding a run is trying one, in the playground or as a fork. Changing one is approving or
# cancelling it. No group manages users, since that would let its members grant themselves the rest.
GROUPS: dict[str, dict[str, tuple[str, ...]]] = {
    "Skill author": {"skill": ALL, "run": ("add",), **PROVING},
    "Reviewer": {
        "run": ("view", "add", "change"),
        "rating": ("add",),
        "tally": ("view",),
        **PROVING,
    },
    "Operator": dict.fromkeys(
        ("upstream", "model", "route", "apikey", "tool", "mcpserver", "memory", "tally"), ALL
    ),
}


def create_groups(app_config: AppConfig, **details: Any) -> None:
    """Runs after every `migrate`."""
    create_permissions(app_config, **details)  # Django's own receiver comes after this one.
    permissions = Permission.objects.filter(content_type__app_label=app_config.label)
    for name, models in GROUPS.items():
        group, is_new = Group.objects.get_or_create(name=name)
        if is_new:
            names = [f"{action}_{model}" for model, actions in models.items() for action in actions]
            group.permissions.set(permissions.filter(codename__in=names))
