"""Steps: what has happened in a run. They are appended and never changed.

| type             | text            | data                                                       |
|------------------|-----------------|------------------------------------------------------------|
| model_call       |                 | purpose, upstream, model, finish, usage, seconds, produced |
| thinking         | the thinking    | cut                                                        |
| answer           | the answer      |                                                            |
| remark           | text by a call  |                                                            |
| tool_call        | the arguments   | opaque, custom                                             |
| approval_request |                 |                                                            |
| approval         | a note          | approved, by, arguments                                    |
| tool_started     |                 |                                                            |
| tool_result      | the result      | failed, seconds, reused                                    |
| error            | the message     | status, upstream, seconds, final                           |
| notice           | an explanation  | kind, and what that kind needs                             |

A model call's step comes first, and `produced` counts the steps that follow from it, so a run cut
off between them shows that the call is incomplete. A step that a fork took from its parent has
`copied` in its data.
"""

from dataclasses import asdict, dataclass, field

from sotto_app.core.errors import Problem
from sotto_app.core.messages import Json

_TEXT_KEYS = {"tool_call": "arguments", "tool_result": "result"}


@dataclass(frozen=True, slots=True)
class Step:
    type: str
    branch: int = 0
    text: str = ""
    name: str = ""
    call_id: str = ""
    data: Json = field(default_factory=dict)

    def as_dict(self) -> Json:
        """`type` and `text`, or for a tool's step `name` with `arguments` or `result`."""
        named = {"name": self.name} if self.name else {}
        return {"type": self.type, **named, _TEXT_KEYS.get(self.type, "text"): self.text}


def notice(kind: str, text: str, branch: int = 0, **data: object) -> Step:
    return Step("notice", branch, text, data={"kind": kind, **data})


def failure(problem: Problem, branch: int = 0, final: bool = True, **data: object) -> Step:
    """An attempt that failed. A `final` one is not followed by another."""
    details = asdict(problem) | data
    kept = {name: value for name, value in details.items() if value and name != "message"}
    return Step("error", branch, problem.message, data=kept | {"final": final})


def problem_of(error: Step) -> Problem:
    details = ("status", "param", "code", "kind", "retry_after")
    return Problem(error.text, **{name: error.data[name] for name in details if name in error.data})


def approval(
    call_id: str, name: str, *, approved: bool, by: str, note: str = "", arguments: str = ""
) -> Step:
    """A person's decision on a call. `arguments`, if given, replace the model's."""
    data = {"approved": approved, "by": by, "arguments": arguments}
    return Step("approval", 0, note, name, call_id, data)
