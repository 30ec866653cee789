"""Masking email addresses, phone, card and account numbers, and API secrets in what is stored.

A masked run is for people to read. What a model or a client needs again, as when a run resumes, is
kept encrypted in the same way as for a key that keeps no text.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from hashlib import blake2b
from typing import Any

from phonenumbers import PhoneNumberMatcher

from sotto_app.core.messages import strip_native
from sotto_app.core.plan import Plan, PlannedRun
from sotto_app.core.steps import ModelCallStep, Step, ToolCallStep
from sotto_app.services.traces.redaction import STEP_FIELDS

MIN_CACHED_CHARACTERS = 200
MAX_CACHED_TEXTS = 20_000
MAX_CONFIRMED = 2000  # Confirming is slow, so a rule masks its later matches in a text unchecked.

# Tool arguments and results are often JSON, where a value may follow an escape such as `\n`.
_ESCAPE = "(?:[nrt]|u[0-9a-fA-F]{4})"
_START = rf"(?:(?<=\\[nrt])|(?<=\\u[0-9a-fA-F]{{4}})|(?<![A-Za-z0-9])(?!(?<=\\){_ESCAPE}))"
_END = r"(?![A-Za-z0-9])"
_LETTER = r"A-Za-z0-9\u00c0-\u024f"
_GAP = r"[ \u00a0-]"

_TOKENS = (
    r"[sr]k[-_](?=[\w-]{0,64}\d)[\w-]{20,}",  # OpenAI, Anthropic, Stripe and Sotto itself
    r"(?:gh[pousr]|github_pat|hf|gsk|npm|whsec)_[\w+/=]{20,}",
    r"(?:xox[abeprs]|xapp|glpat|xai|pypi)-[\w-]{20,}",
    r"(?:AKIA|ASIA)[A-Z0-9]{16}",
    r"AIza[\w-]{35}",
    r"(?<![_-])eyJ[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]*",  # a JSON Web Token
)
_SECRET_NAME = r"(?i:api[_ -]?key|secret(?:[_-]access)?(?:[_-]key)?|token|passw(?:or)?d)"
_SECRET_LETTER = r"[^\s\"'\\,;&(){}<>\[\]]"
_SECRET_VALUE = rf"(?={_SECRET_LETTER}{{0,64}}\d){_SECRET_LETTER}{{8,}}"


def _find_whole(match: re.Match[str]) -> Iterator[tuple[int, int]]:
    yield match.span(match.lastindex or 0)


def _find_card(match: re.Match[str]) -> Iterator[tuple[int, int]]:
    """Yield the number if its check digit is right, with or without the digits that follow it."""
    for end in (match.end(2), match.end(1)):
        digits = [int(each) for each in match.string[match.start() : end] if each.isdigit()][::-1]
        doubled = (sum(divmod(2 * digit, 10)) for digit in digits[1::2])
        if (sum(digits[::2]) + sum(doubled)) % 10 == 0:
            yield match.start(), end


def _find_iban(match: re.Match[str]) -> Iterator[tuple[int, int]]:
    groups = match[0].split(" ")
    for count in range(len(groups), 0, -1):  # The last groups may be words that follow it.
        compact = "".join(groups[:count])
        digits = "".join(str(int(each, 36)) for each in compact[4:] + compact[:4])
        if len(compact) >= 15 and int(digits) % 97 == 1:
            yield match.start(), match.start() + len(" ".join(groups[:count]))


def _find_phones(match: re.Match[str]) -> Iterator[tuple[int, int]]:
    for found in PhoneNumberMatcher(match[0], "US"):
        yield match.start() + found.start, match.start() + found.end


@dataclass(frozen=True, slots=True)
class _Rule:
    mask: str
    pattern: str  # If it has a group, `_find_whole` masks only that group.
    confirm: Callable[[re.Match[str]], Iterator[tuple[int, int]]] = _find_whole


_RULES = (
    _Rule("[secret]", r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?s:.*?)(?:PRIVATE KEY-----|\Z)"),
    _Rule("[secret]", rf"(?=[aAeghnprsx]){_START}(?:{'|'.join(_TOKENS)})"),
    _Rule("[secret]", rf"{_SECRET_NAME}\\?[\"']? ?[:=] ?\\?[\"']?({_SECRET_VALUE})"),
    _Rule("[secret]", r"(?:Bearer|bearer|uthorization: Basic) ([\w.~+/=-]{16,})"),
    _Rule("[secret]", r"://[^\s/:@]{0,200}+:([^\s/@]{1,200}+)@"),
    _Rule(
        "[email]",
        # An atomic group, since before Python 3.11.5 a possessive repeat of it misses addresses.
        rf"{_START}(?>(?:[{_LETTER}._+-]|%(?!40)|\\u[0-9a-f]{{4}}"
        r"|(?<=[a-zA-Z])'(?=[a-zA-Z])){1,64})"
        rf"(?:@|%40)(?:[{_LETTER}-]{{1,63}}+\.){{1,8}}[A-Za-z]{{2,24}}",
    ),
    _Rule(  # A lookahead, so that digits before a number do not use up its first group.
        "[card]",
        rf"(?=[2-6]){_START}(?<!\d\.)(?=((\d{{13,19}}|\d{{4}}{_GAP}\d{{6}}{_GAP}\d{{4,5}}"
        rf"|\d{{4}}(?:{_GAP}\d{{4}}){{3}})(?:{_GAP}\d{{3}})?){_END})",
        _find_card,
    ),
    _Rule("[iban]", rf"(?=[A-Z]){_START}[A-Z]{{2}}\d\d(?: ?[A-Z0-9]){{11,30}}{_END}", _find_iban),
    # Without a country code or North American punctuation, a phone number looks like any id.
    _Rule("[phone]", r"\+\(?\d[\d ().\u00a0-]{5,40}\d", _find_phones),
    _Rule(
        "[phone]",
        rf"(?=[(\d]){_START}(?:\(\d{{3}}\) ?|\d{{3}}[ .-])\d{{3}}[ .-]\d{{4}}{_END}",
        _find_phones,
    ),
)

# Clients resend their history on every turn. This holds positions by digest, and so no text.
_found: dict[bytes, list[tuple[int, int, str]]] = {}


def mask_text(text: str) -> str:
    parts, position = [], 0
    for start, end, mask in _recall_matches(text):
        if start >= position:
            is_json_number = text[max(0, start - 3) : start].rstrip().endswith('":')
            parts += [text[position:start], f'"{mask}"' if is_json_number else mask]
        position = max(position, end)
    return "".join(parts) + text[position:]


def _recall_matches(text: str) -> list[tuple[int, int, str]]:
    if len(text) < MIN_CACHED_CHARACTERS:
        return _find_matches(text)
    digest = blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()
    if (matches := _found.get(digest)) is None:
        if len(_found) >= MAX_CACHED_TEXTS:
            _found.clear()
        matches = _found[digest] = _find_matches(text)
    return matches


def _find_matches(text: str) -> list[tuple[int, int, str]]:
    matches = []
    for rule in _RULES:
        for number, match in enumerate(re.finditer(rule.pattern, text, re.ASCII)):
            confirm = rule.confirm if number < MAX_CONFIRMED else _find_whole
            matches += [(start, end, rule.mask) for start, end in confirm(match)]
    return sorted(matches)


def mask_json(value: Any) -> Any:
    if isinstance(value, str):
        is_file = value.startswith("data:") and ";base64," in value[:100]
        return value if is_file else mask_text(value)
    if isinstance(value, dict):
        return {name: mask_json(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [mask_json(each) for each in value]
    return value


def mask_step(step: Step) -> Step:
    """Mask a step's text. Drop the provider's raw data, which may hold it encoded or in pieces."""
    if isinstance(step, ModelCallStep):
        step = replace(step, opaque={}, native={}, logprobs=None, later_blocks=[])
    elif isinstance(step, ToolCallStep):
        step = replace(step, opaque={})
    names = (field.name for field in fields(step) if field.name not in STEP_FIELDS)
    return replace(step, **{name: mask_json(getattr(step, name)) for name in names})


def mask_run(run: PlannedRun) -> PlannedRun:
    metadata, details = mask_json(run.metadata), mask_json(run.details)
    return replace(run, plan=_mask_plan(run.plan), metadata=metadata, details=details)


def _mask_plan(plan: Plan) -> Plan:
    """Mask what the client sent, which a skill's reason quotes too. Keep the team's own texts."""
    own, skills = plan.client_tools, plan.skills
    return replace(
        plan,
        messages=[mask_json(strip_native(message)) for message in plan.messages],
        parameters=mask_json(plan.parameters),
        skills=replace(
            skills,
            fired=tuple(replace(each, reason=mask_text(each.reason)) for each in skills.fired),
            near_misses=tuple(replace(s, reason=mask_text(s.reason)) for s in skills.near_misses),
        ),
        tools=(*mask_json(own), *plan.tools[len(own) :]),
        recorded=(),
        native=None,
        hosted=mask_json(plan.hosted),
        cache_key=mask_text(plan.cache_key),
    )
