"""What `decide` can tell the loop to do."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from sotto_app.core.outcome import Outcome
from sotto_app.core.steps import Step
from sotto_app.core.turns import Branch, Call, Turn


@dataclass(frozen=True, slots=True)
class Ask:
    """One call to the model.

    Its purpose is to `reply` (think and answer at once), to `think` only, to `answer` from the
    notes of earlier calls, or to `choose` among candidate answers.
    """

    purpose: str
    branch: int = 0
    turns: Sequence[Turn] = ()  # what this branch has done so far
    notes: str = ""  # its thinking since the last tool results
    candidates: Sequence[str] = ()
    may_call_tools: bool = True
    wrapping_up: bool = False  # a limit was reached, and the model is told so
    again: bool = False  # the last try brought no answer
    dropped: frozenset[str] = frozenset()  # additions of Sotto's that the upstream refused
    shortened_before: int = 0  # results of calls below this position are shortened

    @classmethod
    def of(cls, state: Branch, purpose: str, **details: Any) -> "Ask":
        dropped = frozenset(data["field"] for data in state.noticed("dropped"))
        before = state.shortened_before
        return cls(purpose, turns=state.turns, dropped=dropped, shortened_before=before, **details)


@dataclass(frozen=True, slots=True)
class CallModel:
    asks: tuple[Ask, ...]  # one for each branch that needs it, to be made side by side


@dataclass(frozen=True, slots=True)
class CallTools:
    calls: tuple[Call, ...]


@dataclass(frozen=True, slots=True)
class Record:
    """Append steps that follow from the rules alone."""

    steps: tuple[Step, ...]


@dataclass(frozen=True, slots=True)
class Finish:
    """Stop: for good, or until someone approves a call."""

    outcome: Outcome


Action: TypeAlias = CallModel | CallTools | Record | Finish
