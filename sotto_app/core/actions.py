"""What `decide` can tell the loop to do, and how a strategy describes a model call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from sotto_app.core.messages import Json
from sotto_app.core.outcome import Outcome
from sotto_app.core.plan import Target
from sotto_app.core.steps import Step
from sotto_app.core.turns import Branch, Call, Turn

# Additions that Sotto makes to a request, and drops if the upstream refuses them. Any other
# addition is named by its field in the request's body.
CALL_IDS = "the tool calls' original ids"
CAP_NAME = "the name max_tokens"
REQUIRED_CAP = "the max_tokens that the Messages API made the client name"
HEADROOM = "room for thinking in max_tokens"
HOSTED_TOOLS = "the hosted tools"
PREFILL = "the start of the thinking"
REPLAY = "the earlier reasoning"
SKILL_TOOLS = "the skills' tools"
SYSTEM_ROLE = "the system role"

SHORTENED_CHARACTERS = 200  # what is left of a tool result that is shortened to fit the context


@dataclass(frozen=True, slots=True)
class CallSpec:
    """One call to the model, whichever target it goes to.

    Its purpose is to `reply` (think and answer at once), to `think` only, to `answer` from the
    notes of earlier calls, or to `choose` among candidate answers, `criticise` one or `revise` it.
    """

    purpose: str
    branch: int = 0
    turns: Sequence[Turn] = ()  # what this branch has done so far
    notes: str = ""  # its thinking since the last tool results
    candidates: Sequence[str] = ()  # answers to choose among, or a draft and its critique
    targets: Sequence[Target] = ()  # where it goes, if not to the plan's own targets
    may_call_tools: bool = True
    wrapping_up: bool = False  # a limit was reached, and the model is told so
    is_retry: bool = False  # the last try brought no answer
    needs_prefill: bool = False  # an earlier reply showed that, where the profile does not say
    dropped: frozenset[str] = frozenset()  # additions that the upstream refused
    shortened_before: int = 0  # results of calls below this position are shortened
    stale_turns: int = 0  # so many turns were made before the last shortening


@dataclass(frozen=True, slots=True)
class Caps:
    """How many tokens one call may use."""

    sent: int | None = None  # the limit that the upstream is given
    answer: int | None = None  # the answer's limit, where Sotto has to hold it itself
    budget: int | None = None  # what is left of the thinking budget
    has_headroom: bool = False  # `sent` includes room for thinking


@dataclass(frozen=True, slots=True)
class CallOptions:
    """What a strategy wants from one call to one model."""

    caps: Caps
    writes: Literal["answer", "thinking", "remark"] = "answer"  # what the reply's text is
    instructions: tuple[str, ...] = ()  # added to the system prompt
    closing: str = ""  # added to the last message
    prefill: str = ""  # begins the reply: it opens the thinking, or for an answer holds all of it
    first_words: str = ""  # the end of the prefill, where it begins the thinking's first sentence
    stops: tuple[str, ...] = ()  # end the thinking or the answer that the prefill opened
    detects_prefill: bool = False  # the reply may show that the model needs a prefill
    switches: Json = field(default_factory=dict)  # fields that steer the model's own reasoning
    reasons_natively: bool = False  # the switches turn that reasoning on
    thinks: bool = False  # thinking of any kind is expected before the text
    splits_tags: bool = True  # a block such as <think> at the start of the reply is thinking
    replay_place: str = "<thinking>"  # where earlier thinking goes back: a field, a tag or none
    is_as_sent: bool = False  # the client's own fields steer the call, and it reads the raw reply


@dataclass(frozen=True, slots=True)
class CallModel:
    calls: tuple[CallSpec, ...]  # one for each branch that needs it, to be made side by side


@dataclass(frozen=True, slots=True)
class CallTools:
    calls: tuple[Call, ...]


@dataclass(frozen=True, slots=True)
class Record:
    """Append steps that follow from the rules alone."""

    steps: tuple[Step, ...]


@dataclass(frozen=True, slots=True)
class Reply:
    """Give the client the last replies of these branches. `decide` turns this into `Finish`."""

    branches: Mapping[int, Branch]


@dataclass(frozen=True, slots=True)
class Finish:
    """Stop: for good, or until someone approves a call."""

    outcome: Outcome


StrategyAction: TypeAlias = CallModel | Record | Reply
Action: TypeAlias = CallModel | CallTools | Record | Finish
