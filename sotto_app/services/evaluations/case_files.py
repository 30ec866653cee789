"""Reading test cases from CSV or JSON Lines, as people, spreadsheets and other tools save them."""

import ast
import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any
from uuid import UUID

from django.conf import settings

from sotto_app.core.codec import make_storable
from sotto_app.core.dialects.client.base import RequestLimits
from sotto_app.core.dialects.client.chat import read_messages
from sotto_app.core.errors import RequestError
from sotto_app.core.messages import Json, Message, extract_text, parse_json
from sotto_app.models import Case
from sotto_app.services.evaluations.cases import choose_expectation
from sotto_app.services.evaluations.checks import (
    MAX_EXPECTED_CHARACTERS,
    names_assertion,
    parse_expected_number,
    validate_expected,
)

MAX_FILE_BYTES = 20 * 2**20
MAX_CASES = 10_000
MAX_PROBLEMS = 20
MAX_TITLE_ROWS = 20
SEPARATORS = ",;\t|"
_COMMENT = r"(#|//).*"

# Each column, with the names that it goes by. Where a file has several, the earliest here counts.
COLUMNS = {
    "input": ("input", "question", "prompt", "message", "request"),
    "messages": ("messages",),
    "system": ("system", "systemprompt"),
    "expected": (
        "expected",
        "expectedoutput",
        "expectedanswer",
        "answer",
        "output",
        "ideal",
        "answers",
    ),
    "check": ("check",),
}
CHECKS = {
    **{kind: kind for kind in Case.Check.values},
    **{
        "finalanswer": "answer",
        "equals": "exact",
        "regex": "pattern",
        "jsonschema": "schema",
        "modelasjudge": "judge",
    },
}

_GSM8K_ENDING = re.compile(r"####\s*(-?[\d,]*\.?\d+)\Z")
_ASSERTION_COLUMN = re.compile(r"__expected\d*")
_IGNORED_PROMPTFOO_COLUMN = re.compile(r"__(description|metric|metadata.*|prefix|suffix)")
_MESSAGE_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id")
_CUT_CELL = "… (cut)"

csv.field_size_limit(MAX_FILE_BYTES)


class UnreadableCases(Exception):
    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


@dataclass(slots=True)
class CaseFile:
    cases: list[Case] = field(default_factory=list)  # Unsaved.
    skipped: int = 0  # Exported runs that give nothing to expect.

    def describe_skipped(self) -> str:
        if not self.skipped:
            return ""
        return f"Runs left out, with no whole answer or a low rating: {self.skipped:,}."


def read_cases(data: bytes) -> CaseFile:
    """Return a file's cases, or raise UnreadableCases naming each faulty line."""
    text = _clean_pasted_text(_decode(data))
    if re.match(rf"(\s|{_COMMENT})*+(\[\s*)?\{{", text):
        separator, rows = "", _read_json_rows(text)
    else:
        separator = _find_separator(text)
        rows = _read_table_rows(text, separator)
    file = CaseFile()
    problems: list[str] = []
    for place, row in rows:
        try:
            if isinstance(row, ValueError):
                raise row
            if case := _read_case(row, decimal_comma=separator == ";"):
                file.cases.append(case)
            elif not _lacks_status(row):
                file.skipped += 1
        except ValueError as error:
            problems.append(make_storable(f"{place}: {error}"))
        if len(problems) == MAX_PROBLEMS:
            raise UnreadableCases(*problems, "The rest of the file was not read.")
        if len(file.cases) > MAX_CASES:
            raise UnreadableCases(f"The file has over {MAX_CASES:,} cases. Split it.")
    if problems:
        raise UnreadableCases(*problems)
    if not file.cases:
        raise UnreadableCases(f"The file has no cases. {file.describe_skipped()}".strip())
    return file


def _lacks_status(row: Json) -> bool:
    """Return whether a row of an export is no run, such as a spreadsheet's row of totals."""
    return any(_normalize_name(name) == "status" and not _read_text(row[name]) for name in row)


def _decode(data: bytes) -> str:
    if len(data) > MAX_FILE_BYTES:
        raise UnreadableCases(f"The file is over the limit of {MAX_FILE_BYTES // 2**20} MB.")
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise UnreadableCases('This is a workbook. Save it as "CSV UTF-8", and import that.')
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        advice = 'Save the file as UTF-8 ("CSV UTF-8" in a spreadsheet).'
        raise UnreadableCases(f"Line {line}: This is not UTF-8 text. {advice}") from None


def _clean_pasted_text(text: str) -> str:
    """Remove what pasting adds: other line ends, no-break spaces and a code fence around it."""
    text = re.sub(r"\r\n?", "\n", text.replace("\r\r\n", "\n")).replace("\xa0", " ")
    fenced = re.fullmatch(r"(\s*+)```\w*(\n.*\n)```\s*", text, re.DOTALL)
    if fenced:
        return fenced[1] + fenced[2]
    return text


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def _find_columns(names: list[str]) -> dict[str, int]:
    """Return the position of each known column among the names."""
    keys = [_normalize_name(name) for name in names]
    found = {}
    for column, spellings in COLUMNS.items():
        if key := next((spelling for spelling in spellings if spelling in keys), None):
            if keys.count(key) > 1:
                raise ValueError(f"'{key}' is there twice. Rename or remove one.")
            found[column] = keys.index(key)
    return found


def _is_header(cells: list[str]) -> bool:
    if len(cells) > 1 and any(map(_is_assertion_column, cells)):
        return True
    keys = set(map(_normalize_name, cells))
    input_columns = keys.intersection(COLUMNS["input"] + COLUMNS["messages"])
    return bool(input_columns and keys.intersection(COLUMNS["expected"]))


def _is_assertion_column(name: str) -> bool:
    return bool(_ASSERTION_COLUMN.fullmatch(name.strip(' "\t\n').lower()))


def _find_separator(text: str) -> str:
    """Return the separator that splits a line near the top into the columns' names."""
    for line in islice(filter(str.strip, io.StringIO(text)), MAX_TITLE_ROWS):
        for separator in SEPARATORS:
            if _is_header(line[:10_000].split(separator)):
                return separator
    raise UnreadableCases(
        "Line 1: No header names the columns 'input' and 'expected'. Add one above the cases."
    )


def _read_table_rows(text: str, separator: str) -> Iterator[tuple[str, Json | ValueError]]:
    # Strictness, which finds a quote left open, would also refuse spaces after a closed one.
    reader = csv.reader(io.StringIO(f"{text}\n\0"), delimiter=separator, skipinitialspace=True)
    header: list[str] = []
    line = 1
    for cells in reader:
        place, line = f"Line {line}", reader.line_num + 1
        if cells == ["\0"] or not any(map(str.strip, cells)) or cells == header:
            continue
        if cells[-1].endswith("\n\0"):
            yield place, ValueError('A quote (") is opened and never closed.')
        elif not header and _is_header(cells):
            header = cells
            try:
                _check_header(cells)
            except ValueError as error:
                raise UnreadableCases(f"{place}: {error}") from None
        elif header and any(map(str.strip, cells[len(header) :])):
            advice = f'Put quotes (") around text that holds {separator!r}.'
            yield place, ValueError(f"There are more cells than columns. {advice}")
        elif header:
            yield place, dict(zip(header, cells + [""] * len(header), strict=False))


def _check_header(names: list[str]) -> None:
    """Raise ValueError if a column that counts is there twice."""
    if not any(map(_is_assertion_column, names)):
        _find_columns(names)
    elif twice := [name for name in names if name.strip() and names.count(name) > 1]:
        raise ValueError(f"'{twice[0]}' is there twice. Rename or remove one.")


def _read_json_rows(text: str) -> Iterator[tuple[str, Json | ValueError]]:
    """Yield JSON objects that follow each other, on one line or several, or are in one list."""
    decoder = json.JSONDecoder(strict=False)
    gaps = re.compile(rf"([\s,\[\]\ufeff]|{_COMMENT})*+")
    at = counted = 0
    line = 1
    while (gap := gaps.match(text, at)) and (at := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
            if not isinstance(value, dict):
                raise ValueError('A case must be an object, such as {"input": "", "expected": ""}.')
            yield f"Line {line}", value
        except (json.JSONDecodeError, RecursionError) as error:
            reason = getattr(error, "msg", "It is nested too deeply")
            yield f"Line {line}", ValueError(f"This is not valid JSON: {reason}.")
            at = text.find("\n{", at) + 1 or len(text)
        except ValueError as error:
            yield f"Line {line}", error
            at = text.find("\n", max(at - 1, counted)) + 1 or len(text)


def _read_case(row: Json, decimal_comma: bool) -> Case | None:
    """Return a row's case in whichever format it has, or None for a run that gives none."""
    if any(map(_is_assertion_column, row)):
        return _read_promptfoo_case(row)
    values = list(row.values())
    known = {name: values[at] for name, at in _find_columns(list(row)).items()}
    run = {_normalize_name(name): value for name, value in row.items()}
    is_run = run.keys() >= {"id", "status", "strategy"} and "expected" not in run
    if is_run or known.keys() == {"messages"}:
        try:
            return _read_exported_run(run)
        except (LookupError, TypeError, AttributeError):
            raise ValueError("This has no 'expected', and is not a whole exported run.") from None
    kind, expected = _read_expectation(known)
    numbered = [_read_text(run[name]) for name in run if re.fullmatch(r"expected\d+", name)]
    if any(map(names_assertion, numbered)):  # promptfoo's columns, without their underscores
        texts = [_read_text(known.get("expected")), *numbered]
        kind, expected = Case.Check.ASSERTIONS, _join_texts(list(filter(None, texts)))
    validate_expected(kind, expected)
    if kind == Case.Check.NUMBER:
        parse_expected_number(expected, decimal_comma)
    return Case(messages=_build_messages(known), check_kind=kind, expected=expected)


def _read_expectation(row: Json) -> tuple[str, str]:
    """Return the check that a row names, or else the one that its expected answer calls for."""
    named, expected = _read_text(row.get("check")), make_storable(_read_text(row.get("expected")))
    if named:
        if _normalize_name(named) not in CHECKS:
            known = ", ".join(Case.Check.values)
            raise ValueError(f"There is no check named '{named[:50]}'. Use one of: {known}.")
        return CHECKS[_normalize_name(named)], expected
    if names_assertion(expected):
        return Case.Check.ASSERTIONS, expected
    if ending := _GSM8K_ENDING.search(expected):
        return Case.Check.NUMBER, ending[1].replace(",", "")
    accepted = parse_json(expected)
    if accepted is None and expected.startswith(("['", '["')) and len(expected) < 10_000:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            accepted = ast.literal_eval(expected)  # As pandas writes a list into a cell.
    if accepted == []:
        return Case.Check.ANSWER, ""
    if isinstance(accepted, list) and all(isinstance(each, str) for each in accepted):
        return Case.Check.ANSWER, _join_texts(accepted)
    return Case.Check.ANSWER, expected


def _join_texts(texts: list[str]) -> str:
    """Return texts as a case keeps them: one as it is, and several as a JSON list."""
    if len(texts) == 1 and not texts[0].startswith("["):
        return make_storable(texts[0])
    return make_storable(json.dumps(texts, ensure_ascii=False))


def _read_promptfoo_case(row: Json) -> Case:
    """Read assertions and variables. The prompt is not in the file, so they become the message."""
    assertions, variables, asked = [], {}, {}
    for name, value in row.items():
        column, text = name.strip().lower(), _read_text(value)
        if not text:
            continue
        if _is_assertion_column(column):
            assertions.append(text)
        elif column.startswith("__") and not _IGNORED_PROMPTFOO_COLUMN.fullmatch(column):
            raise ValueError(f"Sotto does not know promptfoo's column '{name[:50]}'. Remove it.")
        elif column.startswith("__"):
            asked[column] = str(value)
        elif _normalize_name(column) in COLUMNS["system"]:
            asked["system"] = text
        elif column:
            variables[name.strip()] = text
    message = "\n".join(f"{name}: {text}" for name, text in variables.items())
    if len(variables) == 1:
        message = "".join(variables.values())
    asked["input"] = asked.get("__prefix", "") + message + asked.get("__suffix", "")
    expected = _join_texts(assertions) if assertions else ""
    validate_expected(Case.Check.ASSERTIONS, expected)
    return Case(
        messages=_build_messages(asked), check_kind=Case.Check.ASSERTIONS, expected=expected
    )


def _read_exported_run(row: Json) -> Case | None:
    """Read a run in any format of `sotto runs export`. It expects what a saved run would."""
    ratings: list[tuple[float, str]] = []
    if (
        _normalize_name(row.get("status", "completed")) != "completed"
        or row.get("origin") == "embeddings"
    ):
        return None
    if "steps" in row:
        rounds, answer = _read_steps(row["steps"])
        messages = [*row["messages"], *rounds]
        scored = (each for each in row["ratings"] if each["score"])
        ratings = [(_parse_score(str(each["score"])), each.get("note")) for each in scored]
    elif "request" in row:
        request, answer, notes = (_unescape_cell(row[n]) for n in ("request", "answer", "notes"))
        if request.endswith(_CUT_CELL) or answer.endswith(_CUT_CELL):
            return None
        messages = [{"role": "user", "content": request}] if request else []
        if row["score"].strip():
            ratings = [(_parse_score(row["score"]), notes)]
    else:
        *messages, reply = row["messages"]
        if reply["role"] != "assistant":
            raise ValueError("Nothing is expected. Add 'expected', or end with the right reply.")
        answer = _format_reply(extract_text(reply), reply.get("tool_calls") or [])
    kind, expected = choose_expectation(make_storable(answer.strip()), ratings)
    if not messages or not expected or len(expected) > MAX_EXPECTED_CHARACTERS:
        return None
    context: Json = {"parameters": dict(row.get("parameters", {}))}
    if isinstance(tools := row.get("tools"), list):
        context["tools"] = [dict(tool) for tool in tools]
    case = Case(messages=parse_conversation(messages), check_kind=kind, expected=expected)
    case.context = context
    if "status" in row:
        with suppress(ValueError):  # With the id, erasing the run finds this copy.
            case.source_run_id = UUID(row["id"].strip())
    return case


def _parse_score(cell: str) -> float:
    with suppress(ValueError):
        if 1 <= (score := float(unicodedata.normalize("NFKC", cell).replace(",", "."))) <= 5:
            return score
    raise ValueError(f"The score '{cell[:50]}' is not a number from 1 to 5.")


def _read_steps(steps: list[Json]) -> tuple[list[Message], str]:
    """Return a trace's server-side tool rounds as messages, and its reply."""
    rounds: list[Message] = []
    unanswered, answer = {}, ""
    for step in steps:
        if str(step["branch"]) != "0":
            continue
        if step["type"] == "answer":
            answer = step["text"]
        elif step["type"] == "tool_call":
            function = {"name": step["name"], "arguments": step["arguments"]}
            call = {"id": step["call_id"], "type": "function", "function": function}
            unanswered[step["call_id"]] = call
        elif step["type"] == "tool_result" and step["call_id"] in unanswered:
            calls = [unanswered.pop(step["call_id"])]
            rounds.append({"role": "assistant", "content": None, "tool_calls": calls})
            rounds.append(
                {"role": "tool", "tool_call_id": step["call_id"], "content": step["result"]}
            )
    return rounds, _format_reply(answer, list(unanswered.values()))


def _format_reply(text: str, calls: list[Json]) -> str:
    """Return a reply as a trial's answer is written: its text, and then its calls."""
    lines = ["{name}({arguments})".format_map(call["function"]) for call in calls]
    return "\n".join(filter(None, [text, *lines]))


def _unescape_cell(cell: str) -> str:
    """Remove the apostrophe that keeps a spreadsheet from running an exported cell."""
    return re.sub(r"\A'(?=\s*[-=+@\uff1d\uff0b\uff0d\uff20\t\r])", "", cell).strip()


def _read_text(value: object) -> str:
    if value is None or isinstance(value, str):
        return (value or "").strip()
    with suppress(RecursionError):
        return json.dumps(value, ensure_ascii=False)
    raise ValueError("A value is nested too deeply.")


def _build_messages(row: Json) -> list[Message]:
    system, asked = _read_text(row.get("system")), row.get("input")
    earlier = row.get("messages") or []
    if isinstance(asked, str) and re.match(r'\s*\[\s*\{\s*"role"', asked):
        asked = parse_json(asked) or asked
    if isinstance(asked, list) and not earlier:
        earlier, asked = asked, None
    if isinstance(earlier, str):
        earlier = parse_json(earlier)
    messages = parse_conversation(earlier)
    if _read_text(asked):
        messages.append({"role": "user", "content": _read_text(asked)})
    # OpenAI's evals may put the whole question in a system message.
    if all(message["role"] == "assistant" for message in messages):
        raise ValueError("'input' is empty. Write the message that the model is to answer.")
    if system:
        messages.insert(0, {"role": "system", "content": system})
    return messages


def parse_conversation(given: Any) -> list[Message]:
    """Return messages that a chat completion request could have, or raise ValueError."""
    if not isinstance(given, list):
        raise ValueError("'messages' must be a list of objects with a 'role' and a 'content'.")
    if not given:
        return []
    limits = RequestLimits(
        settings.SOTTO_MAX_MESSAGES,
        settings.SOTTO_MAX_TOOLS,
        settings.SOTTO_MAX_TOOL_ROUNDS,
        settings.SOTTO_MAX_JSON_DEPTH,
        settings.SOTTO_MAX_JSON_VALUES,
    )
    for message in given:
        if isinstance(message, dict) and isinstance(message.get("role"), str):
            message["role"] = _normalize_name(message["role"])
    try:
        messages = read_messages(given, limits)
    except RequestError as error:
        raise ValueError(str(error)) from None
    return [{name: each[name] for name in _MESSAGE_FIELDS if name in each} for each in messages]
