"""Scoring skills by words and meaning, explaining each verdict, and capping what fires."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, StrEnum
from functools import lru_cache
from operator import attrgetter, mul
from typing import NamedTuple

from sotto_app.core.messages import estimate_tokens, take_tokens
from sotto_app.skills.matching.meaning import Floats, MeaningIndex
from sotto_app.skills.matching.word_index import Passage, SkillProfile, WordIndex
from sotto_app.skills.skill import Skill
from sotto_app.skills.words import COMMON_WORDS, extract_excerpts, extract_stems, stem

THRESHOLD = 0.5
_BELOW_THRESHOLD = 0.49

_SMALL_CATALOGUE = 8
_LARGE_CATALOGUE = 80
_CLOSE_IN_MEANING = 0.25
_CLEAR_LEAD = 0.4
_LIKE_A_COUNTER_EXAMPLE = 0.6

# Logits by words and tokens between these bounds are left to the model. The lower one is for a
# large catalogue. Among few skills every logit is higher, and so is that bound.
_DOUBTFUL_LOGITS = (-2.7, 1.5)
_MAX_EMBEDDED_EXCERPTS = 2
LOGIT_SCALE = 3  # spreads the scores, which would otherwise crowd at 0 and 1


class Depth(IntEnum):
    """How closely a message is read. Each level includes the ones before it."""

    KEYWORDS = 0
    TOKENS = 1
    MODEL = 2


class Signals(NamedTuple):
    wording: float  # the overlap of the request's wording with the skill's
    meaning: float  # the cosine of request and skill
    examples: float  # examples bring a skill nearer to every request, fitting or not
    few_rivals: float  # the fewer the skills, the less likely is a match by chance
    constant: float = 1.0


# `python -m benchmarks.matching.fit` prints these.
WEIGHTS = {
    "words": Signals(7.4, 0.0, 0.0, 0.6, -7.2),
    "tokens": Signals(4.9, 6.9, -1.4, 0.6, -7.6),
    "model": Signals(4.1, 13.8, -1.8, 0.7, -8.5),
    "multilingual": Signals(0.0, 20.2, -1.7, 0.7, -8.6),
}


@dataclass(frozen=True, slots=True)
class Evidence:
    score: float = 0.0
    shared_words: tuple[str, ...] = ()  # as the request writes them
    close_in_meaning: bool = False
    counter_example: str = ""

    @property
    def distinctive_words(self) -> set[str]:
        return {stem(word) for word in self.shared_words} - COMMON_WORDS


@dataclass(frozen=True, slots=True)
class _Search:
    hidden: Collection[int]
    count: int
    wanted: Collection[int]
    floor: float
    excerpts: int


@dataclass(frozen=True, slots=True)
class Scorer:
    profiles: Sequence[SkillProfile]
    words: WordIndex
    meaning: MeaningIndex | None = None
    tokens: MeaningIndex | None = None  # a rough meaning, at a small part of the model's cost
    is_multilingual: bool = False

    def score(
        self,
        text: str,
        hidden: Collection[int],
        count: int,
        wanted: Collection[int],
        depth: Depth = Depth.MODEL,
        floor: float = 0.0,
    ) -> tuple[dict[int, Evidence], bool]:
        """Return evidence by position, and whether the model would have nothing to add.

        The evidence is for the wanted skills, and for about `count` others that reach `floor`.
        """
        excerpts = extract_excerpts(text)
        search = _Search(hidden, (count + 1) // 2, wanted, floor, len(excerpts))
        rivals = len(self.profiles) - len(hidden)
        scored, doubtful = [], {}
        for excerpt in excerpts:
            request = Passage.from_texts([excerpt])
            if self.tokens:
                vector = self.tokens.embed_uncached(excerpt)
                found = self._score_excerpt(request, "tokens", self.tokens, vector, search)
            else:
                found = self._score_excerpt(request, "words", None, None, search)
            if self.meaning and (not self.tokens or _is_doubtful(found.values(), rivals)):
                best_score = max((evidence.score for evidence in found.values()), default=0.0)
                doubtful[excerpt] = (best_score, request)
            # The multilingual model ignores words, so a skill in the request's language needs both.
            if excerpt not in doubtful or depth < Depth.MODEL or self.is_multilingual:
                scored.append(found)
        if self.meaning and doubtful and depth is Depth.MODEL:
            kind = "multilingual" if self.is_multilingual else "model"
            embedded = sorted(doubtful, key=lambda excerpt: -doubtful[excerpt][0])
            if self.tokens:
                del embedded[_MAX_EMBEDDED_EXCERPTS:]
            for excerpt, vector in zip(embedded, self.meaning.embed(embedded), strict=True):
                _, request = doubtful[excerpt]
                scored.append(self._score_excerpt(request, kind, self.meaning, vector, search))
        best: dict[int, Evidence] = {}
        for found in scored:
            for position, evidence in found.items():
                if position not in best or evidence.score > best[position].score:
                    best[position] = evidence
        return best, depth is Depth.MODEL or not doubtful

    def measure_signals(
        self,
        request: Passage,
        index: MeaningIndex | None,
        vector: Floats | None,
        positions: Sequence[int],
        rivals: int,
    ) -> list[Signals]:
        nearness = index.measure_nearness(vector, positions) if index else [0.0] * len(positions)
        few_rivals = _measure_few_rivals(rivals)
        overlaps = self.words.measure_overlaps(request, positions)
        return [
            Signals(wording, meaning, 1 - 2 / (2 + len(self.profiles[p].examples)), few_rivals)
            for p, wording, meaning in zip(positions, overlaps, nearness, strict=True)
        ]

    def _score_excerpt(
        self,
        request: Passage,
        kind: str,
        index: MeaningIndex | None,
        vector: Floats | None,
        search: _Search,
    ) -> dict[int, Evidence]:
        rivals = len(self.profiles) - len(search.hidden)
        if len(self.profiles) <= 2 * search.count:
            positions = [p for p in range(len(self.profiles)) if p not in search.hidden]
        else:
            near = index.shortlist(vector, search.hidden, search.count) if index else ()
            sharing = self.words.shortlist(request, search.hidden, search.count)
            positions = sorted({*search.wanted, *near, *sharing})
        if not positions:
            return {}
        written = dict(zip(request.stems.split(), request.spelling.split(), strict=True))
        measured = self.measure_signals(request, index, vector, positions, rivals)
        paraphrased = _find_paraphrased(measured)
        found = {}
        for position, signals in zip(positions, measured, strict=True):
            profile = self.profiles[position]
            # Each excerpt of a long message is another chance of a false match.
            total = sum(map(mul, WEIGHTS[kind], signals)) - math.log(search.excerpts)
            score = _to_score(total)
            # The weights lean on words, so they miss a paraphrase. Tokens only suspect one.
            if signals is paraphrased and kind != "multilingual":
                score = max(score, THRESHOLD + score / 10 if kind == "model" else _BELOW_THRESHOLD)
            if not profile.outline and not profile.examples:
                score = 0.0
            # Word statistics say little about a handful of skills, so there two words are enough.
            is_small = not self.meaning and rivals <= _SMALL_CATALOGUE
            if is_small and _shares_enough_words(written, profile):
                score = max(score, THRESHOLD + score / 10)
            if score < search.floor and position not in search.wanted:
                continue
            shared = {s: word for s, word in written.items() if f" {s} " in profile.passage.stems}
            close = signals.meaning >= _CLOSE_IN_MEANING
            # However rare among the skills, one word such as "answer" or "number" proves nothing.
            if len(shared) == 1 and COMMON_WORDS.issuperset(shared) and not close:
                score = min(score, _BELOW_THRESHOLD)
            counter = ""
            if profile.counter_examples and (score >= THRESHOLD or position in search.wanted):
                cosines = index.measure_likeness(vector, position) if index else {}
                # A counter-example needs more likeness against a keyword, and in another language,
                # where no shared word can speak for the skill.
                meaning = None
                if kind in ("tokens", "model") and score >= THRESHOLD and not profile.keywords:
                    meaning = signals.meaning
                counter = _find_counter_example(profile, set(written), cosines, meaning)
            found[position] = Evidence(score, tuple(shared.values()), close, counter)
        return found


def _measure_few_rivals(rivals: int) -> float:
    return math.log(_LARGE_CATALOGUE / min(max(rivals, 3), _LARGE_CATALOGUE))


def _to_score(logit: float) -> float:
    return 1 / (1 + math.exp(-logit / LOGIT_SCALE))


def _find_paraphrased(measured: Sequence[Signals]) -> Signals | None:
    """Return the signals of a skill that shares no word, but is far the nearest in meaning."""
    *others, nearest = sorted(measured, key=attrgetter("meaning"))
    second = max(others[-1].meaning, 0.0) if others else 0.0
    if nearest.wording or nearest.meaning - second < _CLEAR_LEAD:
        return None
    return nearest


def _is_doubtful(found: Collection[Evidence], rivals: int) -> bool:
    """Return False if no skill comes near firing, or if one fits well and nothing contests it."""
    if any(evidence.counter_example and evidence.score >= THRESHOLD for evidence in found):
        return True
    low, high = _DOUBTFUL_LOGITS
    low += WEIGHTS["tokens"].few_rivals * _measure_few_rivals(rivals)
    second, first = sorted([0.0, 0.0, *(evidence.score for evidence in found)])[-2:]
    return first >= _to_score(low) and (first < _to_score(high) or second >= THRESHOLD)


def _shares_enough_words(shared: Collection[str], profile: SkillProfile) -> bool:
    """Count the description's words only: a long request finds two in examples by chance."""
    described = profile.outline_stems
    return len(described.intersection(shared) - COMMON_WORDS) >= min(2, len(described)) > 0


_extract_line_stems = lru_cache(maxsize=1_024)(extract_stems)


def _find_counter_example(
    profile: SkillProfile, stems: set[str], cosines: Mapping[str, float], meaning: float | None
) -> str:
    """Return the counter-example that explains the request's likeness to the skill, if any.

    It must be nearer than `meaning`, the cosine with the skill as a whole. Without that, it must
    be much like the request, and nearer than every example.
    """

    def measure_likeness(line: str) -> float:
        others = _extract_line_stems(line)
        return max(len(stems & others) / max(len(stems | others), 1), cosines.get(line, 0.0))

    nearest = max(profile.counter_lines, key=measure_likeness)
    if meaning is None:
        meaning = max([_LIKE_A_COUNTER_EXAMPLE, *map(measure_likeness, profile.example_lines)])
    if measure_likeness(nearest) < meaning:
        return ""
    # "Review my pull request" is like "Review my leave request", but "pull" speaks for the skill.
    own = {*profile.passage.stems.split(), *extract_stems(" ".join(profile.keywords))}
    return "" if (stems & own) - extract_stems(nearest) - COMMON_WORDS else nearest


_MAX_LISTED = 6
_MAX_QUOTED_CHARACTERS = 80


class Verdict(StrEnum):
    ALWAYS_ON = "always_on"
    EXAMPLE = "example"
    KEYWORD = "keyword"
    FITS = "fits"
    TOO_WEAK = "too_weak"
    OUTRANKED = "outranked"
    OVER_CAP = "over_cap"
    COUNTER_EXAMPLE = "counter_example"
    NO_KEYWORD = "no_keyword"
    BY_NAME_ONLY = "by_name_only"


_FIRING = {Verdict.ALWAYS_ON, Verdict.EXAMPLE, Verdict.KEYWORD, Verdict.FITS}


@dataclass(frozen=True, slots=True)
class Match:
    skill: Skill
    score: float  # from 0 to 1
    verdict: Verdict
    reason: str

    def __post_init__(self) -> None:
        """Move the score to the verdict's side of the threshold, as a rule may overrule it."""
        score = max(self.score, THRESHOLD) if self.fired else min(self.score, _BELOW_THRESHOLD)
        object.__setattr__(self, "score", score)

    @property
    def fired(self) -> bool:
        return self.verdict in _FIRING


ALWAYS_ON_REASON = "This skill is always on."
EXAMPLE_REASON = "The request is one of this skill's examples."
BY_NAME_ONLY_REASON = "This skill is used only when a request names it in its skills field."


def explain_keyword(keywords: Sequence[str]) -> str:
    return f"The request contains the {_format_list('keyword', keywords)}."


def explain_no_keyword(keywords: Sequence[str]) -> str:
    return (
        f"This skill waits for its {_format_list('keyword', keywords, 'or')}, which the request "
        "does not contain. Keywords take the place of the description."
    )


def explain_counter_example(text: str) -> str:
    return f"The request is like this skill's counter-example {_quote(text)}."


def explain_fit(evidence: Evidence) -> str:
    return f"The request {_describe_overlap(evidence)}."


def explain_weak_fit(evidence: Evidence) -> str:
    if not evidence.shared_words and not evidence.close_in_meaning:
        return "The request has too little in common with this skill's description and examples."
    return (
        f"The request {_describe_overlap(evidence)}, but that is too weak a match: "
        f"it scores {min(evidence.score, _BELOW_THRESHOLD):.2f} and needs {THRESHOLD:.2f}."
    )


def explain_outranked(evidence: Evidence, winner: str) -> str:
    return f"The request {_describe_overlap(evidence)}, but {_quote(winner)} fits it better."


def _describe_overlap(evidence: Evidence) -> str:
    if not evidence.shared_words:
        return "is close to this skill in meaning"
    words = _format_list("word", evidence.shared_words)
    if evidence.close_in_meaning:
        return f"is close to this skill in meaning and shares the {words} with it"
    return f"shares the {words} with this skill"


def _format_list(noun: str, items: Sequence[str], joiner: str = "and") -> str:
    shown = [_quote(item) for item in items[:_MAX_LISTED]]
    if len(items) > _MAX_LISTED:
        shown.append(f"{len(items) - _MAX_LISTED} more")
    if len(shown) == 1:
        return f"{noun} {shown[0]}"
    return f"{noun}s {', '.join(shown[:-1])} {joiner} {shown[-1]}"


def _quote(text: str) -> str:
    cut = "…" if len(text) > _MAX_QUOTED_CHARACTERS else ""
    return f"“{' '.join(text[:_MAX_QUOTED_CHARACTERS].split())}{cut}”"


_CUT_NOTICE = "\n\n[The rest of this skill is left out: it is too long.]"

_count_tokens = lru_cache(maxsize=256)(estimate_tokens)


@dataclass(frozen=True, slots=True)
class SkillCaps:
    """Skills that are named or always on were asked for, so they stand outside these caps."""

    count: int = 8
    tokens: int = 20_000
    per_message: int = 3  # so that the first message leaves room for later topics


DEFAULT_CAPS = SkillCaps()


class SkillBudget:
    """What is left of the caps as a conversation goes on. A skill once let in is never put out."""

    def __init__(self, caps: SkillCaps) -> None:
        self._caps = caps
        self._count = 0
        self._tokens = 0

    @property
    def is_spent(self) -> bool:
        return self._count >= self._caps.count

    def admit(self, matches: Iterable[Match]) -> list[Match]:
        """Return one message's matches, best first, marking any that the caps leave out."""
        before, admitted = self._count, []
        for match in matches:
            if match.fired and match.verdict is not Verdict.ALWAYS_ON:
                match = self._admit(match, self._count - before)
            admitted.append(match)
        return admitted

    def _admit(self, match: Match, ahead: int) -> Match:
        caps = self._caps
        if self.is_spent:
            return _refuse(match, f"the conversation has reached its limit of {caps.count} skills")
        if ahead >= caps.per_message:
            return _refuse(match, f"one message gets only its best {caps.per_message} skills")
        size, room = _count_tokens(match.skill.body), caps.tokens - self._tokens
        if size > room:
            # A skill that could never fit serves better in part than not at all.
            if ahead or size <= caps.tokens or room <= caps.tokens // 2:
                left = f"only {room:,} of the {caps.tokens:,} allowed for skills are left"
                return _refuse(match, f"it is about {size:,} tokens long and {left}")
            match = _cut(match, size, room)
        self._count += 1
        self._tokens += min(size, room)
        return match


def _refuse(match: Match, why: str) -> Match:
    return replace(match, verdict=Verdict.OVER_CAP, reason=f"This skill fits, but {why}.")


def _cut(match: Match, size: int, room: int) -> Match:
    kept = take_tokens(match.skill.body, max(room - _count_tokens(_CUT_NOTICE), 0))
    reason = (
        f"{match.reason} Only its start is sent: it is about {size:,} tokens long, "
        f"and the limit leaves room for {room:,}."
    )
    return replace(match, skill=replace(match.skill, body=kept + _CUT_NOTICE), reason=reason)
