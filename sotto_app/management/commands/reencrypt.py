"""`sotto reencrypt`, which lets an earlier `SECRET_KEY` be dropped."""

from typing import Any

from django.apps import apps
from django.core.management import BaseCommand, CommandError
from django.db import models, transaction

from sotto_app.models import FormSubmission
from sotto_app.models.fields import UnreadableSecret, decrypt_secret, encrypt_secret


class Command(BaseCommand):
    help = "Encrypt stored secrets under SECRET_KEY, so that SECRET_KEY_FALLBACKS can be unset."
    requires_system_checks: list[str] = []

    def handle(self, *args: Any, **options: Any) -> None:
        count, unreadable = _reencrypt_all()
        self.stdout.write(f"Secrets now encrypted under SECRET_KEY: {count}.")
        if unreadable:
            raise CommandError(
                f"No key opens the secret of {', '.join(unreadable)}. "
                "Add the earlier key to SECRET_KEY_FALLBACKS, or enter the secret again."
            )


def _reencrypt_all() -> tuple[int, list[str]]:
    """Encrypt every secret again. Return their number, and the rows that no key can decrypt."""
    count, unreadable = 0, []
    for model in apps.get_app_config("sotto_app").get_models():
        if model is FormSubmission:  # Its key comes from the form, not from SECRET_KEY.
            continue
        for name in (
            field.name for field in model._meta.fields if field.name.startswith("sealed_")
        ):
            rows = model._base_manager.filter(**{f"{name}__gt": ""})
            for pk in list(rows.values_list("pk", flat=True)):
                try:
                    count += _reencrypt(model, pk, name)
                except UnreadableSecret:
                    unreadable.append(f"{model._meta.verbose_name} {pk}")
    return count, unreadable


@transaction.atomic
def _reencrypt(model: type[models.Model], pk: object, name: str) -> bool:
    row = model._base_manager.select_for_update().filter(pk=pk, **{f"{name}__gt": ""}).first()
    if row:
        setattr(row, name, encrypt_secret(decrypt_secret(getattr(row, name))))
        row.save(update_fields=[name])
    return bool(row)
