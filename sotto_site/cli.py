"""The `sotto` command, which is Django's `manage.py` under another name."""

import io
import os
import sys

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.management import execute_from_command_line

WITH_MODELS = ("sotto_app.apps.SottoConfig", "django.contrib.auth", "django.contrib.contenttypes")


def main() -> None:
    os.environ["DJANGO_SETTINGS_MODULE"] = "sotto_site.settings"
    try:
        settings.INSTALLED_APPS  # noqa: B018  Reading one setting loads and checks them all.
    except ImproperlyConfigured as error:
        sys.exit(f"sotto: {error}")
    if sys.argv[1:2] == ["worker"]:  # It serves no pages, which would be a sixth of its memory.
        settings.INSTALLED_APPS = [app for app in settings.INSTALLED_APPS if app in WITH_MODELS]
    if isinstance(sys.stdout, io.TextIOWrapper):  # One odd letter must not cost a whole report.
        sys.stdout.reconfigure(errors="backslashreplace")
    execute_from_command_line(["sotto", *sys.argv[1:]])
