"""Reading cases from CSV or JSON Lines, as spreadsheets and people save them."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from sotto_app.core.messages import Json, Message, parse_json
from sotto_app.models import Case
from sotto_app.models.fields import storable
from sotto_app.services.evaluations.checks import check_expected
from sotto_app.services.evaluations.numbers import expected_number

LARGEST_FILE = 20 * 2**20
MOST_CASES = 10_000
MOST_PROBLEMS = 20
MOST_TITLE_ROWS = 20
SEPARATORS = ",;\t|"
_COMMENT = r"(#|//).*"
ROLES = ("system", "developer", "user", "assistant")

# Each column, with the names that it goes by. Where a file has several, the earliest here counts.
COLUMNS = {
    "input": ("input", "question", "prompt", "message"),
    "messages": ("messages",),
    "system": ("system", "systemprompt"),
    "expected": ("expected", "expectedoutput", "expectedanswer", "answer", "output"),
    "check": ("check",),
}
CHECKS = {
    **{kind: kind for kind in Case.Check.values},
    **{"equals": "exact", "regex": "pattern", "jsonschema": "schema", "modelasjudge": "judge"},
}

csv.field_size_limit(LARGEST_FILE)


class UnreadableCases(Exception):
    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


def read_cases(data: bytes) -> list[Case]:
    """Every case of the file, unsaved, or else UnreadableCases with each line that is at fault."""
    text = _as_typed(_decoded(data))
    is_json = re.match(rf"(\s|{_COMMENT})*+(\[\s*)?\{{", text)
    separator = "" if is_json else _separator(text)
    cases: list[Case] = []
    problems: list[str] = []
    for place, row in _json_rows(text) if is_json else _table_rows(text, separator):
        try:
            if isinstance(row, ValueError):
                raise row
            cases.append(_case(row, decimal_comma=separator == ";"))
        except ValueError as error:
            problems.append(storable(f"{place}: {error}"))
        if len(problems) == MOST_PROBLEMS:
            raise UnreadableCases(*problems, "The rest of the file was not read.")
        if len(cases) > MOST_CASES:
            raise UnreadableCases(f"The file has over {MOST_CASES:,} cases. Split it.")
    if problems or not cases:
        raise UnreadableCases(*problems or ["The file has no cases."])
    return cases


def _decoded(data: bytes) -> str:
    if len(data) > LARGEST_FILE:
        raise UnreadableCases(f"The file is over the limit of {LARGEST_FILE // 2**20} MB.")
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise UnreadableCases('This is a workbook. Save it as "CSV UTF-8", and import that.')
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        advice = 'Save the file as UTF-8 ("CSV UTF-8" in a spreadsheet).'
        raise UnreadableCases(f"Line {line}: This is not UTF-8 text. {advice}") from None


def _as_typed(text: str) -> str:
    """Without what pasting adds: other line ends, no-break spaces, a code fence around it all."""
    text = re.sub(r"\r\n?", "\n", text.replace("\r\r\n", "\n")).replace("\xa0", " ")
    fenced = re.fullmatch(r"(\s*+)```\w*(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] + fenced[2] if fenced else text


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def _columns(names: list[str]) -> dict[str, int]:
    """Where each column that Sotto knows is among these names."""
    keys = [_key(name) for name in names]
    found = {}
    for column, spellings in COLUMNS.items():
        if key := next((spelling for spelling in spellings if spelling in keys), None):
            if keys.count(key) > 1:
                raise ValueError(f"'{key}' is there twice. Rename or remove one.")
            found[column] = keys.index(key)
    return found


def _is_header(cells: list[str]) -> bool:
    keys = set(map(_key, cells))
    asks = keys.intersection(COLUMNS["input"] + COLUMNS["messages"])
    return bool(asks and keys.intersection(COLUMNS["expected"]))


def _separator(text: str) -> str:
    """The one that splits a line near the top into the columns' names."""
    for line in islice(filter(str.strip, io.StringIO(text)), MOST_TITLE_ROWS):
        for separator in SEPARATORS:
            if _is_header(line[:10_000].split(separator)):
                return separator
    raise UnreadableCases(
        "Line 1: No header names the columns 'input' and 'expected'. Add one above the cases."
    )


def _table_rows(text: str, separator: str) -> Iterator[tuple[str, Json | ValueError]]:
    # Strictness, which finds a quote left open, would also refuse spaces after a closed one.
    reader = csv.reader(io.StringIO(f"{text}\n\0"), delimiter=separator, skipinitialspace=True)
    header: list[str] = []
    columns: dict[str, int] = {}
    line = 1
    for cells in reader:
        place, line = f"Line {line}", reader.line_num + 1
        if cells == ["\0"] or not any(map(str.strip, cells)) or cells == header:
            continue
        if cells[-1].endswith("\n\0"):
            yield place, ValueError('A quote (") is opened and never closed.')
        elif not header and _is_header(cells):
            try:
                header, columns = cells, _columns(cells)
            except ValueError as error:
                raise UnreadableCases(f"{place}: {error}") from None
        elif header and any(map(str.strip, cells[len(header) :])):
            advice = f'Put quotes (") around text that holds {separator!r}.'
            yield place, ValueError(f"There are more cells than columns. {advice}")
        elif header:
            yield place, {name: cells[at] for name, at in columns.items() if at < len(cells)}


def _json_rows(text: str) -> Iterator[tuple[str, Json | ValueError]]:
    """Objects one after another, each on one line or on several, or else in one list."""
    decoder = json.JSONDecoder(strict=False)
    gaps = re.compile(rf"([\s,\[\]\ufeff]|{_COMMENT})*+")
    at = counted = 0
    line = 1
    while (gap := gaps.match(text, at)) and (at := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
            yield f"Line {line}", _known_fields(value)
        except (json.JSONDecodeError, RecursionError) as error:
            reason = getattr(error, "msg", "It is nested too deeply")
            yield f"Line {line}", ValueError(f"This is not valid JSON: {reason}.")
            at = text.find("\n{", at) + 1 or len(text)
        except ValueError as error:
            yield f"Line {line}", error
            at = text.find("\n", max(at - 1, counted)) + 1 or len(text)


def _known_fields(value: object) -> Json:
    if not isinstance(value, dict):
        raise ValueError('A case must be an object, such as {"input": "...", "expected": "..."}.')
    values = list(value.values())
    return {name: values[at] for name, at in _columns(list(value)).items()}


def _case(row: Json, decimal_comma: bool) -> Case:
    named, expected = _text(row.get("check")), storable(_text(row.get("expected")))
    kind = CHECKS.get(_key(named)) if named else Case.Check.CONTAINS
    if kind is None:
        known = ", ".join(Case.Check.values)
        raise ValueError(f"There is no check named '{named[:50]}'. Use one of: {known}.")
    messages = _messages(row)
    check_expected(kind, expected)
    if kind == Case.Check.NUMBER:
        expected_number(expected, decimal_comma)
    return Case(messages=messages, check_kind=kind, expected=expected)


def _text(value: object) -> str:
    if value is None or isinstance(value, str):
        return (value or "").strip()
    with suppress(RecursionError):
        return json.dumps(value, ensure_ascii=False)
    raise ValueError("A value is nested too deeply.")


def _messages(row: Json) -> list[Message]:
    system, asked = _text(row.get("system")), row.get("input")
    earlier = row.get("messages") or []
    if isinstance(asked, list) and not earlier:
        earlier, asked = asked, None
    messages = [{"role": "system", "content": system}] if system else []
    messages += _conversation(parse_json(earlier) if isinstance(earlier, str) else earlier)
    if _text(asked):
        messages.append({"role": "user", "content": _text(asked)})
    if not any(message["role"] == "user" for message in messages):
        raise ValueError("'input' is empty. Write the message that the model is to answer.")
    return messages


def _conversation(given: object) -> list[Message]:
    if not isinstance(given, list) or not all(map(_is_message, given)):
        raise ValueError(
            f"'messages' must be a list of objects with a 'role' ({', '.join(ROLES)}) "
            "and text as 'content'."
        )
    return [{"role": message["role"], "content": message["content"]} for message in given]


def _is_message(given: object) -> bool:
    if not isinstance(given, dict):
        return False
    return given.get("role") in ROLES and isinstance(given.get("content"), str)
