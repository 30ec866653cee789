"""The editor's form. The rules are the service's, so that the API is held to the same ones."""

import json
import re
from collections.abc import Sequence
from typing import Any

from django import forms
from django.conf import settings
from django.http import QueryDict
from unfold import widgets

from sotto_app.core.messages import Json
from sotto_app.models import ApiKey, SkillFile, SkillVersion
from sotto_app.services.skills.checks import Invalid
from sotto_app.services.skills.files import digests_of, file_sizes, store_files
from sotto_app.skills import paths
from sotto_app.skills.frontmatter import read_frontmatter, typed
from sotto_app.skills.problems import Refusal, size_in_words
from sotto_app.skills.skill_file import render_keys


def _area(rows: int, **attributes: str) -> forms.Widget:
    return widgets.UnfoldAdminTextareaWidget({"rows": rows, **attributes})


def _line(placeholder: str = "") -> forms.Widget:
    return widgets.UnfoldAdminTextInputWidget({"placeholder": placeholder, "autocomplete": "off"})


def _switch(label: str, help_text: str) -> forms.BooleanField:
    widget = widgets.UnfoldBooleanSwitchWidget()
    return forms.BooleanField(label=label, help_text=help_text, widget=widget)


class Items(forms.CharField):
    """A list, one item to a line or with commas between."""

    def __init__(self, *, commas: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self._joiner, self._separator = (", ", "[,;\n\uff0c\u3001]") if commas else ("\n", "\n")

    def prepare_value(self, value: Any) -> Any:
        return self._joiner.join(map(_one_line, value)) if isinstance(value, list) else value

    def read(self, text: str, before: list[str]) -> list[str]:
        """An item that came from a file may hold a line break or a comma, and keeps it."""
        if text.splitlines() == self.prepare_value(before).splitlines():
            return before
        originals = {_one_line(item): item for item in before}
        return [originals.get(_one_line(item), item) for item in re.split(self._separator, text)]


class SkillForm(forms.Form):
    name = forms.CharField(
        max_length=255,
        widget=_line("release-notes"),
        help_text="Lowercase letters, digits and hyphens.",
    )
    description = forms.CharField(
        widget=_area(3),
        help_text="What the skill does, and when to use it. Requests are matched against this.",
    )
    body = forms.CharField(label="Instructions", widget=_area(16))
    examples = Items(widget=_area(4), help_text="Requests that should fire the skill, one a line.")
    counter_examples = Items(
        label="Counter-examples", widget=_area(3), help_text="Requests that should not, one a line."
    )
    keywords = Items(
        commas=True,
        widget=_line(),
        help_text="Optional, with commas between. Any one of them fires the skill, "
        "and the description is then no longer matched.",
    )
    enabled = _switch("Enabled", "Switch it off to keep the skill from every request.")
    always_on = _switch("Always on", "Give it to every request, whatever is asked.")
    by_name_only = _switch("By name only", "Fire only when an application asks for it by name.")
    only_models = Items(
        commas=True,
        label="Only for these models",
        widget=_line("Every model"),
        help_text="With commas between. A * stands for anything, as in gpt-*.",
    )
    only_keys = forms.TypedMultipleChoiceField(
        coerce=int,
        label="Only for these API keys",
        widget=forms.CheckboxSelectMultiple,
        help_text="With none ticked, every key gets the skill.",
    )
    frontmatter = forms.CharField(
        label="Other SKILL.md keys",
        widget=_area(4, placeholder="license: MIT", spellcheck="false"),
        help_text="YAML, such as license or allowed-tools. It is kept, and exported again.",
    )
    # Uploads are stored at once and listed here, so that a refused save does not lose them.
    files = forms.JSONField(widget=forms.HiddenInput)  # type: ignore[assignment]
    folder = forms.CharField(label="Put new files in the folder", widget=_line("references"))

    def __init__(
        self, base: SkillVersion, data: QueryDict | None = None, uploads: Sequence[Any] = ()
    ) -> None:
        initial = base.content | {"frontmatter": render_keys(base.frontmatter)}
        super().__init__(None if data is None else data.copy(), initial=initial)
        self.base, self._attached, self._uploads = base, base.files, uploads
        self.fields["only_keys"].choices = _key_choices(base.only_keys)  # type: ignore[attr-defined]
        for field in self.fields.values():
            field.required = False

    def changes(self) -> dict[str, Any]:
        self.is_valid()
        given = {k: value for k, value in self.cleaned_data.items() if k in SkillVersion.CONTENT}
        for name, field in self.fields.items():
            if name in given and isinstance(field, Items):
                given[name] = field.read(given[name], getattr(self.base, name))
        return given

    def refuse(self, invalid: Invalid) -> None:
        for finding in invalid.findings:
            self.add_error(finding.field, finding.message)

    def attached(self) -> dict[str, int]:
        """The size of each file, by its path."""
        return file_sizes(self._attached)

    def clean_frontmatter(self) -> Json:
        text = self.cleaned_data["frontmatter"].replace("\r\n", "\n")
        if text == self.initial["frontmatter"].strip():
            return self.base.frontmatter
        try:
            keys = read_frontmatter(f"{text}\n", 1)
        except Refusal as refusal:
            raise forms.ValidationError(f"Line {refusal.line or 1}: {refusal}") from None
        if keys.warnings:
            raise forms.ValidationError([f"Line {at}: {text}" for at, text in keys.warnings])
        return typed(keys.values)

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
        sizes = [*file_sizes(kept).values(), *(upload.size or 0 for upload in uploads)]
        if uploads and (len(sizes) >= most or sum(sizes) > limit):
            room = f"{size_in_words(limit)} and {most:,} files"
            self.add_error("files", f"A skill must fit in one import, which takes {room}.")
            return {}
        folder = self.cleaned_data.get("folder", "")
        new = {paths.normalised(f"./{folder}/{upload.name}"): upload.read() for upload in uploads}
        for path in list(new):
            if fault := paths.attachment_fault(path, kept):
                self.add_error("files", f"{paths.printable(path)}: {fault}")
                del new[path]
        store_files(new.values())
        return digests_of(new)


def _are_stored(files: object) -> bool:
    if not isinstance(files, dict) or any(map(paths.path_fault, files)):
        return False
    if not all(isinstance(digest, str) and digest.isalnum() for digest in files.values()):
        return False
    digests = set(files.values())
    return SkillFile.objects.filter(pk__in=digests).count() == len(digests)


def _key_choices(chosen: list[int]) -> list[tuple[int, str]]:
    keys = ApiKey.objects.filter(revoked_at=None) | ApiKey.objects.filter(pk__in=chosen)
    names = dict(keys.values_list("pk", "name"))
    return [*names.items(), *((pk, "A deleted key") for pk in chosen if pk not in names)]


def _one_line(text: str) -> str:
    return " ".join(text.split())
