"""How much of a request's wording each skill shares, weighed as in BM25."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from heapq import nlargest
from itertools import islice
from typing import TypeAlias

from sotto_app.skills.matching.background import ORDINARY
from sotto_app.skills.matching.english import EVERYDAY
from sotto_app.skills.matching.passage import Passage

Overlap: TypeAlias = tuple[float, float, float]

_POSTINGS_READ = 400
_USUAL_LENGTH = 30
_EVERYDAY_WEIGHT = 0.7

_PLAIN = Passage.of([*ORDINARY, *EVERYDAY])
_EVERYDAY = frozenset(_PLAIN.words() + _PLAIN.pairs() + _PLAIN.fragments())


class WordIndex:
    def __init__(self, passages: Sequence[Passage], previous: "WordIndex | None" = None) -> None:
        self._passages = passages
        self._postings: dict[str, list[int]] = defaultdict(list)
        for position, passage in enumerate(passages):
            for word in set(passage.stems.split()):
                self._postings[word].append(position)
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
        """The skills that share the most rare words. Common words are read only in part."""
        postings = (self._postings.get(word) for word in dict.fromkeys(request.stems.split()))
        totals: dict[int, float] = defaultdict(float)
        left = max(_POSTINGS_READ, count * count)
        for positions in sorted(filter(None, postings), key=len):
            rarity = self._rarity(len(positions))
            for position in islice((p for p in positions if p not in hidden), left):
                totals[position] += rarity
                left -= 1
        return nlargest(count, totals, key=totals.__getitem__)

    def overlaps(self, request: Passage, positions: Sequence[int]) -> list[Overlap]:
        """For each of these skills, its overlap in words, in pairs of words and in fragments."""
        words = self._weigh({w: len(self._postings.get(w.strip(), ())) for w in request.words()})
        pairs = self._weigh({pair: self._pairs[pair] for pair in request.pairs()}, power=2)
        fragments = self._weigh({run: self._fragments[run] for run in request.fragments()})
        return [
            (
                math.sqrt(_overlap(words, passage.stems, passage.length)),
                _overlap(pairs, passage.phrasing, passage.length),
                _overlap(fragments, passage.spelling, passage.length),
            )
            for passage in (self._passages[position] for position in positions)
        ]

    def _weigh(self, holders: dict[str, int], power: int = 1) -> list[tuple[str, float]]:
        """The features that some skill has, each with a weight that a longer request lowers."""
        rarities = {n: self._rarity(max(n, 1)) / self._rarity(1) for n in set(holders.values())}
        weights = {
            feature: (rarities[n] * (_EVERYDAY_WEIGHT if feature in _EVERYDAY else 1)) ** power
            for feature, n in holders.items()
        }
        scale = math.sqrt(1 + sum(weights.values()))
        return [(feature, weights[feature] / scale) for feature, n in holders.items() if n]

    def _rarity(self, holders: int) -> float:
        return math.log((len(self._passages) + 1) / (holders + 0.5))


def _overlap(weights: list[tuple[str, float]], text: str, length: int) -> float:
    damping = 0.5 + 1.5 * length / _USUAL_LENGTH
    total = 0.0
    for feature, weight in weights:
        if count := text.count(feature):
            total += weight * count / (count + damping)
    return total
