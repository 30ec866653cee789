"""`sotto config`, which writes the set-up to a file and applies such a file."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.core.management import BaseCommand, CommandError, call_command

from sotto_app.core.codec import make_printable
from sotto_app.services.operations.config_file import (
    ConfigError,
    apply_config,
    export_config,
    read_file,
)
from sotto_app.services.operations.litellm_config import convert_model_list


class Command(BaseCommand):
    help = "Export the set-up as YAML, or apply such a file or a LiteLLM configuration."
    requires_system_checks: list[str] = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        export = actions.add_parser("export", help="write the set-up, without its secrets")
        export.add_argument("file", type=Path, help="or - for standard output")
        apply = actions.add_parser("apply", help="make all of a file's changes, or none")
        apply.add_argument("file", type=Path)
        apply.add_argument(
            "--check", action="store_true", help="change nothing; exit 1 if it would"
        )

    def handle(self, *args: Any, action: str, file: Path, **options: Any) -> None:
        call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
        try:
            if action == "export":
                self._export(file)
            else:
                self._apply(file, options["check"])
        except ConfigError as error:
            message = make_printable(f"{file}: {error} Nothing was changed.")
            raise CommandError(message, returncode=2) from None
        except OSError as error:
            raise CommandError(error, returncode=2) from None

    def _export(self, file: Path) -> None:
        text, variables = export_config()
        if str(file) == "-":
            self.stdout.write(text)
        else:
            file.write_text(text, encoding="utf-8")
        if variables:
            self.stderr.write(f"Its secrets are read from {', '.join(variables)}.", style_func=str)

    def _apply(self, file: Path, check: bool) -> None:
        document, notes = read_file(file), list[str]()
        if "model_list" in document:
            document, notes = convert_model_list(document)
        report = apply_config(document, check)
        for line in report.changes:
            self.stdout.write(make_printable(line))
        for line in notes + report.notes:
            self.stderr.write(make_printable(line), style_func=str)
        if not report.changes:
            self.stdout.write("Nothing to change.")
        elif check:
            raise CommandError("The installation differs from the file. Nothing was changed.")
        else:
            self.stdout.write(f"Changes made: {len(report.changes)}.")
