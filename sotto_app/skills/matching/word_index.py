"""Scoring skills by the words that they share with a request (BM25)."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

from sotto_app.skills.matching.profile import Profile


class WordIndex:
    def __init__(self, profiles: Sequence[Profile]) -> None:
        self._size = len(profiles)
        self._weights: dict[str, dict[int, float]] = defaultdict(dict)
        for position, profile in enumerate(profiles):
            damping = 1.2 * (0.25 + 0.75 * profile.term_counts.total() / 40)
            for term, count in profile.term_counts.items():
                self._weights[term][position] = 2.2 * count / (count + damping)

    def scores(self, terms: Collection[str], hidden: Collection[int]) -> dict[int, float]:
        scores: dict[int, float] = defaultdict(float)
        for term in terms:
            weights = self._weights.get(term, {})
            rarity = math.log((self._size + 80) / (len(weights) + 0.5)) * min(1, 12 / len(terms))
            for position, weight in weights.items():
                if position not in hidden:
                    scores[position] += rarity * weight
        return scores
