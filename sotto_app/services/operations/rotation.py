"""Encrypting every stored secret again, so that an earlier `SECRET_KEY` can be dropped."""

from django.apps import apps
from django.db import models, transaction

from sotto_app.models.fields import UnreadableSecret, seal, unseal

PREFIX = "sealed_"


def reseal_all() -> tuple[int, list[str]]:
    """How many secrets were encrypted again, and the rows whose secret no key opens."""
    count, unreadable = 0, []
    for model in apps.get_app_config("sotto_app").get_models():
        for name in (field.name for field in model._meta.fields if field.name.startswith(PREFIX)):
            for pk in list(model._base_manager.exclude(**{name: ""}).values_list("pk", flat=True)):
                try:
                    count += _reseal(model, pk, name)
                except UnreadableSecret:
                    unreadable.append(f"{model._meta.verbose_name} {pk}")
    return count, unreadable


@transaction.atomic
def _reseal(model: type[models.Model], pk: object, name: str) -> bool:
    if row := model._base_manager.select_for_update().filter(pk=pk).first():
        setattr(row, name, seal(unseal(getattr(row, name))))
        row.save(update_fields=[name])
    return bool(row)
