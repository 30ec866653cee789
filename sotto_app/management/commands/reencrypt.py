from typing import Any

from django.core.management import BaseCommand, CommandError

from sotto_app.services.operations.rotation import reseal_all


class Command(BaseCommand):
    help = "Encrypt stored secrets under SECRET_KEY, so that SECRET_KEY_FALLBACKS can be unset."
    requires_system_checks: list[str] = []

    def handle(self, *args: Any, **options: Any) -> None:
        count, unreadable = reseal_all()
        self.stdout.write(f"Secrets now encrypted under SECRET_KEY: {count}.")
        if unreadable:
            raise CommandError(
                f"No key opens the secret of {', '.join(unreadable)}. "
                "Add the earlier key to SECRET_KEY_FALLBACKS, or enter the secret again."
            )
