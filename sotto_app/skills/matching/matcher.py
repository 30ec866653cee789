"""Ranking skills for one text, and choosing the skills of a whole conversation."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from time import monotonic
from typing import Literal, NamedTuple, TypeAlias

from sotto_app.core.messages import Message, extract_text
from sotto_app.core.plan import NearMiss, SkillChoice, SkillUse
from sotto_app.skills.matching.meaning import Embedder, LRUCache, MeaningIndex, hash_text
from sotto_app.skills.matching.scoring import (
    ALWAYS_ON_REASON,
    BY_NAME_ONLY_REASON,
    DEFAULT_CAPS,
    EXAMPLE_REASON,
    THRESHOLD,
    Depth,
    Evidence,
    Match,
    Scorer,
    SkillBudget,
    SkillCaps,
    Verdict,
    explain_counter_example,
    explain_fit,
    explain_keyword,
    explain_no_keyword,
    explain_outranked,
    explain_weak_fit,
)
from sotto_app.skills.matching.word_index import KeywordIndex, SkillProfile, WordIndex
from sotto_app.skills.skill import Skill
from sotto_app.skills.words import (
    extract_request,
    extract_stems,
    fold,
    is_foreign,
    normalize_request,
    trim_middle,
)

Allowed: TypeAlias = frozenset[str] | None  # the names of the skills that may fire; None: all

_MAX_RANKED = 10
_CLOSE_SECOND = 0.05
_MIN_NEAR_MISS_SCORE = 0.25
_MAX_CACHED_MESSAGES = 12_000
_MAX_SKILLS_BY_TOKENS = 300  # Among more, nearly every request is doubtful.
_SCREENED_CHARACTERS = 400


class Reading(NamedTuple):
    """The skills that fit a message or nearly do, before any cap."""

    candidates: tuple[Match, ...]
    is_final: bool  # A closer reading would give the same.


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
        self._profiles: list[SkillProfile] = [
            known.get(p, p) for p in map(_build_profile, self.skills)
        ]
        self._keywords = KeywordIndex([profile.keywords for profile in self._profiles])
        self._by_example: dict[str, set[int]] = defaultdict(set)
        for position, profile in enumerate(self._profiles):
            for normalized in (*profile.normalized_examples, *profile.normalized_counters):
                self._by_example[normalized].add(position)
        self._hidden: LRUCache[frozenset[int]] = LRUCache(64)
        self.readings: LRUCache[Reading] = LRUCache(_MAX_CACHED_MESSAGES)
        self.kind: Literal["words", "hybrid"] = "words" if embedder is None else "hybrid"

        before = previous.scorer if previous else None
        words = WordIndex([p.passage for p in self._profiles], before.words if before else None)
        self.scorer: Scorer = Scorer(self._profiles, words)
        if embedder is not None and any(profile.embedded_texts for profile in self._profiles):
            earlier = before.meaning if before else None
            meaning = MeaningIndex(self._profiles, embedder, stored or {}, earlier)
            tokens = None
            token_embedder = getattr(embedder, "token_embedder", None)
            if token_embedder and len(self.skills) <= _MAX_SKILLS_BY_TOKENS:
                tokens = MeaningIndex(
                    self._profiles, token_embedder, {}, before.tokens if before else None
                )
            is_multilingual = getattr(embedder, "is_multilingual", False)
            self.scorer = Scorer(self._profiles, words, meaning, tokens, is_multilingual)

    @property
    def vectors(self) -> Mapping[str, bytes]:
        """Return this matcher's vectors by text, to be stored for the next matcher."""
        return self.scorer.meaning.vectors if self.scorer.meaning else {}

    @cached_property
    def by_words(self) -> "Matcher":
        """Return this matcher without its embedder, for when that fails or is too slow."""
        plain = copy(self)
        plain.kind, plain.scorer = "words", Scorer(self._profiles, self.scorer.words)
        return plain

    def rank(
        self,
        text: str,
        *,
        allowed: Allowed = None,
        limit: int = _MAX_RANKED,
        include: Collection[str] = (),
        caps: SkillCaps | None = DEFAULT_CAPS,
    ) -> list[Match]:
        """Rank skills for a conversation's first message, with the ones that fire first.

        The skills named in `include` are listed however poorly they fit.
        """
        wanted: Sequence[int] = range(len(self.skills))
        if len(self.skills) > limit:
            wanted = [p for p in wanted if self.skills[p].name in include] if include else []
        matches, _ = self._judge(
            text, extract_request(text), allowed, max(limit, _MAX_RANKED), wanted
        )
        if caps:
            matches = SkillBudget(caps).admit(matches)
        listed = {id(match.skill) for match in matches}
        matches += [
            Match(skill, 0.0, Verdict.ALWAYS_ON, ALWAYS_ON_REASON)
            for skill in self.always_on
            if id(skill) not in listed and (allowed is None or skill.name in allowed)
        ]
        matches.sort(key=lambda match: -match.score)
        return [m for at, m in enumerate(matches) if at < limit or m.skill.name in include]

    def read(self, text: str, request: str, allowed: Allowed, depth: Depth) -> Reading:
        """Read a message, of which `request` is the part that the person asked."""
        matches, is_final = self._judge(
            text, request, allowed, depth=depth, floor=_MIN_NEAR_MISS_SCORE
        )
        near = (match for match in matches[:_MAX_RANKED] if match.score >= _MIN_NEAR_MISS_SCORE)
        return Reading(tuple(near), is_final)

    def _find_hidden(self, allowed: Allowed) -> frozenset[int]:
        if allowed is None:
            return frozenset()
        if (hidden := self._hidden.get(allowed)) is not None:
            return hidden
        hidden = frozenset(p for p, skill in enumerate(self.skills) if skill.name not in allowed)
        return self._hidden.put(allowed, hidden)

    def _judge(
        self,
        text: str,
        request: str,
        allowed: Allowed,
        count: int = _MAX_RANKED,
        wanted: Sequence[int] = (),
        depth: Depth = Depth.MODEL,
        floor: float = 0.0,
    ) -> tuple[list[Match], bool]:
        normalized = normalize_request(trim_middle(text))
        if request != text and normalized not in self._by_example:
            normalized = normalize_request(request)
        keywords, hidden = self._keywords.find(request), self._find_hidden(allowed)
        positions = {*wanted, *keywords, *self._by_example.get(normalized, ())} - hidden
        if depth is Depth.KEYWORDS and not positions:
            return [], False
        evidence, is_final = self.scorer.score(request, hidden, count, positions, depth, floor)
        evidence = dict.fromkeys(positions, Evidence()) | evidence
        judged = [
            (self._match(position, found, keywords.get(position, []), normalized), found)
            for position, found in sorted(evidence.items())
        ]
        judged.sort(key=lambda pair: (-pair[0].score, pair[0].skill.name))
        return sorted(_mark_outranked(judged), key=lambda match: -match.score), is_final

    def _match(self, position: int, found: Evidence, hits: list[str], normalized: str) -> Match:
        skill, profile = self.skills[position], self._profiles[position]
        is_example = normalized in profile.normalized_examples
        counter = profile.normalized_counters.get(
            normalized, "" if is_example else found.counter_example
        )
        score = found.score
        if is_example:
            score = 1.0
        elif hits:
            score = 1 - 0.1 / len(hits)
        if skill.by_name_only:
            verdict, reason = Verdict.BY_NAME_ONLY, BY_NAME_ONLY_REASON
        elif skill.always_on:
            verdict, reason = Verdict.ALWAYS_ON, ALWAYS_ON_REASON
        elif counter:
            verdict, reason = Verdict.COUNTER_EXAMPLE, explain_counter_example(counter)
        elif is_example:
            verdict, reason = Verdict.EXAMPLE, EXAMPLE_REASON
        elif hits:
            verdict, reason = Verdict.KEYWORD, explain_keyword(hits)
        elif score >= THRESHOLD:
            verdict, reason = Verdict.FITS, explain_fit(found)
        elif profile.keywords:
            verdict, reason = Verdict.NO_KEYWORD, explain_no_keyword(profile.keywords)
        else:
            verdict, reason = Verdict.TOO_WEAK, explain_weak_fit(found)
        return Match(skill, round(score, 3), verdict, reason)


def _build_profile(skill: Skill) -> SkillProfile:
    lists = (skill.keywords, skill.examples, skill.counter_examples)
    filled = (tuple(text for text in texts or () if text.strip()) for texts in lists)
    return SkillProfile(skill.name, skill.description, *filled)


def _mark_outranked(judged: list[tuple[Match, Evidence]]) -> Iterable[Match]:
    """Mark each weaker skill as outranked, unless it fits another part of the request."""
    best: Match | None = None
    claimed: set[str] = set()
    for match, found in judged:
        if best and match.verdict is Verdict.FITS:
            is_close = match.score >= best.score - _CLOSE_SECOND
            if not is_close and len(found.distinctive_words - claimed) < 2:
                reason = explain_outranked(found, best.skill.name)
                match = replace(match, verdict=Verdict.OUTRANKED, reason=reason)
        if match.verdict in (Verdict.EXAMPLE, Verdict.FITS):
            best = best or match
            claimed |= found.distinctive_words
        yield match


_MAX_NEAR_MISSES = 5

# A history may arrive whole. Its new messages are read with the model until they have cost the
# first of these, counted in characters, then without it until the second, then for keywords only.
_MAX_EMBEDDED, _MAX_SCORED = 900, 2_700
_MIN_COST, _MAX_COST = 150, 1_000
# Beyond this many user messages, only the latest is matched. The cap counts from the start, so
# that a longer history keeps the choices made within it.
MAX_MATCHED_MESSAGES = 2_000

# What may be done on an event loop: about a millisecond of looking up, or of matching by words.
_QUICK_MESSAGES, _QUICK_CHARACTERS, _QUICK_NEW_CHARACTERS = 400, 400_000, 2_000


def choose_skills(
    matcher: Matcher,
    messages: Sequence[Message],
    *,
    named: Sequence[Skill] | None = None,
    model_skills: Sequence[Skill] = (),
    allowed: Allowed = None,
    caps: SkillCaps = DEFAULT_CAPS,
) -> SkillChoice:
    """Return a request's skills. `named` replaces both matching and the always-on skills.

    Each user message is judged alone and remembered, so a further message does not change an
    earlier choice, and the upstream's prefix cache keeps working.
    """
    if named is not None:
        fired = list_given(named, model_skills, ())
        return SkillChoice(tuple(fired.values()))
    chooser = SkillChooser(matcher, messages, model_skills, allowed, caps)
    chooser.advance()
    return chooser.choice


class SkillChooser:
    """Matches a conversation a few messages at a time, so that callers can share a thread.

    `multilingual` has the same skills as `matcher`, and reads the messages that are not in English.
    """

    def __init__(
        self,
        matcher: Matcher,
        messages: Sequence[Message],
        model_skills: Sequence[Skill] = (),
        allowed: Allowed = None,
        caps: SkillCaps = DEFAULT_CAPS,
        multilingual: Matcher | None = None,
        awaits_multilingual: bool = False,
    ) -> None:
        self._matcher, self._multilingual = matcher, multilingual
        self._detects_language = awaits_multilingual or multilingual is not None
        self._messages, self._model_skills = messages, model_skills
        self._allowed, self._caps = allowed, caps
        self._unread: list[int] | None = None
        self._candidates: dict[int, tuple[Match, ...]] = {}
        self._spent = 0
        self.lacked_multilingual = False

    def advance_quickly(self) -> bool:
        """Do what is quick enough for an event loop. Return whether all messages are matched."""
        if len(self._messages) > _QUICK_MESSAGES:
            return not self._matcher.skills
        unread, read, new = self._list_unread(), 0, 0
        while unread:
            text = extract_text(self._messages[unread[-1]], "\n\n")
            read += len(text)
            if read > _QUICK_CHARACTERS:
                return False
            if not self._recall(text):
                new += max(len(text), _MIN_COST)
                if new > _QUICK_NEW_CHARACTERS or not self._read(text, may_embed=False):
                    return False
        return True

    def advance(self, seconds: float = math.inf) -> bool:
        """Match messages until the time is up, at least one. Return whether all are matched."""
        deadline, unread = monotonic() + seconds, self._list_unread()
        while unread:
            text = extract_text(self._messages[unread[-1]], "\n\n")
            if not self._recall(text):
                self._read(text, may_embed=True)
            if monotonic() >= deadline:
                break
        return not unread

    @property
    def choice(self) -> SkillChoice:
        fired = list_given((), self._model_skills, self._matcher.always_on, self._allowed)
        budget, matches = SkillBudget(self._caps), []
        for turn, (index, candidates) in enumerate(sorted(self._candidates.items())):
            matches = budget.admit(match for match in candidates if match.skill.name not in fired)
            for match in matches:
                if match.fired:
                    fired[match.skill.name] = _to_skill_use(match, index if turn else None)
        missed = [_to_near_miss(match) for match in matches if not match.fired]
        return SkillChoice(tuple(fired.values()), tuple(missed[:_MAX_NEAR_MISSES]))

    def _list_unread(self) -> list[int]:
        """Return a stack of user messages: the latest on top, the first, then newest to oldest."""
        if self._unread is None:
            messages = self._messages if self._matcher.skills else ()
            asked = [at for at, message in enumerate(messages) if message.get("role") == "user"]
            del asked[MAX_MATCHED_MESSAGES:-1]
            self._unread = asked[1:-1] + asked[:-1][:1] + asked[-1:]
        return self._unread

    def _recall(self, text: str) -> bool:
        reading = self._matcher.readings.get(self._build_key(text))
        # An earlier message keeps the reading that it had, so that its choice stands.
        if reading is None or not (reading.is_final or self._candidates):
            return False
        self._candidates[self._list_unread().pop()] = reading.candidates
        return True

    def _read(self, text: str, may_embed: bool) -> bool:
        """Read the next message. Return False if that needs the model, which may not be run."""
        request, reader = extract_request(text), self._matcher
        # The latest message comes first, and is always read in full.
        cost = min(max(len(request), _MIN_COST), _MAX_COST) if self._candidates else 0
        depth = self._choose_depth(request, self._spent + cost)
        is_stand_in = False
        if depth is Depth.MODEL and self._detects_language and is_foreign(request):
            reader = self._multilingual or reader.by_words
            is_stand_in = self._multilingual is None
        allowed_depth = depth if may_embed else min(depth, Depth.TOKENS)
        reading = reader.read(text, request, self._allowed, allowed_depth)
        if allowed_depth < depth and not reading.is_final:
            return False
        if depth > Depth.KEYWORDS:
            self._spent += cost
        if is_stand_in:
            self.lacked_multilingual = True
        else:
            is_final = reading.is_final and depth is Depth.MODEL
            self._matcher.readings.put(self._build_key(text), Reading(reading.candidates, is_final))
        self._candidates[self._list_unread().pop()] = reading.candidates
        return True

    def _build_key(self, text: str) -> Hashable:
        return hash_text(text), self._allowed, self._matcher.kind

    def _choose_depth(self, request: str, spent: int) -> Depth:
        if spent <= _MAX_EMBEDDED:
            return Depth.MODEL
        if spent > _MAX_SCORED:
            return Depth.KEYWORDS
        ends = trim_middle(request, _SCREENED_CHARACTERS)
        return Depth.TOKENS if self._matcher.scorer.words.shares_two_words(ends) else Depth.KEYWORDS


def list_given(
    named: Sequence[Skill],
    model_skills: Sequence[Skill],
    always_on: Sequence[Skill],
    allowed: Allowed = None,
) -> dict[str, SkillUse]:
    """Return the skills that a request gets without matching, by name."""
    fired: dict[str, SkillUse] = {}
    for skills, reason in (
        (named, "The request named this skill."),
        (model_skills, "This model always has this skill."),
        ([s for s in always_on if allowed is None or s.name in allowed], ALWAYS_ON_REASON),
    ):
        for skill in skills:
            fired.setdefault(skill.name, SkillUse(skill.name, skill.body, reason, skill.version))
    return fired


def _to_skill_use(match: Match, message_index: int | None) -> SkillUse:
    skill = match.skill
    return SkillUse(skill.name, skill.body, match.reason, skill.version, match.score, message_index)


def _to_near_miss(match: Match) -> NearMiss:
    skill = match.skill
    return NearMiss(skill.name, skill.description, match.reason, match.score, skill.version)


_matchers: LRUCache[Matcher] = LRUCache(8)
_latest: LRUCache[Matcher] = LRUCache(1)


def match_skills(
    skills: Sequence[Skill], text: str, min_hits: int = 2, *, embedder: Embedder | None = None
) -> list[Skill]:
    """Return every skill that matches the text, best first.

    One keyword is enough for a skill that has keywords. Any other needs `min_hits` words of its
    description in the text or, given an embedder, a good score for words and meaning together.
    """
    matcher = _get_matcher(skills, embedder)
    matches = matcher.rank(text, limit=len(matcher.skills), caps=None)
    if embedder is not None:
        return [m.skill for m in matches if m.fired or m.verdict is Verdict.OUTRANKED]
    text = fold(extract_request(text))
    stems = extract_stems(text)
    return [match.skill for match in matches if _has_hits(match, text, stems, min_hits)]


def choose_from_list(
    skills: Sequence[Skill], messages: Sequence[Message], embedder: Embedder | None = None
) -> SkillChoice:
    """Choose a conversation's skills from a list that may change between calls."""
    return choose_skills(_get_matcher(skills, embedder), messages)


def _has_hits(match: Match, text: str, stems: set[str], min_hits: int) -> bool:
    by_score = match.verdict in (Verdict.FITS, Verdict.OUTRANKED, Verdict.TOO_WEAK)
    if not by_score or match.skill.keywords:
        return match.fired
    terms = match.skill.terms()
    phrases = [term for term in terms if " " in term]
    words = extract_stems(" ".join(terms))
    hits = len(words & stems) + sum(phrase in text for phrase in phrases)
    return bool(terms) and hits >= min(min_hits, len(words) + len(phrases))


def _get_matcher(skills: Sequence[Skill], embedder: Embedder | None) -> Matcher:
    skills = list(skills)
    # A remembered matcher keeps its skills and embedder alive, so their ids are not reused.
    state = [(id(s), _build_profile(s), s.always_on, s.by_name_only) for s in skills]
    key = (_identify(embedder), *state)
    matcher = _matchers.get(key) or Matcher(skills, embedder, previous=_latest.get(None))
    _latest.put(None, matcher)
    return _matchers.put(key, matcher)


def _identify(embedder: Embedder | None) -> object:
    """Return a cache key. Each mention of `model.encode` makes a new object, but an equal one."""
    return embedder if type(embedder).__hash__ is not None else id(embedder)
