"""Ranking a catalogue of skills for one text."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Literal, TypeAlias

from sotto_app.skills.matching import verdicts
from sotto_app.skills.matching.caps import DEFAULT_CAPS, Allowance, SkillCaps
from sotto_app.skills.matching.embedder import Embedder
from sotto_app.skills.matching.keywords import KeywordIndex
from sotto_app.skills.matching.memory import Memory, digest
from sotto_app.skills.matching.pieces import both_ends
from sotto_app.skills.matching.profile import Profile
from sotto_app.skills.matching.scoring import FIRES_AT, Evidence, Scorer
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
        self._wordings: dict[str, set[int]] = defaultdict(set)
        for position, profile in enumerate(self._profiles):
            for worded in (*profile.example_wordings, *profile.counter_wordings):
                self._wordings[worded].add(position)
        self._hidden: Memory[frozenset[int]] = Memory(64)
        self._rankings: Memory[tuple[Match, ...]] = Memory(_REMEMBERED_MESSAGES)
        self.kind: Literal["words", "hybrid"] = "words" if embedder is None else "hybrid"

        before = previous._scorer if previous else None
        words = WordIndex([p.passage for p in self._profiles], before.words if before else None)
        self._scorer: Scorer = Scorer(self._profiles, words)
        if embedder is not None and any(profile.embedded_texts for profile in self._profiles):
            from sotto_app.skills.matching.meaning_index import MeaningIndex  # loads numpy

            earlier = before.meaning if before else None
            meaning = MeaningIndex(self._profiles, embedder, stored or {}, earlier)
            self._scorer = replace(self._scorer, meaning=meaning)

    @property
    def vectors(self) -> Mapping[str, bytes]:
        """Every vector that this matcher needs, by text: what to store for the next one."""
        return self._scorer.meaning.vectors if self._scorer.meaning else {}

    @cached_property
    def by_words(self) -> "Matcher":
        """This matcher without its embedder, for when that fails or would take too long."""
        plain = copy(self)
        plain.kind, plain._scorer = "words", replace(self._scorer, meaning=None)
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
        wanted: Sequence[int] = range(len(self.skills))
        if len(self.skills) > limit:
            wanted = [p for p in wanted if self.skills[p].name in include] if include else []
        matches = self._judge(both_ends(text), self._hidden_by(allowed), max(limit, _SHOWN), wanted)
        if caps:
            matches = Allowance(caps).admit(matches)
        listed = {id(match.skill) for match in matches}
        matches += [
            Match(skill, 0.0, Verdict.ALWAYS_ON, verdicts.ALWAYS_ON)
            for skill in self.always_on
            if id(skill) not in listed and (allowed is None or skill.name in allowed)
        ]
        matches.sort(key=lambda match: -match.score)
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
        keywords = self._keywords.find(text)
        worded = wording(text)
        positions = {*wanted, *keywords, *self._wordings.get(worded, ())}
        positions -= hidden
        evidence = self._scorer.score(text, hidden, count, positions)
        evidence = dict.fromkeys(positions, Evidence()) | evidence
        judged = [
            (self._match(position, found, keywords.get(position, []), worded), found)
            for position, found in sorted(evidence.items())
        ]
        judged.sort(key=lambda pair: (-pair[0].score, pair[0].skill.name))
        return sorted(_contested(judged), key=lambda match: -match.score)

    def _match(self, position: int, found: Evidence, hits: list[str], worded: str) -> Match:
        skill, profile = self.skills[position], self._profiles[position]
        is_example = worded in profile.example_wordings
        counter = profile.counter_wordings.get(worded, "" if is_example else found.counter_example)
        score = 1.0 if is_example else 1 - 0.1 / len(hits) if hits else found.score
        if skill.by_name_only:
            verdict, reason = Verdict.BY_NAME_ONLY, verdicts.BY_NAME_ONLY
        elif skill.always_on:
            verdict, reason = Verdict.ALWAYS_ON, verdicts.ALWAYS_ON
        elif counter:
            verdict, reason = Verdict.COUNTER_EXAMPLE, verdicts.counter_example(counter)
        elif is_example:
            verdict, reason = Verdict.EXAMPLE, verdicts.EXAMPLE
        elif hits:
            verdict, reason = Verdict.KEYWORD, verdicts.keyword_found(hits)
        elif score >= FIRES_AT:
            verdict, reason = Verdict.FITS, verdicts.fits(found)
        elif profile.keywords:
            verdict, reason = Verdict.NO_KEYWORD, verdicts.no_keyword(profile.keywords)
        else:
            verdict, reason = Verdict.TOO_WEAK, verdicts.too_weak(found)
        return Match(skill, round(score, 3), verdict, reason)


def _contested(judged: list[tuple[Match, Evidence]]) -> Iterable[Match]:
    """A skill that fits less well than the best fires only for another part of the request."""
    best: Match | None = None
    claimed: set[str] = set()
    for match, found in judged:
        if best and match.verdict is Verdict.FITS:
            is_close = match.score >= best.score - _CLOSE_SECOND
            if not is_close and len(found.distinctive_words - claimed) < 2:
                reason = verdicts.outranked(found, best.skill.name)
                match = replace(match, verdict=Verdict.OUTRANKED, reason=reason)
        if match.verdict in (Verdict.EXAMPLE, Verdict.FITS):
            best = best or match
            claimed |= found.distinctive_words
        yield match
