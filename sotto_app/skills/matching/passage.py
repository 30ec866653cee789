"""A text in the three forms that word matching compares."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from sotto_app.skills.matching.english import stem
from sotto_app.skills.matching.words import is_telling, words_of

_FRAGMENT = 4


@dataclass(frozen=True, slots=True)
class Passage:
    """Each form is a string that its features are substrings of.

    That takes a fraction of a set's memory, and `str.count` is quick enough for a shortlist.
    """

    stems: str  # of the telling words
    phrasing: str  # the stems of all words, in order
    spelling: str  # the telling words as written
    length: int  # in telling words

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Passage":
        worded = [words_of(text) for text in texts]
        telling = [word for words in worded for word in words if is_telling(word)]
        return cls(
            stems="".join(f" {stem(word)} " for word in telling),
            phrasing="\n".join(f" {' '.join(map(stem, words))} " for words in worded),
            spelling="".join(f" {word} " for word in telling),
            length=len(telling),
        )

    def words(self) -> list[str]:
        return list(dict.fromkeys(f" {word} " for word in self.stems.split()))

    def pairs(self) -> list[str]:
        lines = (line.split() for line in self.phrasing.split("\n"))
        return list(dict.fromkeys(f" {a} {b} " for line in lines for a, b in pairwise(line)))

    def fragments(self) -> list[str]:
        """Runs of letters, which find "auth" in "authentication" and survive a typing slip."""
        words = dict.fromkeys(self.spelling.split())
        return list(dict.fromkeys(run for word in words for run in _runs(f" {word} ")))


def _runs(word: str) -> Iterator[str]:
    return (word[start : start + _FRAGMENT] for start in range(len(word) - _FRAGMENT + 1))
