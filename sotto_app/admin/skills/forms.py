"""What the skill pages share: the editor's form, the table of differences, and permissions."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from django import forms
from django.conf import settings
from django.contrib.admin.models import CHANGE, LogEntry
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, QueryDict
from django.template.response import TemplateResponse
from unfold import widgets

from sotto_app.admin.pages import get_caller, render_page
from sotto_app.admin.review.fields import get_default_model, make_model_field
from sotto_app.admin.scoping import narrow
from sotto_app.core.messages import Json
from sotto_app.models import ApiKey, Skill, SkillFile, SkillVersion, Team
from sotto_app.services.review.comparison import Piece, diff_sequences, mark_differences
from sotto_app.services.skills.catalog import (
    examine_files,
    hash_files,
    parse_allowed_tools,
    read_file_sizes,
    store_files,
)
from sotto_app.services.skills.editing import Author, Invalid
from sotto_app.services.skills.merging import Merge
from sotto_app.services.tools.registry import tool_registry
from sotto_app.skills.frontmatter import convert_to_json, read_frontmatter
from sotto_app.skills.skill import (
    ReadError,
    check_attachment_path,
    check_path,
    format_size,
    make_printable,
    normalize_path,
)
from sotto_app.skills.skill_file import render_keys

_TOOLS_KEY = "allowed-tools"


def _make_textarea(rows: int, **attributes: str) -> forms.Widget:
    return widgets.UnfoldAdminTextareaWidget({"rows": rows, **attributes})


def _make_input(placeholder: str = "") -> forms.Widget:
    return widgets.UnfoldAdminTextInputWidget({"placeholder": placeholder, "autocomplete": "off"})


def _make_switch(label: str, help_text: str) -> forms.BooleanField:
    widget = widgets.UnfoldBooleanSwitchWidget()
    return forms.BooleanField(label=label, help_text=help_text, widget=widget)


class Items(forms.CharField):
    """A list, one item to a line or with commas between."""

    def __init__(self, *, commas: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self._joiner, self._separator = (", ", "[,;\n\uff0c\u3001]") if commas else ("\n", "\n")

    def prepare_value(self, value: Any) -> Any:
        return self._joiner.join(map(_to_one_line, value)) if isinstance(value, list) else value

    def read(self, text: str, before: list[str]) -> list[str]:
        """Split the text into items. An imported item keeps its line breaks and commas."""
        if text.splitlines() == self.prepare_value(before).splitlines():
            return before
        originals = {_to_one_line(item): item for item in before}
        return [originals.get(_to_one_line(item), item) for item in re.split(self._separator, text)]


class AnswerForm(forms.Form):
    """The model that answers a request with the draft and with the live version."""

    model = make_model_field(initial=get_default_model)


class SkillForm(forms.Form):
    name = forms.CharField(
        max_length=255,
        widget=_make_input("release-notes"),
        help_text="Lowercase letters, digits and hyphens.",
    )
    description = forms.CharField(
        widget=_make_textarea(3),
        help_text="What the skill does, and when to use it. Requests are matched against this.",
    )
    body = forms.CharField(label="Instructions", widget=_make_textarea(16))
    examples = Items(
        widget=_make_textarea(4), help_text="Requests that should fire the skill, one a line."
    )
    counter_examples = Items(
        label="Counter-examples",
        widget=_make_textarea(3),
        help_text="Requests that should not, one a line.",
    )
    keywords = Items(
        commas=True,
        widget=_make_input(),
        help_text="Optional, with commas between. Any one of them fires the skill, "
        "and the description is then no longer matched.",
    )
    enabled = _make_switch("Enabled", "Switch it off to keep the skill from every request.")
    always_on = _make_switch("Always on", "Give it to every request, whatever is asked.")
    by_name_only = _make_switch(
        "By name only", "Fire only when an application asks for it by name."
    )
    only_models = Items(
        commas=True,
        label="Only for these models",
        widget=_make_input("Every model"),
        help_text="With commas between. A * stands for anything, as in gpt-*.",
    )
    only_keys = forms.TypedMultipleChoiceField(
        coerce=int,
        label="Only for these API keys",
        widget=forms.CheckboxSelectMultiple,
        help_text="With none ticked, every key gets the skill.",
    )
    public = _make_switch(
        "Public",
        "Let anyone who can reach this server download the skill and its files, without a key. "
        "A limit to API keys overrules this.",
    )
    tools = forms.MultipleChoiceField(
        widget=forms.CheckboxSelectMultiple,
        help_text="Offered to the model when the skill fires, if the API key may use them.",
    )
    frontmatter = forms.CharField(
        label="Other SKILL.md keys",
        widget=_make_textarea(4, placeholder="license: MIT", spellcheck="false"),
        help_text="YAML, such as license or compatibility. It is kept, and exported again.",
    )
    # Uploads are stored at once and listed here, so that a refused save does not lose them.
    files = forms.JSONField(widget=forms.HiddenInput)  # type: ignore[assignment]
    folder = forms.CharField(label="Put new files in the folder", widget=_make_input("references"))

    def __init__(
        self, base: SkillVersion, data: QueryDict | None = None, uploads: Sequence[Any] = ()
    ) -> None:
        others = {key: value for key, value in base.frontmatter.items() if key != _TOOLS_KEY}
        tools = parse_allowed_tools(base.frontmatter)
        initial = base.content | {"frontmatter": render_keys(others), "tools": tools}
        super().__init__(None if data is None else data.copy(), initial=initial)
        self.base, self._attached, self._uploads = base, base.files, uploads
        self.fields["only_keys"].choices = _list_key_choices(base.only_keys)  # type: ignore[attr-defined]
        posted = [] if data is None else data.getlist("tools")
        self.fields["tools"].choices = _list_tool_choices([*tools, *posted])  # type: ignore[attr-defined]
        for field in self.fields.values():
            field.required = False

    def changes(self) -> dict[str, Any]:
        self.is_valid()
        given = {k: value for k, value in self.cleaned_data.items() if k in SkillVersion.CONTENT}
        for name, field in self.fields.items():
            if name in given and isinstance(field, Items):
                given[name] = field.read(given[name], getattr(self.base, name))
        if "frontmatter" in given:
            given["frontmatter"] = self._add_tools(given["frontmatter"])
        return given

    def _add_tools(self, keys: Json) -> Json:
        """Put the ticked tools in `allowed-tools`, which keeps its spelling if unchanged."""
        tools = [*self.cleaned_data.get("tools", ()), *parse_allowed_tools(keys)]
        keys = {key: value for key, value in keys.items() if key != _TOOLS_KEY}
        if _TOOLS_KEY in self.base.frontmatter and set(tools) == set(self.initial["tools"]):
            return keys | {_TOOLS_KEY: self.base.frontmatter[_TOOLS_KEY]}
        if tools:
            return keys | {_TOOLS_KEY: " ".join(dict.fromkeys(tools))}
        return keys

    def refuse(self, invalid: Invalid) -> None:
        for finding in invalid.findings:
            self.add_error(finding.field, finding.message)

    def attached(self) -> dict[str, SkillFile]:
        return examine_files(self._attached)

    def clean_frontmatter(self) -> Json:
        text = self.cleaned_data["frontmatter"].replace("\r\n", "\n")
        if text == self.initial["frontmatter"].strip():
            return {key: v for key, v in self.base.frontmatter.items() if key != _TOOLS_KEY}
        try:
            keys = read_frontmatter(f"{text}\n", 1)
        except ReadError as error:
            raise forms.ValidationError(f"Line {error.line or 1}: {error}") from None
        if keys.warnings:
            raise forms.ValidationError([f"Line {at}: {text}" for at, text in keys.warnings])
        return convert_to_json(keys.values)

    def clean(self) -> None:
        files = self.cleaned_data.get("files")
        if files is None or not _are_stored(files):
            files = self.base.files
        removed = self.data.getlist("remove")  # type: ignore[attr-defined]
        files = {path: digest for path, digest in files.items() if path not in removed}
        self._attached = files = dict(sorted((files | self._store_uploads(files)).items()))
        self.cleaned_data["files"] = files
        self.data["files"] = json.dumps(files)  # type: ignore[index]

    def _store_uploads(self, kept: dict[str, str]) -> dict[str, str]:
        uploads = self._uploads
        most, limit = settings.SOTTO_MAX_IMPORT_FILES, settings.SOTTO_MAX_IMPORT_BYTES
        sizes = [*read_file_sizes(kept).values(), *(upload.size or 0 for upload in uploads)]
        if uploads and (len(sizes) >= most or sum(sizes) > limit):
            room = f"{format_size(limit)} and {most:,} files"
            self.add_error("files", f"A skill must fit in one import, which takes {room}.")
            return {}
        folder = self.cleaned_data.get("folder", "")
        new = {normalize_path(f"./{folder}/{upload.name}"): upload.read() for upload in uploads}
        for path in list(new):
            if fault := check_attachment_path(path, kept):
                self.add_error("files", f"{make_printable(path)}: {fault}")
                del new[path]
        store_files(new.values())
        return hash_files(new)


def _are_stored(files: object) -> bool:
    if not isinstance(files, dict) or any(map(check_path, files)):
        return False
    if not all(isinstance(digest, str) and digest.isalnum() for digest in files.values()):
        return False
    digests = set(files.values())
    return SkillFile.objects.filter(pk__in=digests).count() == len(digests)


def _list_key_choices(chosen: list[int]) -> list[tuple[int, str]]:
    keys = ApiKey.objects.filter(revoked_at=None) | ApiKey.objects.filter(pk__in=chosen)
    names = dict(narrow(keys).values_list("pk", "name"))
    return [
        *names.items(),
        *((pk, "A deleted key, or another team's") for pk in chosen if pk not in names),
    ]


def _list_tool_choices(chosen: list[str]) -> list[tuple[str, str]]:
    """Return the chosen tools and then the other registered ones, each labelled with its state."""
    return [
        (n, label_tool(n)) for n in dict.fromkeys([*chosen, *sorted(tool_registry.now().tools)])
    ]


def label_tool(name: str) -> str:
    registry = tool_registry.now()
    if name in registry.specs:
        return name
    if name not in registry.tools:
        return f"{name} (not registered in Sotto)"
    if not registry.tools[name].enabled:
        return f"{name} (switched off)"
    return f"{name} (not available)"


def _to_one_line(text: str) -> str:
    return " ".join(text.split())


_CONTEXT_LINES = 3


@dataclass(frozen=True, slots=True)
class Row:
    left: list[Piece] | None = None
    right: list[Piece] | None = None
    changed: bool = False
    skipped: int = 0  # unchanged lines that the row stands for


@dataclass(frozen=True, slots=True)
class Difference:
    label: str
    rows: list[Row]


def list_differences(before: SkillVersion | None, after: SkillVersion) -> list[Difference]:
    return [
        Difference(
            get_label(name), list(_build_rows(_list_lines(before, name), _list_lines(after, name)))
        )
        for name in after.changes_from(before or SkillVersion())
    ]


def list_conflicts(theirs: SkillVersion | None, merge: Merge) -> list[Difference]:
    """Return both sides of each field that could not be merged."""
    labels = set(map(get_label, merge.conflicts))
    return [each for each in list_differences(theirs, merge.version) if each.label in labels]


def get_label(field: str) -> str:
    if field == "frontmatter":
        return "Tools and other SKILL.md keys"
    return str(SkillForm.base_fields[field].label or field.capitalize())


def _list_lines(version: SkillVersion | None, field: str) -> list[str]:
    if version is None:
        return []
    value: Any = getattr(version, field)
    if field == "frontmatter":
        return render_keys(value).splitlines()
    if field == "files":
        return [f"{path} ({digest[:8]})" for path, digest in sorted(value.items())]
    if field == "only_keys":
        names = dict(narrow(ApiKey.objects.filter(pk__in=value)).values_list("pk", "name"))
        return [names.get(pk, "A deleted key") for pk in value]
    if isinstance(value, bool):
        return ["Yes" if value else "No"]
    return value.splitlines() if isinstance(value, str) else value


def _build_rows(left: list[str], right: list[str]) -> Iterator[Row]:
    for differs, old, new in diff_sequences(left, right):
        if differs:
            yield from (_build_changed_row(*pair) for pair in zip_longest(old, new))
        elif (skipped := len(old) - 2 * _CONTEXT_LINES) > 1:
            yield from map(_build_same_row, old[:_CONTEXT_LINES])
            yield Row(skipped=skipped)
            yield from map(_build_same_row, old[-_CONTEXT_LINES:])
        else:
            yield from map(_build_same_row, old)


def _build_same_row(line: str) -> Row:
    return Row([Piece(line, False)], [Piece(line, False)])


def _build_changed_row(old: str | None, new: str | None) -> Row:
    if old is None or new is None:
        left, right = (None if line is None else [Piece(line, False)] for line in (old, new))
        return Row(left, right, changed=True)
    return Row(*mark_differences(old, new), changed=True)


def parse_id(text: str) -> int:
    """Return the id or version number that a form or an address gives, or 0 if it is none."""
    return int(text) if text.isdecimal() and len(text) < 10 else 0


def get_permissions(request: HttpRequest) -> dict[str, bool]:
    actions = ("view", "add", "change", "delete")
    may = {action: request.user.has_perm(f"sotto_app.{action}_skill") for action in actions}
    may["view"] = may["view"] or may["change"] or may["add"]
    if vars(request).get("skill_is_read_only"):
        return dict.fromkeys(actions, False) | {"view": may["view"]}
    return may


def require(request: HttpRequest, *actions: str) -> None:
    may = get_permissions(request)
    if not all(may[action] for action in actions):
        raise PermissionDenied


def get_author(
    request: HttpRequest, source: SkillVersion.Source = SkillVersion.Source.ADMIN
) -> Author:
    return Author(request.user.get_username(), source, team_id=get_caller(request).team_id)


def log(request: HttpRequest, skill: Skill, message: str, flag: int = CHANGE) -> None:
    LogEntry.objects.log_actions(request.user.pk or 0, [skill], flag, message)


def render_fragment(request: HttpRequest, template: str, **context: Any) -> TemplateResponse:
    context["may"] = get_permissions(request)
    return TemplateResponse(request, f"sotto/skills/{template}.html", context)


def render_skill_page(
    request: HttpRequest, template: str, title: str, **context: Any
) -> TemplateResponse:
    frame = {"opts": Skill._meta, "may": get_permissions(request), "has_teams": Team.objects.exists}
    return render_page(request, f"skills/{template}", title, **frame | context)
