from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.core.management import BaseCommand, CommandError, call_command

from sotto_app.models import SkillVersion
from sotto_app.services.skills import importing
from sotto_app.services.skills.editing import Author, Conflict
from sotto_app.services.skills.exporting import UnknownSkills, exported, versions_named
from sotto_app.services.skills.trials import matcher_status, try_request
from sotto_app.skills.bundle import read_path
from sotto_app.skills.export import export_folders, export_zip

MODEL_SECONDS = 600


class Command(BaseCommand):
    help = "Import and export skills, or see which of them a request would fire."
    requires_system_checks: list[str] = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        bring = actions.add_parser("import", help="import a SKILL.md, a folder or a zip")
        bring.add_argument("paths", nargs="+", type=Path, metavar="PATH")
        bring.add_argument("--dry-run", action="store_true", help="only say what would happen")
        write = actions.add_parser("export", help="write one standard folder for each skill")
        write.add_argument("destination", type=Path, help="a folder, or a name ending in .zip")
        write.add_argument("names", nargs="*", metavar="NAME", help="default: every skill")
        write.add_argument("--replace", action="store_true", help="replace what is there")
        match = actions.add_parser("match", help="rank the skills for a request")
        match.add_argument("words", nargs="+", metavar="TEXT")
        match.add_argument("--model", help="leave out the skills that this model cannot have")

    def handle(self, *args: Any, action: str, **options: Any) -> None:
        call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
        try:
            getattr(self, f"_{action}")(**options)
        except (Conflict, UnknownSkills, OSError) as error:
            raise CommandError(error) from None

    def _import(self, paths: list[Path], dry_run: bool, **options: Any) -> None:
        author = Author("the command line", SkillVersion.Source.IMPORT)
        refused = 0
        for path in paths:
            bundle = read_path(path, importing.import_limits())
            report = (
                importing.preview(bundle) if dry_run else importing.import_bundle(bundle, author)
            )
            for change in report.changes:
                fields = f" ({', '.join(change.fields)})" if change.fields else ""
                self.stdout.write(f"{change.action:<10}{change.version.name}{fields}")
            for problem in report.problems:
                self.stderr.write(str(problem))
                refused += problem.refused
            self.stdout.write(f"{path}: {report.summary}{'; nothing was saved' * dry_run}")
        if refused:
            raise CommandError("Not everything could be read. The lines above say why.")

    def _export(self, destination: Path, names: list[str], replace: bool, **options: Any) -> None:
        skills = list(exported(versions_named(names)))
        try:
            if destination.suffix.lower() == ".zip":
                with destination.open("wb" if replace else "xb") as file:
                    file.write(export_zip(skills))
            else:
                export_folders(skills, destination, replace=replace)
        except FileExistsError as error:
            raise CommandError(f"{error} To overwrite it, add --replace.") from None
        self.stdout.write(f"{destination}: {len(skills)} exported")

    def _match(self, words: list[str], model: str | None, **options: Any) -> None:
        self.stderr.write(matcher_status(MODEL_SECONDS).message, style_func=str)
        matches = try_request(" ".join(words), model=model).matches
        for match in matches:
            verdict = "fires" if match.fired else "-"
            self.stdout.write(f"{verdict:<6}{match.score:.2f}  {match.skill.name}: {match.reason}")
        if not any(match.fired for match in matches):
            self.stdout.write("No skill would fire.")
