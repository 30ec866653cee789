"""Ranking a catalogue of skills for one text."""

from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Literal, TypeAlias

from sotto_app.skills.matching import verdicts
from sotto_app.skills.matching.caps import DEFAULT_CAPS, Allowance, SkillCaps
from sotto_app.skills.matching.keywords import KeywordIndex
from sotto_app.skills.matching.memory import Memory, digest
from sotto_app.skills.matching.pieces import both_ends, pieces_of
from sotto_app.skills.matching.profile import Profile
from sotto_app.skills.matching.scoring import FIRES_AT, Evidence, Scorer
from sotto_app.skills.matching.vectors import Embedder, Vectors
from sotto_app.skills.matching.verdicts import Match, Verdict
from sotto_app.skills.matching.word_index import WordIndex
from sotto_app.skills.matching.words import wording
from sotto_app.skills.skill import Skill

Allowed: TypeAlias = frozenset[str] | None  # the names of the skills that may fire; None: all

_SHOWN = 10
_CLOSE_SECOND = 0.05
_NEAR_MISS = 0.25
_REMEMBERED_MESSAGES = 12_000  # more than the longest conversation, which would else never hit


class Matcher:
    """A fixed list of skills, ready to be matched. Threads may share it.

    `stored` holds vectors by text, as an earlier matcher with the same model gave them in
    `vectors`. `previous` is the matcher that this one replaces: what it worked out for unchanged
    skills is reused, and so are its vectors if it has the same embedder.
    """

    def __init__(
        self,
        skills: Iterable[Skill],
        embedder: Embedder | None = None,
        *,
        stored: Mapping[str, bytes] | None = None,
        previous: "Matcher | None" = None,
    ) -> None:
        self.skills = tuple(skills)
        self.always_on = tuple(s for s in self.skills if s.always_on and not s.by_name_only)
        known = {profile: profile for profile in previous._profiles} if previous else {}
        self._profiles: list[Profile] = [known.get(p, p) for p in map(Profile.of, self.skills)]
        self._keywords = KeywordIndex([profile.keywords for profile in self._profiles])
        self._examples = _by_wording(profile.examples for profile in self._profiles)
        self._counter_examples = _by_wording(p.counter_examples for p in self._profiles)
        self._scorer = Scorer(self._profiles, WordIndex(self._profiles))
        self._hidden: Memory[frozenset[int]] = Memory(64)
        self._rankings: Memory[tuple[Match, ...]] = Memory(_REMEMBERED_MESSAGES)
        self._source: Vectors | None = None
        self.vectors: dict[str, bytes] = {}  # every vector that the skills need, by text
        if embedder is not None:
            self._add_meaning(embedder, stored or {}, previous)

    def _add_meaning(
        self, embedder: Embedder, stored: Mapping[str, bytes], previous: "Matcher | None"
    ) -> None:
        from sotto_app.skills.matching.meaning_index import MeaningIndex

        if previous and previous._source and previous._source.embedder == embedder:
            self._source = previous._source
            stored = ChainMap(previous.vectors, dict(stored))
        else:
            self._source = Vectors(embedder)
        texts = [text for p in self._profiles for text in p.texts + p.counter_texts]
        self.vectors = self._source.of_skills(texts, stored)
        if self.vectors:
            self._scorer = replace(self._scorer, meaning=MeaningIndex(self._profiles, self.vectors))

    @property
    def kind(self) -> Literal["words", "hybrid"]:
        return "hybrid" if self._source else "words"

    @cached_property
    def by_words(self) -> "Matcher":
        """This matcher without its embedder, for when that fails or would take too long."""
        if not self._source:
            return self
        plain = copy(self)
        plain._source, plain._scorer = None, replace(self._scorer, meaning=None)
        return plain

    def rank(
        self,
        text: str,
        *,
        allowed: Allowed = None,
        limit: int = _SHOWN,
        include: Collection[str] = (),
        caps: SkillCaps | None = DEFAULT_CAPS,
    ) -> list[Match]:
        """The best skills for a conversation's first message: those that fire, then the others.

        The skills named in `include` are listed however poorly they fit.
        """
        wanted = [p for p, s in enumerate(self.skills) if s.name in include] if include else []
        matches = self._judge(both_ends(text), self._hidden_by(allowed), limit, wanted)
        if caps:
            matches = Allowance(caps).admit(matches)
        listed = {id(match.skill) for match in matches}
        matches += [
            Match(skill, 0.0, Verdict.ALWAYS_ON, verdicts.ALWAYS_ON)
            for skill in self.always_on
            if id(skill) not in listed and (allowed is None or skill.name in allowed)
        ]
        matches.sort(key=lambda match: not match.fired)
        return [m for at, m in enumerate(matches) if at < limit or m.skill.name in include]

    def contenders(self, text: str, allowed: Allowed = None) -> tuple[Match, ...]:
        """The skills that fit a message or nearly do, before any cap. The result is remembered."""
        text = both_ends(text)
        key = (digest(text), allowed, self.kind)
        if (remembered := self._rankings.get(key)) is not None:
            return remembered
        matches = self._judge(text, self._hidden_by(allowed), _SHOWN)
        return self._rankings.keep(key, tuple(m for m in matches[:_SHOWN] if m.score >= _NEAR_MISS))

    def remembers(self, text: str, allowed: Allowed = None) -> bool:
        return self._rankings.get((digest(both_ends(text)), allowed, self.kind)) is not None

    def embeds(self) -> bool:
        """Whether a new message goes to the embedder, which skills with keywords alone spare."""
        return self._scorer.meaning is not None

    def _hidden_by(self, allowed: Allowed) -> frozenset[int]:
        if allowed is None:
            return frozenset()
        if (hidden := self._hidden.get(allowed)) is not None:
            return hidden
        hidden = frozenset(p for p, skill in enumerate(self.skills) if skill.name not in allowed)
        return self._hidden.keep(allowed, hidden)

    def _judge(
        self, text: str, hidden: frozenset[int], count: int, wanted: Sequence[int] = ()
    ) -> list[Match]:
        evidence = self._weigh(text, hidden, max(count, _SHOWN))
        keywords = self._keywords.find(text)
        worded = wording(text)
        examples = self._examples.get(worded, {})
        for position, counter in self._counter_examples.get(worded, {}).items():
            found = evidence.get(position, Evidence(0.0))
            evidence[position] = replace(found, counter_example=counter)
        # In a short catalogue the author expects to see every skill, keywords or not.
        positions = {*evidence, *keywords, *examples, *wanted, *range(len(self.skills))[:count]}
        judged = [
            (self._match(p, found, keywords.get(p, []), p in examples), found)
            for p in sorted(positions - hidden)
            for found in [evidence.get(p, Evidence(0.0))]
        ]
        judged.sort(key=lambda pair: (-pair[0].score, pair[0].skill.name))
        return sorted(_contested(judged), key=lambda match: not match.fired)

    def _weigh(self, text: str, hidden: frozenset[int], count: int) -> dict[int, Evidence]:
        pieces = pieces_of(text)
        embeds = self._source and self.embeds()
        vectors = (
            self._source.of_message(pieces) if embeds and self._source else [b""] * len(pieces)
        )
        best: dict[int, Evidence] = {}
        for piece, vector in zip(pieces, vectors, strict=True):
            for position, found in self._scorer.score(piece, vector, hidden, count).items():
                if position not in best or found.score > best[position].score:
                    best[position] = found
        return best

    def _match(self, position: int, found: Evidence, hits: list[str], is_example: bool) -> Match:
        skill, keywords = self.skills[position], self._profiles[position].keywords
        score = 1.0 if is_example else 1 - 0.1 / len(hits) if hits else found.score
        if skill.by_name_only:
            verdict, reason = Verdict.BY_NAME_ONLY, verdicts.BY_NAME_ONLY
        elif skill.always_on:
            verdict, reason = Verdict.ALWAYS_ON, verdicts.ALWAYS_ON
        elif found.counter_example:
            verdict = Verdict.COUNTER_EXAMPLE
            reason = verdicts.counter_example(found.counter_example)
        elif is_example:
            verdict, reason = Verdict.EXAMPLE, verdicts.EXAMPLE
        elif hits:
            verdict, reason = Verdict.KEYWORD, verdicts.keyword_found(hits)
        elif score >= FIRES_AT:
            verdict, reason = Verdict.FITS, verdicts.fits(found)
        elif keywords:
            verdict, reason = Verdict.NO_KEYWORD, verdicts.no_keyword(keywords)
        else:
            verdict, reason = Verdict.TOO_WEAK, verdicts.too_weak(found)
        return Match(skill, round(score, 3), verdict, reason)


def _contested(judged: list[tuple[Match, Evidence]]) -> Iterable[Match]:
    """Of the skills that merely fit, only the best and those close behind it fire."""
    best = next((m for m, _ in judged if m.verdict in (Verdict.EXAMPLE, Verdict.FITS)), None)
    for match, found in judged:
        if best and match.verdict is Verdict.FITS and match.score < best.score - _CLOSE_SECOND:
            reason = verdicts.outranked(found, best.skill.name)
            yield replace(match, verdict=Verdict.OUTRANKED, reason=reason)
        else:
            yield match


def _by_wording(texts_by_skill: Iterable[Sequence[str]]) -> dict[str, dict[int, str]]:
    owners: dict[str, dict[int, str]] = defaultdict(dict)
    for position, texts in enumerate(texts_by_skill):
        for text in texts:
            owners[wording(both_ends(text))][position] = text
    return owners
