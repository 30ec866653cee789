"""What there is to choose from when trying something."""

from collections.abc import Sequence

from sotto_app.core.equipment import SkillUse
from sotto_app.models import Run, Skill, SkillVersion
from sotto_app.services.gateway.routing import catalog
from sotto_app.services.tools.toolbox import toolbox

RECENT_RUNS = 200


def model_names() -> list[str]:
    """Those that answered lately, the latest first, and then the rest of the admin's."""
    recent = Run.objects.filter(status=Run.Status.COMPLETED).values_list("model", flat=True)
    held = catalog.now().models
    names = dict.fromkeys([*recent[:RECENT_RUNS], *sorted(held)])
    return [name for name in names if name not in held or held[name].ways]


def usual_model() -> str:
    return next(iter(model_names()), "")


def skill_versions() -> list[tuple[str, str]]:
    """Each `name@version` with its label, a skill's oldest first."""
    in_force = set(Skill.objects.values_list("current", flat=True))
    versions = SkillVersion.objects.exclude(skill=None).order_by("name", "number")
    choices = []
    for pk, name, number, is_draft in versions.values_list("pk", "name", "number", "draft"):
        state = " (draft)" if is_draft else " (current)" if pk in in_force else ""
        choices.append((f"{name}@{number}", f"{name}, version {number}{state}"))
    return choices


def newest_versions(used: Sequence[SkillUse]) -> list[str]:
    """These skills as they are now, drafts included. One that was deleted is left out."""
    skills = Skill.objects.filter(name__in=[each.name for each in used])
    numbers = dict(skills.values_list("name", "latest__number"))
    return [f"{each.name}@{numbers[each.name]}" for each in used if each.name in numbers]


def tool_names() -> list[tuple[str, str]]:
    return [(name, name) for name in sorted(toolbox.now().specs)]
