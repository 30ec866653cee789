"""Frontmatter as people write it: YAML first, and entry by entry where YAML gives up.

Values are built from the parser's events and not by `yaml.safe_load`, which has no bound on
nesting or aliases, and forgets how a value was spelled (`1.10`, `007`, a keyword `no`).
"""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from sotto_app.core.messages import Json
from sotto_app.skills.skill import UNSTORABLE, ReadError

MAX_DEPTH = 30
MAX_VALUES = 10_000
MAX_ALIASED_CHARACTERS = 100_000

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_KEY = re.compile(
    r"""(["']?)(\w[\w.-]{0,99})\1[ \t]*:(?:\s|$)"""
    r"|()((?i:name|description|keywords)):"  # `name:x`; after other words it may be a URL
)
_ITEM = re.compile(r"-(?:\s|$)")
_INDENT = re.compile(r"^[ \xa0-]+", re.MULTILINE)
_OPEN_BRACKETS = re.compile(rf"(?:[\[{{][^\[\]{{}}]*){{{MAX_DEPTH}}}")
_BLOCK_MARK = re.compile(r"[>|][+-]?\d?")
_NULLS = ("", "~", "null", "Null", "NULL")
_NUMBER = re.compile(r"-?\d{1,100}(\.\d+(?:e[+-]\d+)?)?", re.ASCII)
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Unquoted(str):
    """A value written without quotes, which may stand for a number, a boolean or null."""


@dataclass(frozen=True, slots=True)
class Entry:
    """A top-level key's place in the file, and the text after its colon."""

    line: int
    written: str


@dataclass(slots=True)
class Frontmatter:
    values: Json = field(default_factory=dict)  # dicts, lists and strings; see `convert_to_json`
    entries: dict[str, Entry] = field(default_factory=dict)
    warnings: list[tuple[int, str]] = field(default_factory=list)  # each with its line


def read_frontmatter(text: str, first_line: int) -> Frontmatter:
    """Parse frontmatter. Raise ReadError if it is too large, too deep or not text."""
    return _Reader(first_line).read(textwrap.dedent(text))


def convert_to_json(value: Any) -> Any:
    """Convert a parsed value to JSON. Dates, and numbers that JSON would respell, stay text."""
    if isinstance(value, dict):
        return {key: convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [convert_to_json(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if value in _NULLS:
        return None
    if spelled := _NUMBER.fullmatch(value):
        number = float(value) if spelled[1] else int(value)
        if str(number) == value.replace(".0e", "e"):
            return number
        return str(value)
    return BOOLEANS.get(value.lower(), str(value))


class _Reader:
    def __init__(self, first_line: int) -> None:
        self.result = Frontmatter()
        self.line = first_line  # where the text now being read starts
        self.anchors: Json = {}
        self.values_left = MAX_VALUES
        self.aliased_left = MAX_ALIASED_CHARACTERS

    def read(self, text: str) -> Frontmatter:
        if text.count("\n") > MAX_VALUES:
            raise ReadError(
                f"The frontmatter has over {MAX_VALUES:,} lines. Shorten it.", self.line
            )
        # Text pasted from a web page is often indented with no-break spaces.
        spaced = _INDENT.sub(lambda indent: indent[0].replace("\xa0", " "), text)
        groups = list(_group_lines(spaced.split("\n"), _KEY, self.line))
        for line, lines in groups:
            self._note_entry(line, lines)
        values = self._parse(text, 0)
        if not isinstance(values, dict):
            values = self._repair_entries(groups, 0)
        self.result.values = values
        return self.result

    def _note_entry(self, line: int, lines: list[str]) -> None:
        if not (key := _KEY.match(lines[0])):
            return
        name = key[2] or key[4]
        if name in self.result.entries:
            self.result.warnings.append((line, f"`{name}` is given twice; the last one is used."))
        self.result.entries[name] = Entry(line, _join_lines([lines[0][key.end() :], *lines[1:]]))

    def _parse(self, text: str, depth: int) -> Any:
        """Parse the text as YAML. Return None if it is not one valid document."""
        try:
            events = yaml.parse(text, _LOADER)
            documents = [
                self._build(next(events), events, depth)
                for event in events
                if isinstance(event, yaml.DocumentStartEvent)
            ]
        except yaml.YAMLError:
            return None
        return documents[0] if len(documents) == 1 else None

    def _build(self, event: Any, events: Iterator[Any], depth: int) -> Any:
        line = self.line + event.start_mark.line
        self._count(depth, line)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise yaml.YAMLError("an unknown alias, such as *emphasis*")
            return self._copy(self.anchors[event.anchor], depth, line)
        if event.tag and not re.fullmatch(r"tag:yaml\.org,2002:\w+", event.tag):
            raise yaml.YAMLError("an unknown tag, such as !important")
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = _build_scalar(event, line)
        else:
            value = []
            while not isinstance(child := next(events), yaml.CollectionEndEvent):
                value.append(self._build(child, events, depth + 1))
            if isinstance(event, yaml.MappingStartEvent):
                value = _build_mapping(value)
        if event.anchor:
            self.anchors[event.anchor] = value
        return value

    def _copy(self, value: Any, depth: int, line: int) -> Any:
        """Expand an alias, and charge for it as if it had been written out."""
        self._count(depth, line)
        if isinstance(value, dict):
            return {
                self._copy(key, depth, line): self._copy(item, depth + 1, line)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._copy(item, depth + 1, line) for item in value]
        self.aliased_left -= len(value) + 1
        if self.aliased_left < 0:
            limit = f"{MAX_ALIASED_CHARACTERS:,} characters"
            raise ReadError(f"The frontmatter's aliases expand to over {limit}. Use fewer.", line)
        return value

    def _count(self, depth: int, line: int) -> None:
        self.values_left -= 1
        if self.values_left < 0:
            limit = f"{MAX_VALUES:,} values, with its aliases expanded"
            raise ReadError(f"The frontmatter has over {limit}. Shorten it.", line)
        if depth > MAX_DEPTH:
            raise ReadError(f"The frontmatter is nested over {MAX_DEPTH} deep. Flatten it.", line)

    def _repair_entries(self, groups: list[tuple[int, list[str]]], depth: int) -> Json:
        values = {}
        for line, lines in groups:
            if key := _KEY.match(lines[0]):
                rest = [lines[0][key.end() :], *lines[1:]]
                values[key[2] or key[4]] = self._repair_value(rest, line, depth + 1)
            else:
                self.result.warnings.append((line, "This is not `key: value`, and was left out."))
        return values

    def _repair_item(self, lines: list[str], line: int, depth: int) -> Any:
        self.line = line
        parsed = self._parse("\n".join(lines), depth)
        if isinstance(parsed, list) and len(parsed) == 1:
            return parsed[0]
        return self._repair_value([lines[0].removeprefix("-"), *lines[1:]], line, depth + 1)

    def _repair_value(self, lines: list[str], line: int, depth: int) -> Any:
        """Read what follows a key's colon or an item's dash."""
        self.line = line
        self._count(depth, line)
        first, below = lines[0].strip(), textwrap.dedent("\n".join(lines[1:])).split("\n")
        indented = "".join(f"\n  {text}" for text in below)
        parsed = self._parse(f"key: {first}{indented}", depth - 1)
        if isinstance(parsed, dict) and len(parsed) == 1:
            return parsed["key"]
        opening = "" if first else next(filter(_has_content, below), "")
        if _KEY.match(opening):
            return self._repair_entries(list(_group_lines(below, _KEY, line + 1)), depth)
        if _ITEM.match(opening):
            items = _group_lines(below, _ITEM, line + 1)
            return [self._repair_item(item, number, depth) for number, item in items]
        warning = "This value is not valid YAML and was read as written. Put it in quotes."
        self.result.warnings.append((line, warning))
        text = _join_lines(lines)
        if _OPEN_BRACKETS.match(text):  # the parser gave up before it reported any of them
            self._count(depth + MAX_DEPTH, line)
        if listed := re.fullmatch(r"\[([^\[\]]*)\]", text):
            return [_unquote(item.strip()) for item in listed[1].split(",") if item.strip()]
        return _unquote(text)


def _build_scalar(event: yaml.ScalarEvent, line: int) -> str:
    if UNSTORABLE.search(event.value):
        raise ReadError("This value has an escape for NUL or half a character. Remove it.", line)
    is_text = event.style or event.tag == "tag:yaml.org,2002:str"
    if is_text:
        return event.value
    return Unquoted(event.value)


def _build_mapping(keys_and_values: list[Any]) -> Json:
    merged: Json = {}
    own: Json = {}
    for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
        if not isinstance(key, str):
            raise yaml.YAMLError("a key that is not text, such as {{placeholder}}")
        sources = value if isinstance(value, list) else [value]
        if key == "<<" and isinstance(key, Unquoted) and all(isinstance(s, dict) for s in sources):
            merged |= {name: item for source in reversed(sources) for name, item in source.items()}
        else:
            own[str(key)] = value
    return merged | own


def _group_lines(
    lines: list[str], start: re.Pattern[str], line: int
) -> Iterator[tuple[int, list[str]]]:
    """Cut before each line that matches `start`, and give each part its line number."""
    group: list[str] = []
    for number, text in enumerate(lines, line):
        if group and start.match(text):
            yield number - len(group), group
            group = []
        if group or _has_content(text):
            group.append("" if text.startswith("#") else text)
    if group:
        yield line + len(lines) - len(group), group


def _has_content(line: str) -> bool:
    return line.lstrip()[:1] not in ("", "#")


def _join_lines(lines: list[str]) -> str:
    parts = [line.strip() for line in lines]
    if _BLOCK_MARK.fullmatch(parts[0]):
        del parts[0]
    return " ".join(filter(None, parts))


def _unquote(text: str) -> str:
    """Drop the quotes around `'it's here'`, but not those of `"this" or "that"`."""
    quote, inner = text[:1], text[1:-1]
    if len(text) < 2 or quote not in "\"'" or text[-1] != quote:
        return text
    closes_early = re.match(rf"[^{quote}]*[^\s{quote}]{quote}[\s,:;]", inner)
    return text if closes_early else inner
