from typing import Any

from django.conf import settings
from django.core.management import BaseCommand

from sotto_app.services.operations.first_start import (
    ADMIN,
    refuse_weak_secrets,
    reset_admin_password,
)


class Command(BaseCommand):
    help = "Set the password of admin to SOTTO_ADMIN_PASSWORD, or to a new one that is printed."
    requires_system_checks: list[str] = []

    def handle(self, *args: Any, **options: Any) -> None:
        refuse_weak_secrets(settings.SOTTO_HOST)
        password = reset_admin_password() or "SOTTO_ADMIN_PASSWORD"
        self.stdout.write(f"The password of {ADMIN} is now {password}")
