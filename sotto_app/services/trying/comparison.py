"""Two runs side by side, with what differs between them."""

from collections.abc import Sequence
from dataclasses import dataclass

from sotto_app.core.messages import text_of
from sotto_app.core.plan import Plan, tool_name
from sotto_app.core.steps import Step
from sotto_app.models import Run
from sotto_app.models.fields import storable
from sotto_app.services.differences import Piece, marked
from sotto_app.services.trying.traces import answer_of, load_trace

LONGEST_TEXT = 50_000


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
        return marked(_cut(self.left), _cut(self.right))


@dataclass(frozen=True, slots=True)
class Comparison:
    setup: Sequence[Aspect]
    figures: Sequence[Aspect]
    texts: Sequence[Aspect]

    @property
    def differing(self) -> list[str]:
        return [aspect.name for aspect in (*self.setup, *self.texts) if aspect.differs]


def compare(left: Run, right: Run) -> Comparison:
    """Raises RequestError."""
    ours, theirs = load_trace(left), load_trace(right)
    return Comparison(
        _paired(_setup(left, ours[0]), _setup(right, theirs[0])),
        _paired(_figures(left), _figures(right)),
        _paired(_texts(left, *ours), _texts(right, *theirs)),
    )


def _paired(left: dict[str, str], right: dict[str, str]) -> list[Aspect]:
    aspects = [Aspect(name, storable(left[name]), storable(right[name])) for name in left]
    return [aspect for aspect in aspects if aspect.left or aspect.right]


def _setup(run: Run, plan: Plan) -> dict[str, str]:
    thinking = plan.thinking
    return {
        "Status": run.get_status_display(),
        "Model": plan.model,
        "Effort": "none" if thinking.is_off else thinking.resolved_effort(),
        "Strategy": plan.strategy.replace("_", " "),
        "Thinking budget": f"{thinking.budget_tokens:,} tokens" if thinking.budget_tokens else "",
        "Samples": str(thinking.samples) if thinking.samples > 1 else "",
        "Skills": ", ".join(f"{skill.name}@{skill.version}" for skill in plan.skills.fired),
        "Tools": ", ".join(map(tool_name, plan.tools)),
        "Parameters": ", ".join(f"{name}: {value}" for name, value in plan.parameters.items()),
    }


def _figures(run: Run) -> dict[str, str]:
    return {
        "Tokens": f"{run.usage.total:,}",
        "Cost": "" if run.cost is None else f"${run.cost:.6f}",
        "Time": "" if run.duration_ms is None else f"{run.duration_ms / 1000:.2f} s",
    }


def _texts(run: Run, plan: Plan, steps: Sequence[Step]) -> dict[str, str]:
    *earlier, last = plan.messages
    rounds = (step for step in steps if step.type in ("tool_call", "tool_result"))
    return {
        "Answer": answer_of(plan, steps),
        "Error": run.error,
        "Message": text_of(last),
        "Thinking": "\n\n".join(step.text for step in steps if step.type == "thinking"),
        "Tool calls": "\n".join(map(_tool_line, rounds)),
        "Skill text": "\n\n".join(skill.text for skill in plan.skills.fired),
        "Earlier messages": "\n\n".join(f"{each['role']}: {text_of(each)}" for each in earlier),
    }


def _tool_line(step: Step) -> str:
    return f"{step.name}({step.text})" if step.type == "tool_call" else f"  → {step.text}"


def _cut(text: str) -> str:
    if len(text) <= LONGEST_TEXT:
        return text
    return f"{text[:LONGEST_TEXT]}\n[The run's page has the rest.]"
