"""Weighing words and meaning into one score for each skill."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sotto_app.skills.matching.profile import Profile
from sotto_app.skills.matching.word_index import WordIndex
from sotto_app.skills.matching.words import terms_of

if TYPE_CHECKING:
    from sotto_app.skills.matching.meaning_index import MeaningIndex

FIRES_AT = 0.5


@dataclass(frozen=True, slots=True)
class Evidence:
    score: float
    shared_words: tuple[str, ...] = ()
    close_in_meaning: bool = False
    counter_example: str = ""


@dataclass(frozen=True, slots=True)
class Scorer:
    profiles: Sequence[Profile]
    words: WordIndex
    meaning: "MeaningIndex | None" = None

    def score(
        self, piece: str, vector: bytes, hidden: Collection[int], count: int
    ) -> dict[int, Evidence]:
        terms = dict(terms_of(piece))
        scores = {p: s / (s + 7) for p, s in self.words.scores(terms, hidden).items()}
        if self.meaning:
            scores = {
                p: min(0.99, (near + scores.get(p, 0) * 0.85) / 1.44)
                for p, near in enumerate(self.meaning.scores(vector).tolist())
                if p not in hidden
            }
        return {
            p: Evidence(
                max(scores[p], 0),
                tuple(w for t, w in terms.items() if t in self.profiles[p].term_counts),
                self.meaning is not None,
            )
            for p in sorted(scores, key=lambda p: -scores[p])[:count]
        }
