import sys
from argparse import ArgumentParser
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.management import BaseCommand, CommandError
from django.template.defaultfilters import pluralize

from sotto_app.management.commands.dumpdata import write_privately
from sotto_app.models import Run
from sotto_app.services.access import audit
from sotto_app.services.access.keys import Caller
from sotto_app.services.operations import restores, retention
from sotto_app.services.platform import database
from sotto_app.services.review import exports, indexing
from sotto_app.services.review.search import FilterForm


class Command(BaseCommand):
    help = "Work with stored runs."
    requires_system_checks: list[str] = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        export = actions.add_parser("export", help="write runs as JSON Lines or CSV, newest first")
        export.add_argument("file", nargs="?", type=Path, help="default: standard output")
        export.add_argument("--output", "-o", type=Path, help="the same as FILE")
        export.add_argument(
            "--format",
            choices=exports.FORMATS,
            help="whole traces, chats for fine-tuning, or a spreadsheet; default: by FILE's ending",
        )
        for name, field in FilterForm.base_fields.items():
            flag = "--search" if name == "q" else f"--{name.replace('_', '-')}"
            export.add_argument(
                flag,
                dest=f"filter_{name}",
                metavar="X",
                help=str(field.help_text or field.label or ""),
            )
        prune = actions.add_parser("prune", help="delete old runs, or those of one end user")
        which = prune.add_mutually_exclusive_group()
        which.add_argument(
            "--days",
            type=float,
            default=settings.SOTTO_RETENTION_DAYS or None,
            help="older than this, unless rated or a test case; default: SOTTO_RETENTION_DAYS",
        )
        which.add_argument("--end-user", metavar="ID", help="all of theirs, and the copies made")
        prune.add_argument("--dry-run", action="store_true", help="only count them")
        actions.add_parser("vacuum", help="rebuild a SQLite database without what was deleted")
        actions.add_parser("reindex", help="add to the search index the runs that it lacks")
        actions.add_parser("restored", help="make unfinished runs ask before any unsafe tool")

    def handle(self, *args: Any, action: str, **options: Any) -> None:
        getattr(self, f"_{action}")(**options)

    def _prune(self, days: float | None, end_user: str | None, dry_run: bool, **_: Any) -> None:
        if end_user is None:
            if days is None or not days >= 0:
                raise CommandError("Say which runs: --days with 0 or more, or --end-user.")
            count = retention.prune(days, dry_run)
        elif dry_run:
            count = retention.find_end_user_runs(end_user).count()
        else:
            count = retention.erase_end_user(end_user, Caller())
            audit.record("erased", "the runs of an end user")
        verb = "Would delete" if dry_run else "Deleted"
        self.stdout.write(f"{verb} {count:,} run{pluralize(count)}.")
        if end_user and not dry_run:
            memory = retention.erase_memory(end_user, Caller())
            if memory.retracted:
                self.stdout.write(f"Memory facts retracted: {memory.retracted:,}.")
            for sentence in memory.not_removed:
                self.stdout.write(f"Not removed: {sentence}")

    def _vacuum(self, **_: Any) -> None:
        indexing.drop_forgotten_words()
        retention.vacuum()
        if not database.truncate_log(retention.LOG_WAIT_SECONDS):
            raise CommandError("Another program is reading the database. Run this again after it.")

    def _restored(self, **_: Any) -> None:
        count = restores.hold_unfinished_runs()
        self.stdout.write(f"{count:,} run{pluralize(count)} will ask before any unsafe tool.")

    def _reindex(self, **_: Any) -> None:
        count = indexing.fill_gaps()
        self.stdout.write(f"Indexed {count:,} run{pluralize(count)}.")

    def _export(
        self, file: Path | None, output: Path | None, format: str | None, **options: Any
    ) -> None:
        form = FilterForm({name: options[f"filter_{name}"] for name in FilterForm.base_fields})
        if not form.is_valid():
            raise CommandError(form.describe_errors())
        file = file or output
        format = format or ("csv" if file and file.suffix.lower() == ".csv" else "jsonl")
        try:
            _write(
                exports.export(Run.objects.all(), form.to_filters(), exports.FORMATS[format]), file
            )
        except BrokenPipeError:
            pass  # The reader, such as `head`, has had enough.
        except OSError as error:
            raise CommandError(f"Cannot write {file or 'the export'}: {error.strerror}.") from None


def _write(chunks: Iterable[bytes], file: Path | None) -> None:
    with (
        write_privately(file),
        open(file or sys.stdout.fileno(), "wb", closefd=bool(file)) as output,
    ):
        output.writelines(chunks)
