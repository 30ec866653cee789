"""Weighing words and meaning into one score for each skill that has a chance."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from sotto_app.skills.matching.english import EVERYDAY, stem
from sotto_app.skills.matching.passage import Passage
from sotto_app.skills.matching.pieces import pieces_of
from sotto_app.skills.matching.profile import Profile
from sotto_app.skills.matching.word_index import WordIndex
from sotto_app.skills.matching.words import stems_of

if TYPE_CHECKING:
    from sotto_app.skills.matching.meaning_index import MeaningIndex
    from sotto_app.skills.matching.vectors import Floats

FIRES_AT = 0.5
JUST_SHORT = 0.49

_SMALL_CATALOGUE = 8
_LARGE_CATALOGUE = 80
_USUAL_RUNNER_UP = 0.15  # a small catalogue may have none
_GREATEST_LEAD = 0.3
_CLOSE_IN_MEANING = 0.25
_LIKE_A_COUNTER_EXAMPLE = 0.6


class Signals(NamedTuple):
    words: float  # these three: the overlap of the request's wording with the skill's
    pairs: float
    fragments: float
    meaning: float = 0.0  # the cosine of request and skill
    lead: float = 0.0  # how far that cosine is ahead of every other skill's
    ordinariness: float = 0.0  # the cosine of the request and the nearest that needs no skill
    examples: float = 0.0  # examples bring a skill nearer to every request, fitting or not
    few_rivals: float = 0.0  # the fewer the skills, the less likely is a match by chance
    many_pieces: float = 0.0  # each piece of a long message is another chance of one
    constant: float = 1.0


# Fitted for the best F1 with few false fires; docs/matching.md has the data and the figures.
_HYBRID_WEIGHTS = Signals(
    words=0.61,
    pairs=3.2,
    fragments=2.41,
    meaning=3.24,
    lead=6.23,
    ordinariness=-1.24,
    examples=-0.45,
    few_rivals=0.17,
    many_pieces=-0.57,
    constant=-2.9,
)
_WORD_WEIGHTS = Signals(
    words=1.8, pairs=4.76, fragments=2.5, few_rivals=0.25, many_pieces=-0.26, constant=-2.8
)


@dataclass(frozen=True, slots=True)
class Evidence:
    score: float = 0.0
    shared_words: tuple[str, ...] = ()  # as the request writes them
    close_in_meaning: bool = False
    counter_example: str = ""

    @property
    def distinctive_words(self) -> set[str]:
        return {stem(word) for word in self.shared_words} - EVERYDAY


@dataclass(frozen=True, slots=True)
class Scorer:
    profiles: Sequence[Profile]
    words: WordIndex
    meaning: "MeaningIndex | None" = None

    def score(
        self, text: str, hidden: Collection[int], count: int, wanted: Collection[int]
    ) -> dict[int, Evidence]:
        """By position, the evidence for the wanted skills and for about `count` of the best."""
        each = (count + 1) // 2
        pieces = pieces_of(text)
        vectors = self.meaning.embed(pieces) if self.meaning else [None] * len(pieces)
        rivals = len(self.profiles) - len(hidden)
        best: dict[int, Evidence] = {}
        for piece, vector in zip(pieces, vectors, strict=True):
            request = Passage.of([piece])
            positions = {*wanted, *self.words.shortlist(request, hidden, each)}
            if self.meaning and vector is not None:
                positions.update(self.meaning.shortlist(vector, hidden, each))
            if not positions:
                continue
            measured = self._measure(request, vector, sorted(positions), rivals, len(pieces))
            for position, signals in measured.items():
                found = self._evidence(self.profiles[position], signals, request, vector, rivals)
                if position not in best or found.score > best[position].score:
                    best[position] = found
        return best

    def _measure(
        self,
        request: Passage,
        vector: "Floats | None",
        positions: list[int],
        rivals: int,
        pieces: int,
    ) -> dict[int, Signals]:
        nearness = ordinariness = [0.0] * len(positions)
        if self.meaning and vector is not None:
            nearness = self.meaning.nearness(vector, positions)
            ordinariness = self.meaning.ordinariness(vector, positions)
        runner_up = sorted([*nearness, _USUAL_RUNNER_UP, _USUAL_RUNNER_UP])[-2]
        few_rivals = math.log(_LARGE_CATALOGUE / min(max(rivals, 3), _LARGE_CATALOGUE))
        overlaps = self.words.overlaps(request, positions)
        return {
            position: Signals(
                *overlap,
                meaning=meaning,
                lead=min(max(meaning - runner_up, 0), _GREATEST_LEAD),
                ordinariness=ordinary,
                examples=1 - 2 / (2 + len(self.profiles[position].examples)),
                few_rivals=few_rivals,
                many_pieces=math.log(pieces),
            )
            for position, overlap, meaning, ordinary in zip(
                positions, overlaps, nearness, ordinariness, strict=True
            )
        }

    def _evidence(
        self,
        profile: Profile,
        signals: Signals,
        request: Passage,
        vector: "Floats | None",
        rivals: int,
    ) -> Evidence:
        weights = _HYBRID_WEIGHTS if self.meaning else _WORD_WEIGHTS
        total = sum(weight * signal for weight, signal in zip(weights, signals, strict=True))
        score = 1 / (1 + math.exp(-total)) if profile.outline or profile.examples else 0.0
        written = dict(zip(request.stems.split(), request.spelling.split(), strict=True))
        shared = {s: word for s, word in written.items() if f" {s} " in profile.passage.stems}
        # Word statistics say little about a handful of skills, so there two words are enough.
        if not self.meaning and rivals <= _SMALL_CATALOGUE and _are_enough(shared, profile):
            score = max(score, FIRES_AT + score / 10)
        close = signals.meaning >= _CLOSE_IN_MEANING
        # However rare among the skills, one word such as "answer" or "number" proves nothing.
        if len(shared) == 1 and EVERYDAY.issuperset(shared) and not close:
            score = min(score, JUST_SHORT)
        counter = ""
        if profile.counter_examples:
            likeness = None
            if self.meaning and vector is not None:
                likeness = partial(self.meaning.likeness, vector)
            counter = _counter_example(profile, set(written), likeness)
        return Evidence(score, tuple(shared.values()), close, counter)


def _are_enough(shared: Collection[str], profile: Profile) -> bool:
    """Examples do not count: among their many words, a long request finds two by chance."""
    described = profile.outline_stems
    return len(described.intersection(shared) - EVERYDAY) >= min(2, len(described)) > 0


def _counter_example(
    profile: Profile, stems: set[str], by_meaning: Callable[[str], float] | None
) -> str:
    """The counter-example that the request is most like, if that is what it has of the skill."""

    def likeness(line: str) -> float:
        others = stems_of(line)
        by_words = len(stems & others) / max(len(stems | others), 1)
        return max(by_words, by_meaning(line)) if by_meaning else by_words

    nearest = max(profile.counter_lines, key=likeness)
    if likeness(nearest) < max([_LIKE_A_COUNTER_EXAMPLE, *map(likeness, profile.example_lines)]):
        return ""
    # "Review my pull request" is like "Review my leave request", but "pull" speaks for the skill.
    own = {*profile.passage.stems.split(), *stems_of(" ".join(profile.keywords))}
    return "" if (stems & own) - stems_of(nearest) - EVERYDAY else nearest
