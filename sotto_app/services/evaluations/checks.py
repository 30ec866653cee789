"""Whether an answer passes a case's check. `judging` has the check that asks a model."""

import json
import re
import subprocess
import sys
import unicodedata
from dataclasses import dataclass
from uuid import UUID

from sotto_app.core.messages import parse_json
from sotto_app.models import Case, Trial
from sotto_app.services.evaluations import bounded_match
from sotto_app.services.evaluations.numbers import expected_number, last_number
from sotto_app.tools.schemas import check_schema

LONGEST_EXPECTED = 100_000
CPU_SECONDS = 2  # for a pattern or a schema on one answer


@dataclass(frozen=True, slots=True)
class Grade:
    verdict: str
    reason: str = ""
    judge_run_id: UUID | None = None

    @classmethod
    def of(cls, misfit: str) -> "Grade":
        return cls(Trial.Verdict.FAILED if misfit else Trial.Verdict.PASSED, misfit)

    @classmethod
    def error(cls, reason: str, judge_run_id: UUID | None = None) -> "Grade":
        return cls(Trial.Verdict.ERROR, reason, judge_run_id)


def check_expected(kind: str, expected: str) -> None:
    """Raise ValueError, with a message for the case's author, unless this check can be made."""
    if not expected.strip():
        raise ValueError("Nothing is expected, so no answer could fail. Say what to expect.")
    if len(expected) > LONGEST_EXPECTED:
        raise ValueError(f"What is expected is over the limit of {LONGEST_EXPECTED:,} characters.")
    if kind == Case.Check.NUMBER:
        expected_number(expected)
    elif kind == Case.Check.PATTERN:
        try:
            re.compile(expected)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"Not a valid regular expression: {error}.") from None
    elif kind == Case.Check.SCHEMA:
        if not isinstance(schema := parse_json(expected), dict):
            raise ValueError('A JSON schema must be a JSON object, such as {"type": "array"}.')
        check_schema(schema)


def grade(kind: str, expected: str, answer: str) -> Grade:
    """This can take seconds, so an event loop calls it in a thread."""
    if kind == Case.Check.EXACT:
        is_same = _plain(answer).removesuffix(".") == _plain(expected).removesuffix(".")
        return Grade.of("" if is_same else "The answer is not the expected text.")
    if kind == Case.Check.CONTAINS:
        is_there = _plain(expected) in _plain(answer)
        return Grade.of("" if is_there else "The expected text is not in the answer.")
    if kind == Case.Check.NUMBER:
        return Grade.of(_number_misfit(expected, answer))
    return _grade_apart(kind, expected, answer.strip())


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _number_misfit(expected: str, answer: str) -> str:
    (value, tolerance), given = expected_number(expected), last_number(answer)
    if given is None:
        return "The answer has no number."
    is_close = given == value or value - tolerance <= given <= value + tolerance
    return "" if is_close else f"The answer's last number is {given}."


def _grade_apart(kind: str, expected: str, answer: str) -> Grade:
    command = [sys.executable, "-P", bounded_match.__file__]
    job = json.dumps([kind, expected, answer, CPU_SECONDS]).encode()
    ended = subprocess.run(command, input=job, capture_output=True, check=False)
    if ended.returncode == 0:
        return Grade.of(json.loads(ended.stdout))
    if ended.returncode < 0:
        limit = f"{CPU_SECONDS} seconds"
        return Grade.error(f"The {kind} took over {limit} on this answer. Simplify it.")
    cause = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return Grade.error(f"The {kind} could not be applied to this answer: {cause}")
