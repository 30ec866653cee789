"""Two runs side by side, and the differences between two texts."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from sotto_app.core.codec import make_storable
from sotto_app.core.messages import Message, extract_text
from sotto_app.core.plan import Plan, get_tool_name
from sotto_app.core.steps import Step
from sotto_app.models import Run
from sotto_app.services.review.timeline import (
    describe_tool_calls,
    find_effective_settings,
    read_calls,
)
from sotto_app.services.runs.forks import extract_answer, load_trace

CONTEXT_CHARACTERS = 10_000  # of a longer stretch that both texts have, shown at each end
# Comparing takes time by the product of the lengths, so longer texts are compared by line.
MAX_COMPARED_WORDS = 100_000
_WORD = re.compile(r"\w+|\s+|.")

Block: TypeAlias = tuple[bool, Sequence[str], Sequence[str]]


class Piece(NamedTuple):
    text: str
    differs: bool


@dataclass(frozen=True, slots=True)
class Aspect:
    name: str
    left: str
    right: str

    @property
    def differs(self) -> bool:
        return self.left != self.right

    @property
    def marked(self) -> tuple[list[Piece], list[Piece]]:
        return mark_differences(self.left, self.right)


@dataclass(frozen=True, slots=True)
class Comparison:
    setup: Sequence[Aspect]
    figures: Sequence[Aspect]
    texts: Sequence[Aspect]

    @property
    def differing(self) -> list[str]:
        return [aspect.name for aspect in (*self.setup, *self.texts) if aspect.differs]


def compare(left: Run, right: Run) -> Comparison:
    """Compare two runs. Raise RequestError if either has no stored text."""
    ours, theirs = load_trace(left), load_trace(right)
    return Comparison(
        _pair(_describe_setup(left, *ours), _describe_setup(right, *theirs)),
        _pair(_describe_figures(left), _describe_figures(right)),
        _pair(_collect_texts(left, *ours), _collect_texts(right, *theirs)),
    )


def _pair(left: dict[str, str], right: dict[str, str]) -> list[Aspect]:
    aspects = [Aspect(name, make_storable(left[name]), make_storable(right[name])) for name in left]
    return [aspect for aspect in aspects if aspect.left or aspect.right]


def _describe_setup(run: Run, plan: Plan, steps: Sequence[Step]) -> dict[str, str]:
    thinking, settings = plan.thinking, find_effective_settings(run, steps)
    return {
        "Status": run.get_status_display(),
        "Model": plan.model,
        "Effort": settings.effort,
        "Strategy": plan.strategy.replace("_", " "),
        "Thinking budget": f"{settings.budget_tokens:,} tokens" if settings.budget_tokens else "",
        "Samples": f"{thinking.samples}, by {thinking.select}" if thinking.samples > 1 else "",
        "Revisions": str(thinking.revisions or ""),
        "Skills": ", ".join(f"{skill.name}@{skill.version}" for skill in plan.skills.fired),
        "Tools": ", ".join(map(get_tool_name, plan.tools)),
        "Parameters": ", ".join(f"{name}: {value}" for name, value in settings.parameters.items()),
    }


def _describe_figures(run: Run) -> dict[str, str]:
    return {
        "Tokens": f"{run.usage.total:,}",
        "Cost": "" if run.cost is None else f"${run.cost:.6f}",
        "Time": "" if run.duration_ms is None else f"{run.duration_ms / 1000:.2f} s",
    }


def _collect_texts(run: Run, plan: Plan, steps: Sequence[Step]) -> dict[str, str]:
    *earlier, last = plan.messages
    return {
        "Answer": extract_answer(run, steps),
        "Error": run.error,
        "Message": extract_text(last),
        "Thinking": "\n\n".join(step.text for step in steps if step.type == "thinking"),
        "Tool calls": describe_tool_calls(steps),
        "Skill text": "\n\n".join(skill.text for skill in plan.skills.fired),
        "Earlier messages": "\n\n".join(map(_describe_message, earlier)),
    }


def _describe_message(message: Message) -> str:
    calls = [f"{call.name}({call.arguments})" for call in read_calls(message)]
    return "\n".join([f"{message['role']}: {extract_text(message)}", *calls])


def mark_differences(left: str, right: str) -> tuple[list[Piece], list[Piece]]:
    """Return each side's text, in pieces that the other side has or lacks."""
    blocks = [(differs, "".join(old), "".join(new)) for differs, old, new in _diff(left, right)]
    return (
        [_make_piece(old, differs) for differs, old, _ in blocks if old],
        [_make_piece(new, differs) for differs, _, new in blocks if new],
    )


def _diff(left: str, right: str) -> Iterator[Block]:
    words = _WORD.findall(left), _WORD.findall(right)
    if max(map(len, words)) <= MAX_COMPARED_WORDS:
        yield from diff_sequences(*words)
        return
    for differs, old, new in diff_sequences(left.splitlines(True), right.splitlines(True)):
        if differs:
            yield from diff_sequences(_WORD.findall("".join(old)), _WORD.findall("".join(new)))
        else:
            yield False, old, new


def _make_piece(text: str, differs: bool) -> Piece:
    hidden = len(text) - 2 * CONTEXT_CHARACTERS
    if differs or hidden < CONTEXT_CHARACTERS:
        return Piece(text, differs)
    start, end = text[:CONTEXT_CHARACTERS], text[-CONTEXT_CHARACTERS:]
    return Piece(f"{start}\n[{hidden:,} characters that are the same in both]\n{end}", False)


def diff_sequences(left: Sequence[str], right: Sequence[str]) -> Iterator[Block]:
    """Yield whether each block differs, and what the two sides have there."""
    left_done = right_done = 0
    for a, b, size in _find_matches(left, right):
        shared = left[a : a + size]
        follows_change = (a, b) != (left_done, right_done)
        precedes_change = a + size < len(left) or b + size < len(right)
        # A space that two changed words have between them is no likeness.
        if shared == [" "] and follows_change and precedes_change:
            continue
        if follows_change:
            yield True, left[left_done:a], right[right_done:b]
        if size:
            yield False, shared, shared
        left_done, right_done = a + size, b + size


def _find_matches(left: Sequence[str], right: Sequence[str]) -> list[tuple[int, int, int]]:
    """Return where each shared stretch starts on both sides, and its size. The last is empty."""
    from rapidfuzz.distance import Levenshtein

    # With a limit, the time grows with the length alone. Past it, the texts are barely related.
    limit = MAX_COMPARED_WORDS**2 // max(len(left), len(right), 1)
    if Levenshtein.distance(left, right, score_cutoff=limit, score_hint=64) > limit:
        return [(len(left), len(right), 0)]
    matches = Levenshtein.opcodes(left, right, score_hint=64).as_matching_blocks()
    return [(match.a, match.b, match.size) for match in matches]
