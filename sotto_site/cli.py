"""The `sotto` command, which is Django's `manage.py` under another name."""

import io
import os
import resource
import sys
from contextlib import suppress

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.management import execute_from_command_line
from django.db import DatabaseError, IntegrityError

from sotto_app import __version__

OPEN_FILES = 65_536
WITH_MODELS = ("sotto_app.apps.SottoConfig", "django.contrib.auth", "django.contrib.contenttypes")


def main() -> None:
    if sys.argv[1:] in (["--version"], ["version"]):  # Django would print its own.
        print(__version__)
        return
    os.environ["DJANGO_SETTINGS_MODULE"] = "sotto_site.settings"
    if isinstance(sys.stdout, io.TextIOWrapper):  # One odd letter must not cost a whole report.
        sys.stdout.reconfigure(errors="backslashreplace")
    raise_open_file_limit()
    try:
        settings.INSTALLED_APPS  # noqa: B018  Reading one setting loads and checks them all.
        if sys.argv[1:2] == ["worker"]:
            drop_page_apps()
        execute_from_command_line(["sotto", *sys.argv[1:]])
    except ImproperlyConfigured as error:
        sys.exit(f"sotto: {error}")
    except DatabaseError as error:
        if "--traceback" in sys.argv or isinstance(error, IntegrityError):
            raise
        sys.exit(f"sotto: {_explain_database_error(error)}")


def _explain_database_error(error: DatabaseError) -> str:
    reason = str(error).partition("\n")[0].rstrip(".")
    if "no such table" in reason or (reason.startswith("relation") and "not exist" in reason):
        return "The database is not set up. Run `sotto serve` or `sotto migrate` first."
    setting = "DATABASE_URL" if settings.DATABASE_URL else "SOTTO_DATA_DIR"
    return f"The database at {setting} cannot be used: {reason}."


def drop_page_apps() -> None:
    """Leave out the apps that only serve pages, which would be a sixth of a worker's memory."""
    settings.INSTALLED_APPS = [app for app in settings.INSTALLED_APPS if app in WITH_MODELS]


def raise_open_file_limit() -> None:
    """Raise the limit on open files, often 256 or 1,024, since each waiting run holds a socket."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
