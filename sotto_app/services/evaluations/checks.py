"""The checks that grade an answer without a model.

This module also runs as a program, so it imports nothing from Django.
"""

import json
import re
import signal
import subprocess
import sys
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from sotto_app.core.answers import (
    extract_final_answer,
    extract_final_number,
    find_stated_answer,
    straighten_quotes,
)
from sotto_app.core.messages import parse_json
from sotto_app.tools.schemas import build_validator, check_schema, compile_pattern

MAX_EXPECTED_CHARACTERS = 100_000
CPU_SECONDS = 2  # For a pattern or a schema on one answer.

_TOLERANCE = re.compile(r"±|\+/?-")
_DECORATION = re.compile(r"[\s'\u2019$€£¥%]")
_PLAIN = r"(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?"
# Each way to write a number, with its grouping mark and its decimal mark.
_SPELLINGS = (
    (_PLAIN, ",", "."),
    (r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?", ",", "."),
    (r"\d+,\d+([eE][+-]?\d{1,3})?", ".", ","),
    (r"[1-9]\d{0,2}((\.\d{3}){2,}|(\.\d{3})+,\d+)", ".", ","),
)
_GROUPED_BY_POINT = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")

_QUANTITY = re.compile(r"[-\u2212]?[$€£¥]?(\d{1,3}([, ]\d{3})+|\d*)(\.\d+|/\d+)?%?\.?")
_YEAR = re.compile(r"(1\d|20)\d\d")
_VERDICT_OR_OPTION = re.compile(r"yes|no|true|false|[a-j]")
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(
    r"[\u3040-\u30ff\u3400-\u9fff]|\d+(?:[.,]\d+)+|[^\W_\u3040-\u30ff\u3400-\u9fff]+[+#]*|[,;!?.]"
)
_ARTICLES = {"a", "an", "the"}
_DENIALS = {"not", "never", "nor", "neither"}
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve"
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS.split())}
_EMPHASIS = re.compile(r"(?<![\w*])(\*{1,3}|`)(?=\S)([^*`\n]+)\1")
_ASSERTION = re.compile(
    r"(not-)?([a-z][a-z0-9-]*)(\([\d.]+\))?(?::(.*))?", re.DOTALL | re.IGNORECASE
)
_RUBRICS = ("llm-rubric", "grade")
_BARE_RULE = re.compile(r"(is|contains)-[a-z-]+|moderation|guardrails|answer-relevance|context-\w+")


class CheckError(Exception):
    """A check could not be applied to an answer."""


def validate_expected(kind: str, expected: str) -> None:
    """Raise ValueError, with a message for the case's author, unless this check can be made."""
    if not expected.strip():
        raise ValueError("Nothing is expected, so no answer could fail. Say what to expect.")
    if len(expected) > MAX_EXPECTED_CHARACTERS:
        raise ValueError(
            f"What is expected is over the limit of {MAX_EXPECTED_CHARACTERS:,} characters."
        )
    if kind == "answer" and not all(map(str.strip, _split_list(expected))):
        raise ValueError("An accepted answer is empty. Remove it.")
    if kind == "number":
        parse_expected_number(expected)
    elif kind == "pattern":
        _validate_pattern(expected)
    elif kind == "schema":
        _validate_schema(expected)
    elif kind == "assertions":
        for assertion in _parse_assertions(expected):
            _validate_assertion(assertion)


def _validate_pattern(pattern: str) -> None:
    try:
        compile_pattern(pattern)
    except (ValueError, RecursionError):
        raise ValueError(f"Not a valid regular expression: {pattern[:100]}") from None


def _validate_schema(text: str) -> None:
    if not isinstance(schema := parse_json(text), dict):
        raise ValueError('A JSON schema must be a JSON object, such as {"type": "array"}.')
    check_schema(schema)


def find_criterion(kind: str, expected: str) -> str:
    """Return what a model must judge the answer by, or "" if the check needs no model."""
    if kind == "judge":
        return expected
    if kind == "assertions":
        return "\n\n".join(a.value for a in _parse_assertions(expected) if a.rule in _RUBRICS)
    return ""


def explain_failure(kind: str, expected: str, answer: str) -> str:
    """Return why an answer fails a check, or "" if only a judge could fail it. Raise CheckError.

    This can take seconds, so an event loop calls it in a thread.
    """
    if kind == "answer":
        return _check_final_answer(expected, answer)
    if kind == "exact":
        return _check_exact(expected, answer)
    if kind == "contains":
        return _check_contains(expected, answer)
    if kind == "number":
        return _check_number(expected, answer)
    if kind == "assertions":
        return _check_assertions(expected, answer.strip())
    if kind == "judge":
        return ""
    return _check_in_subprocess(kind, expected, answer.strip())


def _split_list(expected: str) -> list[str]:
    """Return the texts of a JSON list of texts, or else the one text."""
    items = parse_json(expected)
    if isinstance(items, list) and items and all(isinstance(item, str) for item in items):
        return items
    return [expected]


def _check_final_answer(expected: str, answer: str) -> str:
    if isinstance(data := parse_json(expected), dict | list) and data == _parse_reply(answer):
        return ""
    if any(_gives_answer(answer, accepted.strip()) for accepted in _split_list(expected)):
        return ""
    return f"The final answer is not the expected one. It reads as: {extract_final_answer(answer)}"


def _gives_answer(reply: str, accepted: str) -> bool:
    """Return whether a reply's final answer is the accepted number, choice or phrase."""
    # A year stands inside a date, and seldom at the end of a calculation.
    if _QUANTITY.fullmatch(accepted) and not _YEAR.fullmatch(accepted):
        wanted, given = extract_final_number(accepted), extract_final_number(reply)
        if wanted is not None and re.search(r"\d", reply):
            return given == wanted
    choice = _normalize(accepted).strip("().")
    if _VERDICT_OR_OPTION.fullmatch(choice):  # These words are found in any reply.
        return extract_final_answer(reply) == choice
    if not (phrase := [word for word in _split_words(accepted) if word not in ",;!?."]):
        return _normalize(accepted) == _normalize(reply).removesuffix(".")
    stated = find_stated_answer(reply)
    if stated and not find_stated_answer(accepted):
        reply = stated
    return _affirms(_split_words(reply), phrase)


def _split_words(text: str) -> list[str]:
    """Return the words and punctuation, without case, accents and articles."""
    text = re.sub(r"n't\b|\b(rather than|instead of)\b", " not", _normalize(text))
    letters = unicodedata.normalize("NFKD", text.replace("^", ""))
    words = _WORD.findall(unicodedata.normalize("NFC", re.sub("[\u0300-\u036f]", "", letters)))
    words = [re.sub(r"(?<=\d),(?=\d{3}\b)", "", word) for word in words]
    return [_DIGITS.get(word, word) for word in words if word not in _ARTICLES]


def _affirms(tokens: list[str], phrase: list[str]) -> bool:
    """Return whether the phrase is among the words, other than straight after a "not"."""
    places = [at for at, token in enumerate(tokens) if token not in ",;!?."]
    words = [tokens[at] for at in places]
    return any(
        word == phrase[0]
        and words[start : start + len(phrase)] == phrase
        and (start == 0 or tokens[places[start] - 1] not in _DENIALS)
        for start, word in enumerate(words)
    )


def _check_exact(expected: str, answer: str) -> str:
    given, wanted = (_normalize(text).removesuffix(".") for text in (answer, expected))
    if given in (wanted, f'"{wanted}"', f'"{wanted}."'):
        return ""
    return "The answer is not the expected text."


def _check_contains(expected: str, answer: str) -> str:
    if _normalize(expected) in _normalize(answer) or expected in answer:
        return ""
    return "The expected text is not in the answer."


def _normalize(text: str) -> str:
    """Return text without letter case, extra spaces, curly quotes and Markdown's emphasis."""
    plain = _EMPHASIS.sub(r"\2", straighten_quotes(unicodedata.normalize("NFC", text)))
    return " ".join(plain.casefold().split())


def _check_number(expected: str, answer: str) -> str:
    value, tolerance = map(Fraction, parse_expected_number(expected))
    given = extract_final_number(answer)
    if given is None:
        return "The answer has no number, or offers a choice of two."
    if abs(given - value) <= tolerance:
        return ""
    return f"The answer's final number is {float(given):.15g}."


def parse_expected_number(text: str, decimal_comma: bool = False) -> tuple[Decimal, Decimal]:
    """Return the value and tolerance of `42` or `3.14 ± 0.01`, or raise ValueError.

    `decimal_comma` says that the text may come from a place where 1.234 is over a thousand.
    """
    value, *tolerance = (_parse_number(part, decimal_comma) for part in _TOLERANCE.split(text, 1))
    if not tolerance:
        return value, Decimal(0)
    return value, abs(tolerance[0])


def _parse_number(text: str, decimal_comma: bool) -> Decimal:
    bare = _DECORATION.sub("", text).replace("\u2212", "-")
    if bare.startswith("(") and bare.endswith(")"):  # an accountant's minus
        bare = f"-{bare[1:-1]}"
    readings = {
        Decimal(bare.replace(group, "").replace(point, "."))
        for spelling, group, point in _SPELLINGS
        if len(bare) < 100 and re.fullmatch(f"[+-]?{spelling}", bare)
    }
    if decimal_comma and _GROUPED_BY_POINT.fullmatch(bare):
        readings.add(Decimal(bare.replace(".", "")))
    if not readings:
        raise ValueError(f"'{text.strip()[:50]}' is not a number. Write 42, or 3.14 ± 0.01.")
    if len(readings) > 1:
        small, large = sorted(readings, key=abs)
        raise ValueError(f"'{text.strip()}' can be read in two ways. Write {large} or {small}0.")
    return readings.pop()


class _Assertion(NamedTuple):
    """One of promptfoo's assertions, such as `not-icontains: sorry`."""

    rule: str
    value: str
    is_negated: bool = False


def names_assertion(text: str) -> bool:
    """Return whether text starts with a known rule, as `icontains: lima` does."""
    rule, colon, _ = text.removeprefix("not-").partition(":")
    return bool(colon) and rule in _RULES


def _parse_assertions(expected: str) -> list[_Assertion]:
    return [_parse_assertion(text.strip()) for text in _split_list(expected)]


def _parse_assertion(text: str) -> _Assertion:
    """Read an assertion. As in promptfoo, text that names no rule must equal the answer."""
    found = _ASSERTION.fullmatch(text)
    if found is None or text.startswith(("http://", "https://")):
        return _Assertion("equals", text)
    negation, rule, threshold, value = found.groups()
    if value is None and not threshold and not _BARE_RULE.fullmatch(rule):
        return _Assertion("equals", text)
    if not rule.islower() and rule.lower() not in _RULES:  # Such as "Note: it is closed".
        return _Assertion("equals", text)
    return _Assertion(rule + (threshold or ""), (value or "").strip(), bool(negation))


def _validate_assertion(assertion: _Assertion) -> None:
    rule, value = assertion.rule, assertion.value
    if rule not in _RULES and (rule not in _RUBRICS or assertion.is_negated):
        name = f"not-{rule}" if assertion.is_negated else rule
        raise ValueError(
            f"Sotto does not know the assertion '{name[:50]}'. It knows {', '.join(_RULES)}, each "
            "also with not-, and llm-rubric. If this is plain text, put equals: before it."
        )
    if rule.endswith("-json"):
        if value:
            _validate_schema(value)
    elif not value or (rule.endswith(("-any", "-all")) and not _split_commas(value)):
        raise ValueError(f"The assertion '{rule}' needs a value after its colon.")
    elif rule == "regex":
        _validate_pattern(value)


def _check_assertions(expected: str, answer: str) -> str:
    for rule, value, is_negated in _parse_assertions(expected):
        if rule in _RULES and _RULES[rule](value, answer) == is_negated:
            name = f"not-{rule}" if is_negated else rule
            return f"The answer fails {name}: {value}".removesuffix(": ")
    return ""


def _split_commas(value: str) -> list[str]:
    return [item.strip() for item in value.split(",") if item.strip()]


def _is_json(schema: str, answer: str) -> bool:
    try:
        json.loads(answer, parse_constant=int)  # int refuses NaN.
    except (ValueError, RecursionError):
        return False
    if not schema:
        return True
    return not _check_in_subprocess("schema", schema, answer)


def _contains_json(schema: str, answer: str) -> bool:
    """Return whether one of the answer's first hundred brackets opens JSON that fits."""
    end = 0
    for bracket in list(re.finditer(r"[{\[]", answer))[:100]:
        if bracket.start() >= end:
            with suppress(ValueError, RecursionError):
                _, end = json.JSONDecoder().raw_decode(answer, bracket.start())
                if _is_json(schema, answer[bracket.start() : end]):
                    return True
    return False


# Each takes the assertion's value and the answer. Only those that start with i ignore case.
_RULES: dict[str, Callable[[str, str], bool]] = {
    "equals": lambda value, answer: value == answer,
    "contains": lambda value, answer: value in answer,
    "icontains": lambda value, answer: value.lower() in answer.lower(),
    "contains-any": lambda value, answer: any(v in answer for v in _split_commas(value)),
    "contains-all": lambda value, answer: all(v in answer for v in _split_commas(value)),
    "icontains-any": lambda value, answer: _RULES["contains-any"](value.lower(), answer.lower()),
    "icontains-all": lambda value, answer: _RULES["contains-all"](value.lower(), answer.lower()),
    "starts-with": lambda value, answer: answer.startswith(value),
    "regex": lambda value, answer: not _check_in_subprocess("pattern", value, answer),
    "is-json": _is_json,
    "contains-json": _contains_json,
}


def _parse_reply(answer: str) -> object:
    return parse_json(_remove_fence(answer.strip()))


def _remove_fence(answer: str) -> str:
    fenced = re.fullmatch(r"```(?:json)?(.*)```", answer, re.DOTALL | re.IGNORECASE)
    return fenced[1] if fenced else answer


def _check_in_subprocess(kind: str, expected: str, answer: str) -> str:
    """Apply a pattern or a schema in a process of its own, with a limit on its CPU time.

    Either can take for ever, and a thread cannot be stopped. The kernel ends the process at the
    limit, even if its parent has died.
    """
    ended = subprocess.run(
        [sys.executable, "-m", __name__],
        cwd=Path(__file__).parents[3],
        input=json.dumps([kind, expected, answer, CPU_SECONDS]).encode(),
        capture_output=True,
        check=False,
    )
    if ended.returncode == 0:
        return json.loads(ended.stdout)
    if ended.returncode < 0:
        raise CheckError(f"The {kind} took over {CPU_SECONDS} seconds on this answer. Simplify it.")
    cause = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    raise CheckError(f"The {kind} could not be applied to this answer: {cause}")


def _check_pattern(pattern: str, answer: str) -> str:
    if compile_pattern(pattern)(answer):
        return ""
    return "The pattern is not found in the answer."


def _check_schema(schema_text: str, answer: str) -> str:
    try:
        value = json.loads(_remove_fence(answer), parse_constant=int)  # refuses NaN
    except (ValueError, RecursionError):
        return "The answer is not JSON."
    error = next(build_validator(json.loads(schema_text)).iter_errors(value), None)
    if error is None:
        return ""
    return f"{error.json_path}: {error.message[-300:]}"


def _answer_parent() -> None:
    """Apply the check that the parent process sends, and print the result."""
    kind, expected, answer, cpu_seconds = json.load(sys.stdin)
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    check = _check_pattern if kind == "pattern" else _check_schema
    json.dump(check(expected, answer), sys.stdout)


if __name__ == "__main__":
    _answer_parent()
