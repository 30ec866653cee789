"""An installation's set-up as a YAML file: exporting it, and applying it in one transaction."""

import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import yaml
from django.core.exceptions import ValidationError
from django.db import models, transaction

from sotto_app.core.messages import Json
from sotto_app.models import (
    Judge,
    McpServer,
    Model,
    ProviderGroup,
    Route,
    Skill,
    SkillSource,
    Team,
    Tool,
    Upstream,
)
from sotto_app.models.fields import (
    UnreadableSecret,
    decrypt_secret,
    describe_validation_error,
    validate_upstream_key,
)
from sotto_app.models.tools import Endpoint, clean_secret_headers
from sotto_app.services.skills.sources import save_source
from sotto_app.services.tools.registry import list_kind_choices
from sotto_app.tools.redaction import find_named_secrets

HEADING = "# Sotto's set-up, for `sotto config apply`. ${NAME} is an environment variable.\n"
ROUTE_FIELDS = ("upstream", "upstream_model", "weight", "fallback")
SOURCE_FIELDS = ("kind", "server", "source_name")  # They say where a tool is defined.
_REFERENCE = re.compile(r"\$\{([A-Za-z_]\w*)\}")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class ConfigError(Exception):
    """The message names the place and the fault, and quotes no secret."""


@dataclass(frozen=True, slots=True)
class Section:
    """One kind of row. Its editable fields are in the file, so a new field needs no change here."""

    model: Any
    prefix: str = ""  # of its secrets' variables
    secrets: tuple[str, ...] = ()
    extra: tuple[str, ...] = ()

    @property
    def fields(self) -> list[Any]:
        meta = self.model._meta
        known = (each for each in (*meta.concrete_fields, *meta.many_to_many) if each.editable)
        chosen = [each for each in known if each.name not in ("id", "name", "members")]
        return [*map(meta.get_field, self.extra), *chosen]


# Each section refers only to those before it.
SECTIONS = {
    "upstreams": Section(Upstream, "UPSTREAM", ("api_key",)),
    "mcp_servers": Section(McpServer, "MCP", ("headers",)),
    "tools": Section(Tool, "TOOL", ("headers",), (*SOURCE_FIELDS, "withdrawn")),
    "models": Section(Model),
    "teams": Section(Team),
    "sign_on_groups": Section(ProviderGroup),
    "judges": Section(Judge),
    "skill_sources": Section(SkillSource, "SOURCE", ("token", "webhook_secret")),
}


# YAML


class _Loader(yaml.SafeLoader):
    """Reads values as YAML 1.2 does, so `off` stays a word, and refuses a repeated key."""

    yaml_implicit_resolvers: dict[Any, Any] = {}

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, "a name is repeated", key.start_mark)
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"  # A model may be called 4.10.
        return node


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


for _tag, _pattern in {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?",
    "merge": "<<",
}.items():
    for _side in (_Loader, _Dumper):
        _side.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)


def read_file(path: Path) -> Json:
    try:
        with path.open("rb") as file:
            document = yaml.load(file, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"Line {line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError):
        raise ConfigError("The file is not YAML text. Save it as UTF-8.") from None
    if not isinstance(document, dict) or not document:
        raise ConfigError(f"The file needs a section such as {', '.join(SECTIONS)} or model_list.")
    return document


# Exporting


def export_config() -> tuple[str, list[str]]:
    """Return the file's text, and the environment variables that it refers to."""
    variables: list[str] = []
    document = {}
    for title, section in SECTIONS.items():
        rows = sorted(section.model.objects.all(), key=lambda row: row.name)
        if rows or title in ("upstreams", "models"):
            document[title] = {row.name: _export_row(section, row, variables) for row in rows}
    text = yaml.dump(document, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=100)
    return HEADING + text, variables


def _export_row(section: Section, row: Any, variables: list[str]) -> Json:
    def refer(part: str) -> str:
        name = re.sub(r"\W", "_", f"{section.prefix}_{row.name}_{part}").upper()
        while name in variables:
            name += "_2"
        variables.append(name)
        return f"${{{name}}}"

    entry = _describe_fields(row, section.fields)
    if find_named_secrets(dict(parse_qsl(urlsplit(entry.get("url", "")).query))):
        entry["url"] = refer("url")
    for name in section.secrets:
        if name == "headers" and row.header_names:
            entry[name] = {header: refer(header) for header in row.header_names}
        elif getattr(row, f"sealed_{name}"):
            entry[name] = refer(name)
    if isinstance(row, Model) and (routes := _describe_routes(row.routes.all())):
        entry = {"routes": routes, **entry}
    return entry


def _describe_fields(row: Any, fields: Collection[Any]) -> Json:
    """Return the values that differ from their defaults, with other rows given by name."""
    entry = {}
    for each in fields:
        value = getattr(row, each.name)
        if each.many_to_many:
            value = sorted(value.values_list("name", flat=True)) or None
        elif each.is_relation and value:
            value = value.name
        if value is not None and value != each.get_default():
            entry[each.name] = value
    return entry


def _describe_routes(routes: Any) -> list[Json]:
    fields = [Route._meta.get_field(name) for name in ROUTE_FIELDS]
    return [_describe_fields(route, fields) for route in routes]


# Applying


@dataclass(slots=True)
class Report:
    changes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@transaction.atomic
def apply_config(document: Json, check: bool = False) -> Report:
    """Make each entry as the file has it, or raise ConfigError and change nothing."""
    report = Report()
    _check_names(document, SECTIONS)
    for title, section in SECTIONS.items():
        with _locate(title):
            entries = require_mapping(document.get(title))
        for name, entry in entries.items():
            with _locate(f"{title}: {name}"):
                change = _Change(section, name, require_mapping(entry))
                change.apply(skills_may_follow=bool(document.get("skill_sources")))
            report.notes += [f"{title}: {name}: {note}" for note in change.notes]
            if change.is_new:
                report.changes.append(f"add {title}: {name}")
            elif change.details:
                report.changes.append(f"change {title}: {name} ({'; '.join(change.details)})")
    transaction.set_rollback(check)
    return report


class _Change:
    """Brings one row into line with its entry, and records what that changes."""

    def __init__(self, section: Section, name: str, entry: Json) -> None:
        self._section, self._entry = section, entry
        self.details: list[str] = []
        self.notes: list[str] = []
        section.model._meta.get_field("name").clean(name, None)
        self._row = section.model.objects.filter(name=name).first() or section.model(name=name)
        self.is_new = self._row.pk is None

    def apply(self, skills_may_follow: bool) -> None:
        row, section = self._row, self._section
        routes = ["routes"] if isinstance(row, Model) else []
        _check_names(self._entry, [*(f.name for f in section.fields), *section.secrets, *routes])
        values = _read_values([f for f in section.fields if not f.many_to_many], self._entry)
        if "url" in values:
            values["url"] = _resolve(values["url"], row.url or None)
        unchecked = []
        if isinstance(row, Tool):
            self._check_tool(values)
            unchecked = ["server"] + (["url"] if values["kind"] != "http" else [])
        elif isinstance(row, McpServer) and not values["url"]:  # It stands for a command.
            unchecked = ["url"]
        self._set_secrets(values.get("base_url") or values.get("url", ""))
        for name, value in values.items():
            self._note(name, getattr(row, name), value)
            setattr(row, name, value)
        row.clean_fields([f.name for f in row._meta.fields if not f.editable] + unchecked)
        if isinstance(row, SkillSource) and (self.is_new or self.details):
            save_source(row)
        elif self.is_new or self.details:
            row.save()
        self._set_links(skills_may_follow)
        if routes:
            self._set_routes()

    def _note(self, name: str, old: object, new: object) -> bool:
        if old != new and (name == "url" or len(f"{old}{new}") > 160):  # A URL may be a secret.
            self.details.append(name)
        elif old != new:
            shown = [json.dumps(each, ensure_ascii=False, default=str) for each in (old, new)]
            self.details.append(f"{name}: {' -> '.join(shown)}")
        return old != new

    def _check_tool(self, values: Json) -> None:
        """Keep a tool with its source, which also has the last word on its definition."""
        source = {name: values[name] for name in SOURCE_FIELDS}
        kinds = dict(list_kind_choices())
        if source["kind"] not in kinds:
            raise ConfigError(f"kind: Choose one of {', '.join(kinds)}.")
        if not self.is_new and any(getattr(self._row, name) != source[name] for name in source):
            raise ConfigError("A tool from another source has this name. Rename one of them.")
        if source["kind"] == "http":
            return
        if not self.is_new:
            for name in ("description", "parameters", "withdrawn"):
                del values[name]
        elif twin := Tool.objects.filter(**source).first():
            raise ConfigError(f"This tool is called '{twin}' here. Use the same name.")

    def _set_secrets(self, url: str) -> None:
        row, changed = self._row, {}
        for name in self._section.secrets:
            stored = _read_secret(row, name)
            with _locate(name):
                if name in self._entry:
                    given = _resolve_secret(name, self._entry[name], stored)
                    if given != stored:
                        self.details.append(name)
                    # A saved secret follows a new URL only if the operator supplies it again.
                    if given != stored or _is_supplied(self._entry[name]):
                        changed[name] = given
        if isinstance(row, Upstream):
            validate_upstream_key(changed.get("api_key", ""))
            if self.details or url != row.base_url:
                row.set_api_key(changed.get("api_key"), url)
        elif isinstance(row, SkillSource):
            row.set_secrets(url, changed.get("token"), changed.get("webhook_secret"))
        elif isinstance(row, Endpoint) and "headers" not in changed:
            row.check_headers_destination(url)
        elif isinstance(row, Endpoint) and self.details:
            row.set_headers(clean_secret_headers(list(changed["headers"].items())))

    def _set_links(self, skills_may_follow: bool) -> None:
        for each in (each for each in self._section.fields if each.many_to_many):
            names = self._entry.get(each.name) or []
            if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
                raise ConfigError(f"{each.name}: Give a list of names, such as [a, b].")
            rows = list(each.related_model.objects.filter(name__in=names))
            found = sorted(row.name for row in rows)
            if missing := ", ".join(sorted(set(names) - set(found))):
                if each.related_model is not Skill or not skills_may_follow:
                    raise ConfigError(
                        f"{each.name}: There is no {missing}. Add or import it first."
                    )
                self.notes.append(f"There is no skill {missing}. Sync skills, and apply again.")
            linked = getattr(self._row, each.name)
            if self._note(each.name, sorted(linked.values_list("name", flat=True)), found):
                linked.set(rows)

    def _set_routes(self) -> None:
        entries = self._entry.get("routes") or []
        if not isinstance(entries, list):
            raise ConfigError("routes: Give a list, with a dash before each route.")
        routes = []
        for number, entry in enumerate(entries, 1):
            with _locate(f"route {number}"):
                _check_names(require_mapping(entry), ROUTE_FIELDS)
                fields = [Route._meta.get_field(name) for name in ROUTE_FIELDS]
                routes.append(Route(model=self._row, **_read_values(fields, entry or {})))
                routes[-1].clean_fields()
        routes.sort(key=lambda route: route.fallback)
        if self._note("routes", _describe_routes(self._row.routes.all()), _describe_routes(routes)):
            self._row.routes.all().delete()
            for route in routes:
                route.save()


def _read_values(fields: Collection[Any], entry: Json) -> Json:
    values = {}
    for each in fields:
        with _locate(each.name):
            given = entry.get(each.name)
            values[each.name] = each.get_default() if given is None else _read_value(each, given)
    return values


def _read_value(field: Any, given: Any) -> Any:
    """Convert a value for a field. Django alone would take 2.5 for 2, and true for 1 or "True"."""
    if isinstance(field, models.BooleanField):
        if (value := _BOOLEANS.get(str(given).lower())) is None:
            raise ConfigError("Write true or false.")
        return value
    if isinstance(field, models.IntegerField | models.FloatField):
        return field.to_python(str(given))
    if field.is_relation or isinstance(field, models.CharField | models.TextField):
        if not isinstance(given, str) or re.search("[\0\ud800-\udfff]", given):
            raise ConfigError("Write text. If it looks like a number or a list, put it in quotes.")
        if not field.is_relation:
            return given
        if row := field.related_model.objects.filter(name=given).first():
            return row
        raise ConfigError(f"There is no {field.related_model._meta.verbose_name} '{given}'.")
    if type(given) is not type(default := field.get_default()):
        raise ConfigError("Give a list." if default == [] else "Give names with values.")
    return given


def _read_secret(row: Any, name: str) -> Any:
    """Return a stored secret, or None if no SECRET_KEY opens it."""
    with suppress(UnreadableSecret):
        if name == "headers":
            return row.read_headers()
        return decrypt_secret(getattr(row, f"sealed_{name}"))
    return None


def _resolve_secret(name: str, given: Any, stored: Any) -> Any:
    if name != "headers":
        return _resolve("" if given is None else given, stored or None)
    headers = require_mapping(given).items()
    return {header: _resolve(value, (stored or {}).get(header)) for header, value in headers}


def _resolve(text: object, stored: str | None) -> str:
    """Return the text with its variables' values. If a variable is unset, keep what is stored."""
    if not isinstance(text, str):
        raise ConfigError("Write text, such as ${NAME} for an environment variable.")
    if unset := _list_unset(text):
        if stored is None:
            raise ConfigError(f"The environment variable {unset[0]} is not set.")
        return stored
    return _REFERENCE.sub(lambda match: os.environ[match[1]], text).strip()


def _list_unset(text: str) -> list[str]:
    return [name for name in _REFERENCE.findall(text) if not os.environ.get(name, "").strip()]


def _is_supplied(given: object) -> bool:
    return not _list_unset(str(given))


def require_mapping(value: object) -> Json:
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise ConfigError("Give names with values, each as `name: value` and without a dash.")
    return value


def _check_names(entry: Json, known: Collection[str]) -> None:
    for name in entry:
        if name not in known:
            [nearest] = get_close_matches(name[:50].lower(), list(known), n=1, cutoff=0)
            raise ConfigError(f"'{name[:50]}' is unknown; the nearest is '{nearest}'.")


@contextmanager
def _locate(place: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        has_fields = hasattr(error, "error_dict")
        fault = describe_validation_error(error) if has_fields else " ".join(error.messages)
        raise ConfigError(f"{place}: {fault}") from None
    except ConfigError as error:
        raise ConfigError(f"{place}: {error}") from None
