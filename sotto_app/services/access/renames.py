"""Keeps the grants of keys and teams, and the filters of judges, when something is renamed."""

from typing import Any

from sotto_app.models import ApiKey, Judge, Model, Skill, Team, Tool
from sotto_app.services.access.keys import matches
from sotto_app.services.platform.cache import invalidate

GRANTS: dict[type, list[tuple[Any, str]]] = {
    Model: [(ApiKey, "allowed_models"), (Team, "allowed_models")],
    Tool: [(ApiKey, "allowed_tools")],
}
JUDGE_FILTERS: dict[type, str] = {Model: "only_models", ApiKey: "only_keys", Skill: "only_skills"}


def _find_old_name(row: Any) -> str | None:
    """Return the stored name of a row that is about to be saved under another."""
    stored = type(row).objects.filter(pk=row.pk).exclude(name=row.name)
    return stored.values_list("name", flat=True).first()


def update_grants(sender: Any, instance: Model | Tool, raw: bool, **details: Any) -> None:
    """Receive `pre_save`, and grant the new name wherever the old name was granted."""
    if raw or not (old := _find_old_name(instance)):
        return
    for holders, field in GRANTS[sender]:
        for holder in holders.objects.all():
            before = getattr(holder, field)
            if matches(before, old):
                kept = [each for each in before if each != old]
                if not matches(kept, instance.name):
                    kept.append(instance.name)
                setattr(holder, field, kept)
                holder.save(update_fields=[field])


def update_judges(sender: Any, instance: Model | ApiKey | Skill, raw: bool, **details: Any) -> None:
    """Receive `pre_save`, and give the new name to the judges that had the old one."""
    if raw or not (old := _find_old_name(instance)):
        return
    field, judges = JUDGE_FILTERS[sender], Judge.objects.all()
    if sender is Model:  # It is the same model, so no new version begins.
        judges.filter(model=old).update(model=instance.name)
        invalidate(Judge.cache_topic)
    elif team_id := getattr(instance, "team_id", None):
        judges = judges.filter(team=team_id)
    is_shared = sender.objects.filter(name=old).exclude(pk=instance.pk).exists()
    for judge in judges:
        if old in (names := getattr(judge, field)):
            kept = [name for name in names if name != old or is_shared]
            setattr(judge, field, [*kept, instance.name])
            judge.save(update_fields=[field])
