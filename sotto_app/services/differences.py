"""What differs between two texts, by line or by word."""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

# Comparing takes time by the square of the length, so more than this counts as replaced whole.
_MOST_COMPARED = 2_000


class Piece(NamedTuple):
    text: str
    differs: bool


def marked(left: str, right: str) -> tuple[list[Piece], list[Piece]]:
    """Each side's text, in pieces that the other side has or lacks."""
    found = list(stretches(*(re.findall(r"\w+|\s+|.", text) for text in (left, right))))
    return (
        [Piece("".join(words), differs) for differs, words, _ in found if words],
        [Piece("".join(words), differs) for differs, _, words in found if words],
    )


def stretches(
    left: Sequence[str], right: Sequence[str]
) -> Iterator[tuple[bool, Sequence[str], Sequence[str]]]:
    """Whether each stretch differs, and what the two sides have there."""
    start = _shared(left, right)
    end = _shared(left[start:][::-1], right[start:][::-1])
    old, new = left[start : len(left) - end], right[start : len(right) - end]
    yield False, left[:start], right[:start]
    if len(old) * len(new) > _MOST_COMPARED**2:
        yield True, old, new
    else:
        for tag, a, b, c, d in SequenceMatcher(str.isspace, old, new).get_opcodes():
            yield tag != "equal", old[a:b], new[c:d]
    yield False, left[len(left) - end :], right[len(right) - end :]


def _shared(left: Sequence[str], right: Sequence[str]) -> int:
    unequal = (at for at, (a, b) in enumerate(zip(left, right, strict=False)) if a != b)
    return next(unequal, min(len(left), len(right)))
