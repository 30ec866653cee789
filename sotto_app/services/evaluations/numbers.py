"""The numbers of a `number` check: the one that a person expects, and the one in an answer."""

import re
from decimal import Decimal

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
_IN_PROSE = re.compile(
    r"(?:(?<![\w)])-[$€£]?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))"
    r"(?:\.\d+)?(?:[eE][+-]?\d{1,3}(?!\d))?"
)


def expected_number(text: str, decimal_comma: bool = False) -> tuple[Decimal, Decimal]:
    """The value and its tolerance, from `42` or `3.14 ± 0.01`. Raises ValueError.

    `decimal_comma` says that the text may come from a place where 1.234 is over a thousand.
    """
    value, *tolerance = (_number(part, decimal_comma) for part in _TOLERANCE.split(text, 1))
    return value, abs(tolerance[0]) if tolerance else Decimal(0)


def _number(text: str, decimal_comma: bool) -> Decimal:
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


def last_number(answer: str) -> Decimal | None:
    """A worked answer ends with its result."""
    found = _IN_PROSE.findall(answer.replace("\u2212", "-"))
    return Decimal(re.sub("[,$€£]", "", found[-1])) if found else None
