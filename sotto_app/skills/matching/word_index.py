"""Indexing skills by their keywords and by the words of their descriptions and examples."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from heapq import nlargest
from itertools import chain, islice, pairwise

from sotto_app.skills.vocabulary import ORDINARY_REQUESTS
from sotto_app.skills.words import (
    COMMON_WORDS,
    LETTER,
    UNSPACED,
    UNSPACED_LETTER,
    extract_stems,
    fold,
    is_significant,
    normalize_request,
    split_words,
    stem,
    trim_middle,
)

_ANCHOR = re.compile(rf"{LETTER}+|[{UNSPACED}]")
_FEW_KEYWORDS = 50  # Searching for each is quicker than splitting the text.
_JOINS = re.compile(rf"{LETTER}|_")


class KeywordIndex:
    """Files each keyword under its first word, so a search costs the same for any number."""

    def __init__(self, keywords_by_skill: Sequence[Sequence[str]]) -> None:
        self._by_anchor: dict[str, dict[str, list[int]]] = {}
        for position, keywords in enumerate(keywords_by_skill):
            for keyword in dict.fromkeys(filter(None, map(fold, keywords))):
                anchor = _ANCHOR.search(keyword)
                filed = self._by_anchor.setdefault(anchor[0] if anchor else "", {})
                filed.setdefault(keyword, []).append(position)

    def find(self, text: str) -> dict[int, list[str]]:
        """Return the keywords that occur in the text, by the position of their skill."""
        if not self._by_anchor:
            return {}
        text = fold(text)
        found = defaultdict(list)
        anchors: Iterable[str] = filter(text.__contains__, self._by_anchor)
        if len(self._by_anchor) > _FEW_KEYWORDS:
            anchors = dict.fromkeys([*_ANCHOR.findall(text), ""])
        for anchor in anchors:
            for keyword, positions in self._by_anchor.get(anchor, {}).items():
                if _contains_keyword(text, keyword):
                    for position in positions:
                        found[position].append(keyword)
        return dict(found)


def _contains_keyword(text: str, keyword: str) -> bool:
    start = text.find(keyword)
    while start >= 0:
        end = start + len(keyword)
        before, after = text[start - 1 : start] if start else "", text[end : end + 1]
        if _is_boundary(keyword[0], before) and _is_boundary(keyword[-1], after):
            return True
        start = text.find(keyword, start + 1)
    return False


def _is_boundary(edge: str, neighbour: str) -> bool:
    return not _JOINS.match(neighbour) or bool(UNSPACED_LETTER.match(edge))


_FRAGMENT_LENGTH = 4


@dataclass(frozen=True, slots=True)
class Passage:
    """A text in three forms, each a string that its features are substrings of.

    That takes a fraction of a set's memory, and `str.count` is quick enough for a shortlist.
    """

    stems: str  # of the significant words
    phrasing: str  # the stems of all words, in order
    spelling: str  # the significant words as written
    length: int  # in significant words

    @classmethod
    def from_texts(cls, texts: Iterable[str]) -> "Passage":
        split = [split_words(text) for text in texts]
        significant = [word for words in split for word in words if is_significant(word)]
        return cls(
            stems="".join(f" {stem(word)} " for word in significant),
            phrasing="\n".join(f" {' '.join(map(stem, words))} " for words in split),
            spelling="".join(f" {word} " for word in significant),
            length=len(significant),
        )

    def words(self) -> list[str]:
        return list(dict.fromkeys(f" {word} " for word in self.stems.split()))

    def pairs(self) -> list[str]:
        lines = (line.split() for line in self.phrasing.split("\n"))
        return list(dict.fromkeys(f" {a} {b} " for line in lines for a, b in pairwise(line)))

    def fragments(self) -> list[str]:
        """Return runs of letters, which find "auth" in "authentication" and survive a typo."""
        words = dict.fromkeys(self.spelling.split())
        return list(dict.fromkeys(chain(*[_list_fragments(f" {word} ") for word in words])))


@lru_cache(maxsize=4_096)
def _list_fragments(word: str) -> tuple[str, ...]:
    starts = range(len(word) - _FRAGMENT_LENGTH + 1)
    return tuple(word[start : start + _FRAGMENT_LENGTH] for start in starts)


_MAX_TEXT_CHARACTERS = 2_000
_MAX_CLAUSES = 20

_DESCRIPTION_SENTENCE_BREAK = re.compile(r"(?<=[.!?]) (?=[A-Z])")
_CLAUSE_BREAK = re.compile(r'(?<=[.!?]) |[;:"“”()]| [\u2014\u2013-]+ |, (?:or |and )?')
# A sentence that says what a skill is not for is full of the words of the skill that is.
_EXCLUSION = re.compile(
    r"^(?:do not|don.t|does not|never|not|skip|avoid using)\b|\b(?:do not|don.t) (?:use|trigger)\b"
    r"|\buse \S+ instead\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class SkillProfile:
    """What matching reads from a skill. A rebuild reuses the work done for an equal profile."""

    name: str
    description: str
    keywords: tuple[str, ...]
    examples: tuple[str, ...]
    counter_examples: tuple[str, ...]

    @cached_property
    def passage(self) -> Passage:
        return Passage.from_texts([self.outline.partition("\n")[0], *self.example_lines])

    @cached_property
    def outline(self) -> str:
        """Return the name and description on one line, then each clause on its own line.

        Empty for a skill with keywords, which take the place of both.
        """
        if self.keywords:
            return ""
        title = _to_one_line(re.sub(r"[-_]", " ", self.name))
        first, *others = _DESCRIPTION_SENTENCE_BREAK.split(_to_one_line(self.description))
        purpose = " ".join([first, *(s for s in others if not _EXCLUSION.search(s))])
        clauses = [c.strip() for c in _CLAUSE_BREAK.split(purpose) if len(extract_stems(c)) > 1]
        return "\n".join(filter(None, [f"{title}: {purpose}", title, *clauses[:_MAX_CLAUSES]]))

    @cached_property
    def outline_stems(self) -> set[str]:
        return extract_stems(self.outline)

    @cached_property
    def example_lines(self) -> tuple[str, ...]:
        return tuple(map(_to_one_line, self.examples))

    @cached_property
    def counter_lines(self) -> tuple[str, ...]:
        return tuple(map(_to_one_line, self.counter_examples))

    @cached_property
    def normalized_examples(self) -> frozenset[str]:
        return frozenset(normalize_request(trim_middle(text)) for text in self.examples)

    @cached_property
    def normalized_counters(self) -> dict[str, str]:
        return {normalize_request(trim_middle(text)): text for text in self.counter_examples}

    @property
    def embedded_texts(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.outline, *self.example_lines, *self.counter_lines)))


def _to_one_line(text: str) -> str:
    return " ".join(trim_middle(text.strip(), _MAX_TEXT_CHARACTERS).split())


_MAX_POSTINGS_READ = 400
_USUAL_LENGTH = 30
_COMMON_WEIGHT = 0.7

_COMMON_PASSAGE = Passage.from_texts([*ORDINARY_REQUESTS, *COMMON_WORDS])
_COMMON_FEATURES = frozenset(
    _COMMON_PASSAGE.words() + _COMMON_PASSAGE.pairs() + _COMMON_PASSAGE.fragments()
)


class WordIndex:
    def __init__(self, passages: Sequence[Passage], previous: "WordIndex | None" = None) -> None:
        self._passages = passages
        self._postings: dict[str, list[int]] = defaultdict(list)
        for position, passage in enumerate(passages):
            for word in set(passage.stems.split()):
                self._postings[word].append(position)
        self._words = {f" {word} ": len(found) for word, found in self._postings.items()}
        # By the number of skills that have a feature. One that a single skill has weighs 1.
        size = len(passages) + 1
        self._rarities = [math.log(size / (count + 0.5), size / 1.5) for count in range(size)]
        # In how many skills each pair and fragment occurs. Only changed skills are counted anew.
        self._pairs: Counter[str] = previous._pairs.copy() if previous else Counter()
        self._fragments: Counter[str] = previous._fragments.copy() if previous else Counter()
        now, before = Counter(passages), Counter(previous._passages if previous else ())
        for passage in (now - before).elements():
            self._pairs.update(passage.pairs())
            self._fragments.update(passage.fragments())
        for passage in (before - now).elements():
            self._pairs.subtract(passage.pairs())
            self._fragments.subtract(passage.fragments())

    def shortlist(self, request: Passage, hidden: Collection[int], count: int) -> list[int]:
        """Return the skills that share the most rare words. Common words are read in part."""
        postings = (self._postings.get(word) for word in dict.fromkeys(request.stems.split()))
        totals: dict[int, float] = defaultdict(float)
        left = max(_MAX_POSTINGS_READ, count * count)
        for positions in sorted(filter(None, postings), key=len):
            rarity = self._rarities[len(positions)]
            for position in islice((p for p in positions if p not in hidden), left):
                totals[position] += rarity
                left -= 1
        return nlargest(count, totals, key=totals.__getitem__)

    def shares_two_words(self, text: str) -> bool:
        """Return whether the text has two distinctive words of any one skill."""
        seen: set[int] = set()
        for word in extract_stems(text) - COMMON_WORDS:
            positions = self._postings.get(word, ())
            if not seen.isdisjoint(positions):
                return True
            seen.update(positions)
        return False

    def measure_overlaps(self, request: Passage, positions: Sequence[int]) -> list[float]:
        """Return the sum of each skill's overlaps in words, in pairs of words and in fragments.

        Most skills share no word with a request. They get 0, which spares most of the work.
        """
        passages = [self._passages[position] for position in positions]
        words = self._weigh(request.words(), self._words)
        overlaps = [_sum_overlap(words, passage.stems, passage.length) for passage in passages]
        if not any(overlaps):
            return overlaps
        pairs = self._weigh(request.pairs(), self._pairs, power=2)
        fragments = self._weigh(request.fragments(), self._fragments)
        for at, passage in enumerate(passages):
            if overlaps[at]:
                overlaps[at] += _sum_overlap(pairs, passage.phrasing, passage.length)
                overlaps[at] += _sum_overlap(fragments, passage.spelling, passage.length)
        return overlaps

    def _weigh(
        self, features: list[str], frequency: Mapping[str, int], power: int = 1
    ) -> list[tuple[str, float]]:
        """Weigh the features that some skill has. A longer request lowers every weight."""
        total, weights = 1.0, []
        for feature in features:
            weight = _COMMON_WEIGHT if feature in _COMMON_FEATURES else 1.0
            if skills := frequency.get(feature):
                weight *= self._rarities[skills]
                weights.append((feature, weight**power))
            total += weight**power
        scale = math.sqrt(total)
        return [(feature, weight / scale) for feature, weight in weights]


def _sum_overlap(weights: list[tuple[str, float]], text: str, length: int) -> float:
    damping = 0.5 + 1.5 * length / _USUAL_LENGTH
    total = 0.0
    for feature, weight in weights:
        if feature in text:
            count = text.count(feature)
            total += weight * count / (count + damping)
    return total
