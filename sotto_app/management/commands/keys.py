from argparse import ArgumentParser
from datetime import UTC, datetime
from typing import Any

from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.core.management import BaseCommand, CommandError, call_command

from sotto_app.models import ApiKey, Team
from sotto_app.models.fields import describe_validation_error
from sotto_app.services.access import keys
from sotto_app.services.access.limits import annotate_spending
from sotto_app.services.runs import webhooks


def parse_date(text: str) -> datetime:
    given = datetime.fromisoformat(text)
    if given.tzinfo:
        return given
    return given.replace(tzinfo=UTC)


def parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _find(model: type[Team | User], **name: str | None) -> Team | User | None:
    [given] = name.values()
    if given is None:
        return None
    if found := model.objects.filter(**name).first():
        return found
    raise CommandError(f"There is no {model._meta.verbose_name} called '{given}'.")


class Command(BaseCommand):
    help = "Create, list and revoke API keys."
    requires_system_checks: list[str] = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        add = actions.add_parser("create", help="make a key and print it, this once").add_argument
        add("name", nargs="?", default="Unnamed key", help="who or what uses it")
        add("--name", dest="named", metavar="NAME", help="the same")
        add("--admin", dest="is_admin", action="store_true", help="an administrator's key")
        add(
            "--expires",
            dest="expires_at",
            type=parse_date,
            metavar="DATE",
            help="such as 2030-01-31",
        )
        patterns: dict[str, Any] = {"type": parse_names, "metavar": "A,B*"}
        add("--models", dest="allowed_models", help="default: all", **patterns)
        add("--tools", dest="allowed_tools", help="'*' grants all; default: none", **patterns)
        add("--team", metavar="NAME", help="the team that it belongs to")
        add("--owner", metavar="USERNAME", help="it works while this person is active")
        add("--requests-per-minute", type=int, metavar="N")
        add("--tokens-per-minute", type=int, metavar="N")
        add("--monthly-budget", type=float, metavar="DOLLARS")
        add("--hide-reasoning", action="store_true", help="send this key no thinking")
        add(
            "--no-skill-matching",
            action="store_false",
            dest="skill_matching",
            help="do not match its requests to skills",
        )
        add("--keep-no-text", action="store_true", help="keep only the figures of its runs")
        add("--mask-personal-data", action="store_true", help="in its stored runs")
        add("--shared-memory", metavar="NAME", help="default: a memory for each end user")
        add("--webhook-url", metavar="URL", help="called when a background run ends")
        actions.add_parser("list", help="show every key, and what it has spent this month")
        revoke = actions.add_parser("revoke", help="revoke a key for good")
        revoke.add_argument("id", type=int, help="as `sotto keys list` shows it")

    def handle(self, *args: Any, action: str, **options: Any) -> None:
        call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
        getattr(self, f"_{action}")(options)

    def _create(self, options: dict[str, Any]) -> None:
        options["team"] = _find(Team, name=options["team"])
        options["owner"] = _find(User, username=options["owner"])
        fields = [field.name for field in ApiKey._meta.concrete_fields if field.editable]
        key = ApiKey(**{name: options[name] for name in fields if options.get(name) is not None})
        key.name = options["named"] or key.name
        try:
            key.clean_fields()
            keys.check_owner(key.team, key.owner)
        except ValidationError as error:
            raise CommandError(describe_validation_error(error)) from None
        if signing := webhooks.issue_webhook_secret(key):
            self.stderr.write(f"Webhooks are signed with {signing}", style_func=str)
        # The secret is alone on standard output, so that $(...) gets it.
        self.stdout.write(keys.issue_secret(key))
        self.stderr.write(f"Key {key.pk} is made. It is shown only this once.", style_func=str)

    def _list(self, options: dict[str, Any]) -> None:
        self.stdout.write(f"{'ID':>4}  {'BEGINS':<14} {'STATUS':<8}{'SPENT':>10}  NAME")
        key: Any
        for key in annotate_spending():
            spent = f"${key.spent_this_month:,.2f}"
            name = f"{key.name} (admin)" if key.is_admin else key.name
            self.stdout.write(f"{key.pk:>4}  {key.prefix:<14} {key.status:<8}{spent:>10}  {name}")

    def _revoke(self, options: dict[str, Any]) -> None:
        key = ApiKey.objects.filter(pk=options["id"]).first()
        if key is None:
            raise CommandError(f"No key has the id {options['id']}. See `sotto keys list`.")
        keys.revoke(key)
        self.stdout.write(f"Key {key.pk} ({key.name}) is revoked.")
