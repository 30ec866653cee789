import sys
from argparse import ArgumentParser
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from django.core.management import BaseCommand, CommandError

from sotto_app.services.review import exports
from sotto_app.services.review.filters import FilterForm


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
                flag, dest=f"filter_{name}", metavar="X", help=field.help_text or field.label
            )

    def handle(self, *args: Any, action: str, **options: Any) -> None:
        getattr(self, f"_{action}")(**options)

    def _export(
        self, file: Path | None, output: Path | None, format: str | None, **options: Any
    ) -> None:
        form = FilterForm({name: options[f"filter_{name}"] for name in FilterForm.base_fields})
        if not form.is_valid():
            raise CommandError(form.problems())
        file = file or output
        format = format or ("csv" if file and file.suffix.lower() == ".csv" else "jsonl")
        try:
            _write(exports.export(form.filters(), exports.FORMATS[format]), file)
        except BrokenPipeError:
            pass  # The reader, such as `head`, has had enough.
        except OSError as error:
            raise CommandError(f"Cannot write {file or 'the export'}: {error.strerror}.") from None


def _write(chunks: Iterable[bytes], file: Path | None) -> None:
    with file.open("wb") if file else open(sys.stdout.fileno(), "wb", closefd=False) as output:
        output.writelines(chunks)
