"""The steps of a run: what has happened in it so far. Steps are appended and never changed.

A model call's step comes first, and the steps that it produced follow. It counts them, so a run
that was cut off between them shows that the call is incomplete.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from sotto_app.core.errors import Problem
from sotto_app.core.messages import Json


@dataclass(frozen=True, slots=True)
class Usage:
    """The token counts of one model call, or their sum over several."""

    prompt: int = 0
    completion: int = 0  # reasoning included
    reasoning: int = 0
    cached: int = 0  # of the prompt, read from the provider's cache
    cache_write: int = 0  # of the prompt, written to it

    @property
    def total(self) -> int:
        return self.prompt + self.completion

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.prompt + other.prompt,
            self.completion + other.completion,
            self.reasoning + other.reasoning,
            self.cached + other.cached,
            self.cache_write + other.cache_write,
        )

    @classmethod
    def from_openai(cls, usage: Json) -> "Usage":
        """Read the counts under the names of chat completions, Responses or a compatible server."""
        prompt = _read_count(usage, "prompt_tokens", "input_tokens")
        stated = _read_count(usage, "completion_tokens", "output_tokens")
        # Gemini counts reasoning in the total alone.
        completion = max(stated, _read_count(usage, "total_tokens") - prompt)
        details = dict(usage)
        for side in ("prompt", "completion", "input", "output"):
            if isinstance(given := usage.get(f"{side}_tokens_details"), dict):
                details |= {name: count for name, count in given.items() if count}
        reasoning = _read_count(details, "reasoning_tokens")
        cached = _read_count(
            details, "cached_tokens", "prompt_cache_hit_tokens", "cache_read_input_tokens"
        )
        written = _read_count(details, "cache_write_tokens", "cache_creation_input_tokens")
        return cls(prompt, completion, reasoning or completion - stated, cached, written)

    def as_openai(self) -> Json:
        cache = {"cached_tokens": self.cached}
        if self.cache_write:
            cache["cache_write_tokens"] = self.cache_write
        return {
            "prompt_tokens": self.prompt,
            "completion_tokens": self.completion,
            "total_tokens": self.total,
            "prompt_tokens_details": cache,
            "completion_tokens_details": {"reasoning_tokens": self.reasoning},
        }


def _read_count(counts: Json, *names: str) -> int:
    """Return the first of these counts that is given and credible, or 0."""
    for name in names:
        if isinstance(value := counts.get(name), int) and 0 < value < 2**31:
            return value
    return 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    type: ClassVar[str]
    text_key: ClassVar[str] = "text"  # what users' programs know the text as

    branch: int = 0  # which choice or sample it belongs to
    text: str = ""
    copied: bool = False  # a fork took it from its parent

    def as_dict(self) -> Json:
        return {"type": self.type, self.text_key: self.text}


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelCallStep(Step):
    type = "model_call"

    purpose: str  # see `CallSpec`
    upstream: str
    model: str
    provider: str
    usage: Usage
    cost: float | None = None  # US dollars; None if the model has no price
    estimated: bool = False  # the upstream reported no usage
    stopped: bool = False  # Sotto ended it at the client's `stop` or `max_tokens`
    stop_sequence: str = ""  # the client's sequence at which it ended, where that is known
    prefilled: bool = False  # Sotto wrote the start of the reply
    blanks: str = ""  # what the model wrote between that and its first word
    unwanted_call: bool = False  # it made a prompted tool call that was forbidden or a repeat
    reasoning_in: str = ""  # the field or the opening tag in which the reasoning came
    opaque: Json = field(default_factory=dict)  # the provider's data, to be sent back to it
    message: Json = field(default_factory=dict)  # a refusal, annotations and the like
    envelope: Json = field(default_factory=dict)  # system_fingerprint and the like
    native: Json = field(default_factory=dict)  # the raw reply, for a client of the same API
    logprobs: Json | None = None
    later_blocks: list[int] = field(default_factory=list)  # where thinking blocks 2, 3, ... start
    started: float  # Unix time
    seconds: float
    first_token_seconds: float | None = None
    finish: str | None
    request_digest: str = ""  # confirms a request that is built again
    produced: int | None  # how many steps follow from it; None if it broke off


@dataclass(frozen=True, slots=True, kw_only=True)
class ThinkingStep(Step):
    type = "thinking"

    cut: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class AnswerStep(Step):
    type = "answer"


@dataclass(frozen=True, slots=True, kw_only=True)
class RemarkStep(Step):
    """Text that is not the answer, such as what the model wrote beside a tool call."""

    type = "remark"


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolStep(Step):
    """Any step that is about one tool call."""

    name: str
    call_id: str

    def as_dict(self) -> Json:
        return {"type": self.type, "name": self.name, self.text_key: self.text}


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCallStep(ToolStep):
    type = "tool_call"
    text_key = "arguments"

    opaque: Json = field(default_factory=dict)  # the provider's data, to be sent back with it
    custom: bool = False  # its arguments are free text


@dataclass(frozen=True, slots=True, kw_only=True)
class ApprovalRequestStep(ToolStep):
    type = "approval_request"


@dataclass(frozen=True, slots=True, kw_only=True)
class ApprovalStep(ToolStep):
    """A person's decision on a call. The text is their note."""

    type = "approval"

    approved: bool
    by: str
    arguments: str  # if not empty, they replace the model's


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolStartedStep(ToolStep):
    type = "tool_started"


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolResultStep(ToolStep):
    type = "tool_result"
    text_key = "result"

    failed: bool
    reused: bool = False  # a fork took it from its parent's results, without calling the tool
    started: float | None = None
    seconds: float = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class ErrorStep(Step):
    """A failure of the run or, if it names an upstream, of one attempt at a model call."""

    type = "error"

    status: int
    param: str | None = None
    code: str | None = None
    kind: str | None = None
    retry_after: str | None = None
    upstream: str = ""
    model: str = ""
    purpose: str = ""
    blamed: str | None = None  # the addition of Sotto's that the upstream refused
    overflow: bool = False  # the request outgrew the model's context
    started: float | None = None
    seconds: float = 0
    first_token_seconds: float | None = None
    request_digest: str = ""
    prefilled: bool = False
    final: bool  # no other attempt follows

    @classmethod
    def from_problem(cls, problem: Problem, final: bool = True, **details: Any) -> "ErrorStep":
        return cls(
            text=problem.message,
            status=problem.status,
            param=problem.param,
            code=problem.code,
            kind=problem.kind,
            retry_after=problem.retry_after,
            final=final,
            **details,
        )

    @property
    def problem(self) -> Problem:
        return Problem(self.text, self.status, self.param, self.code, self.kind, self.retry_after)


@dataclass(frozen=True, slots=True, kw_only=True)
class NoticeStep(Step):
    """Something that Sotto did or decided. The text explains it to a reader."""

    type = "notice"

    # budget, hosted, dropped, prefill, limit, shortened, chosen, revised, waiting, resumed,
    # restored or cancelled
    kind: str
    addition: str = ""  # dropped: what later calls go without
    before: int = 0  # shortened: the results of calls below this position
    saved: int = 0  # shortened: by how many characters
    turns: int = 0  # shortened: after how many turns
    sample: int | None = None  # chosen: the branch whose answer is used
    wait: float = 0  # waiting: for how many seconds


STEP_TYPES: dict[str, type[Step]] = {
    step_type.type: step_type
    for step_type in (
        *(ModelCallStep, ThinkingStep, AnswerStep, RemarkStep, ErrorStep, NoticeStep),
        *(ToolCallStep, ApprovalRequestStep, ApprovalStep, ToolStartedStep, ToolResultStep),
    )
}
