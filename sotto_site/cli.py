"""The `sotto` command, which is Django's `manage.py` under another name."""

import os
import sys

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.management import execute_from_command_line


def main() -> None:
    os.environ["DJANGO_SETTINGS_MODULE"] = "sotto_site.settings"
    try:
        settings.INSTALLED_APPS  # noqa: B018  Reading one setting loads and checks them all.
    except ImproperlyConfigured as error:
        sys.exit(f"sotto: {error}")
    execute_from_command_line(["sotto", *sys.argv[1:]])
