"""The messages that the model is sent.

Providers bill and answer by a cached prefix, so each call's messages extend the last call's: a
skill stays on the message that fired it, and an earlier reply is always written out the same way.
Only the closing instruction, added to the last message, comes and goes.
"""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby

from sotto_app.core.actions import Ask
from sotto_app.core.messages import INSTRUCTION_ROLES, Json, Message, text_of, with_text
from sotto_app.core.outgoing.replay import Replayer
from sotto_app.core.plan import Plan
from sotto_app.core.profiles import Profile
from sotto_app.core.thinking import wants_json


def transcript(plan: Plan, ask: Ask, profile: Profile, strategy: str) -> list[Message]:
    replayer = Replayer(plan, profile, strategy, ask.dropped)
    history = list(_history(plan, replayer))
    history += replayer.rounds(ask.turns, ask.shortened_before)
    messages = _with_instructions(history, _instructions(plan, strategy), profile)
    if closing := _closing(plan, ask, profile):
        return _with_closing(messages, closing, keep_prefill=ask.purpose in ("reply", "answer"))
    return messages


def _history(plan: Plan, replayer: Replayer) -> Iterator[Message]:
    attached: dict[int | None, list[str]] = {}
    for skill in plan.skills.fired:
        text = plan.prompts.skill.format(name=skill.name, text=skill.text)
        attached.setdefault(skill.message_index, []).append(text)
    for index, message in enumerate(plan.messages):
        if message["role"] == "assistant":
            yield from replayer.reply(message, plan.earlier.get(index))
        elif index in attached:
            yield with_text(message, "\n\n".join(attached[index]))
        else:
            yield message


def _depth(plan: Plan) -> str:
    depths = plan.prompts.depths
    return depths.get(plan.thinking.resolved_effort(), depths["medium"])


def _instructions(plan: Plan, strategy: str) -> list[str]:
    tags = strategy == "prompted" and not wants_json(plan.parameters)
    instructions = [plan.prompts.tags.format(depth=_depth(plan))] if tags else []
    leading = (skill for skill in plan.skills.fired if skill.message_index is None)
    return instructions + [plan.prompts.skill.format(name=s.name, text=s.text) for s in leading]


def _with_instructions(
    messages: list[Message], added: Sequence[str], profile: Profile
) -> list[Message]:
    """One system message at the start, which is all that many chat templates accept."""
    count = next((i for i, m in enumerate(messages) if m["role"] not in INSTRUCTION_ROLES), None)
    leading, rest = messages[:count], messages[count:] if count is not None else []
    if any(message["role"] in INSTRUCTION_ROLES for message in rest):
        rest = _placed_in_line(rest, profile)
    if len(leading) == 1 and _has_cache_marks(leading[0]):
        system = {**leading[0], "role": "system"}
        return [with_text(system, "\n\n".join(added)) if added else system, *rest]
    text = "\n\n".join(filter(None, [*map(text_of, leading), *added]))
    return [{"role": "system", "content": text}, *rest] if text else rest or messages


def _has_cache_marks(message: Message) -> bool:
    content = message.get("content")
    return isinstance(content, list) and any("cache_control" in part for part in content)


def _placed_in_line(messages: list[Message], profile: Profile) -> list[Message]:
    """Later instructions stay where they are: moving them to the top would change the prefix.

    Where the provider takes none, they join a neighbouring message, so that roles still alternate.
    """
    if profile.late_instructions:
        return [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    placed: list[Message] = []
    waiting = ""
    for instructs, group in groupby(messages, lambda m: m["role"] in INSTRUCTION_ROLES):
        if not instructs:
            placed += _led_by(waiting, list(group))
            waiting = ""
        elif placed[-1]["role"] == "assistant":
            waiting = "\n\n".join(map(text_of, group))
        else:
            placed[-1] = with_text(placed[-1], "\n\n".join(map(text_of, group)))
    return placed + _led_by(waiting, [])


def without_system_role(messages: list[Message]) -> list[Message]:
    first, *rest = messages
    return _led_by(text_of(first), rest) if first["role"] == "system" else messages


def _led_by(instruction: str, messages: list[Message]) -> list[Message]:
    """The messages, with the instruction in the user's voice at their start."""
    if not instruction:
        return messages
    if not messages or messages[0]["role"] != "user":
        return [{"role": "user", "content": instruction}, *messages]
    content = messages[0]["content"]
    if isinstance(content, list):
        content = [{"type": "text", "text": instruction}, *content]
    else:
        content = f"{instruction}\n\n{content}"
    return [messages[0] | {"content": content}, *messages[1:]]


def _closing(plan: Plan, ask: Ask, profile: Profile) -> str:
    prompts = plan.prompts
    if ask.purpose == "think":
        return prompts.think.format(depth=_depth(plan))
    if ask.purpose == "choose":
        listed = (f"Candidate {n}:\n{text}" for n, text in enumerate(ask.candidates, 1))
        return prompts.choose.format(count=len(ask.candidates), candidates="\n\n".join(listed))
    parts = [prompts.answer.format(notes=ask.notes)] if ask.notes else []
    if ask.wrapping_up:
        parts.append(prompts.wrap_up)
    if wants_json(plan.parameters) and (ask.notes or "response_format" in profile.refused):
        parts.append(_json_instruction(plan, plan.parameters["response_format"], profile))
    return "\n\n".join(parts)


def _json_instruction(plan: Plan, response_format: Json, profile: Profile) -> str:
    schema = (response_format.get("json_schema") or {}).get("schema")
    if schema and "response_format" in profile.refused:
        return plan.prompts.json_schema.format(schema=json.dumps(schema))
    return plan.prompts.json


def _with_closing(messages: list[Message], closing: str, keep_prefill: bool) -> list[Message]:
    """Added to the last message, since strict templates refuse a user turn after a user or tool."""
    last = messages[-1]
    if last["role"] != "assistant":
        return [*messages[:-1], with_text(last, closing)]
    if len(messages) == 1 or messages[-2]["role"] == "assistant" or last.get("tool_calls"):
        return [*messages, {"role": "user", "content": closing}]
    prefill = [last] if keep_prefill else []
    return [*messages[:-2], with_text(messages[-2], closing), *prefill]
