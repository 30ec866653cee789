"""What a run was asked, as a person reads it: the messages, and the skills that they fired."""

from collections.abc import Sequence
from dataclasses import dataclass

from sotto_app.core.messages import INSTRUCTION_ROLES, Json, Message, text_of
from sotto_app.models import Run, Skill

EARLIER_MESSAGES = 20


@dataclass(frozen=True, slots=True)
class Said:
    """One message of the request."""

    role: str
    text: str
    attachments: list[str]  # named, and never loaded


@dataclass(frozen=True, slots=True)
class Request:
    instructions: list[Said]
    left_out: int  # messages before `earlier`
    earlier: list[Said]
    new: list[Said]  # since the last reply


def request_of(messages: Sequence[Message]) -> Request:
    talk = [at for at, message in enumerate(messages) if message["role"] not in INSTRUCTION_ROLES]
    replies = [n for n, at in enumerate(talk[:-1], 1) if messages[at]["role"] == "assistant"]
    split = max(replies[-1] if replies else 0, len(talk) - EARLIER_MESSAGES)
    left_out = max(0, split - EARLIER_MESSAGES)
    instructions = [
        at for at, message in enumerate(messages) if message["role"] in INSTRUCTION_ROLES
    ]
    first, earlier, new = (
        [said(messages[at]) for at in part]
        for part in (instructions[:EARLIER_MESSAGES], talk[left_out:split], talk[split:])
    )
    return Request(first, left_out, earlier, new)


def said(message: Message) -> Said:
    content, calls = message.get("content"), message.get("tool_calls")
    parts = (
        [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    )
    kinds = [str(part.get("type", "text"))[:40] for part in parts]
    attached = [k.removeprefix("input_").removesuffix("_url") for k in kinds if k != "text"]
    attached += ["tool call"] * len(calls) if isinstance(calls, list) else []
    return Said(message["role"], text_of(message), attached[:EARLIER_MESSAGES])


def skills_of(run: Run) -> list[Json]:
    """Each with the text that the model was given, and its `pk` if it still exists."""
    fired = run.plan.get("skills", [])
    texts = run.setup.body.get("skill_texts", []) if run.setup else []
    stored = Skill.objects.filter(name__in=[skill["name"] for skill in fired])
    pks = dict(stored.values_list("name", "pk"))
    return [
        skill | {"text": text, "pk": pks.get(skill["name"])}
        for skill, text in zip(fired, texts, strict=True)
    ]
