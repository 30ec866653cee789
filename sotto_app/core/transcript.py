"""Build the messages that the model is sent.

Providers bill and answer by a cached prefix, so each call's messages extend the last call's: a
skill stays on the message that fired it, and an earlier reply is always written out the same way.
Only the closing instruction, added to the last message, comes and goes.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import groupby

from sotto_app.core.actions import CALL_IDS, REPLAY, SHORTENED_CHARACTERS, CallOptions, CallSpec
from sotto_app.core.attachments import RUN_SKILL_SCRIPT, name_attachments
from sotto_app.core.messages import (
    INSTRUCTION_ROLES,
    Json,
    Message,
    append_text,
    estimate_prompt_tokens,
    estimate_tokens,
    extract_text,
    list_hosted_calls,
    parse_json,
    take_leading_instructions,
)
from sotto_app.core.plan import Plan, Profile
from sotto_app.core.turns import Call, Turn, join_thinking, take_turns_since_tools

CONTEXT_SHARE = 0.9  # Estimates of tokens can be low, and Sotto adds instructions of its own.

# Of what a client echoes, these go upstream. SDKs add others, which strict servers refuse.
KEPT_FIELDS = ("role", "name", "audio", "function_call", "prefix", "partial", "cache_control")
STRICTEST_CALL_ID = "[a-zA-Z0-9]{9}"


def build_transcript(
    plan: Plan,
    call: CallSpec,
    profile: Profile,
    options: CallOptions,
    restore: Callable[[Message], Message],
) -> list[Message]:
    skills: dict[int | None, list[str]] = {}  # by the index of their message; None: the system's
    for skill in plan.skills.fired:
        text = plan.prompts.skill.format(name=skill.name, text=skill.text)
        place = None if skill.message_index in plan.dropped_messages else skill.message_index
        skills.setdefault(place, []).append(text)
    replayer = Replayer(plan, profile, options.replay_place, call.dropped)
    history: list[Message] = []
    given = plan.messages
    if plan.server_tools and plan.get_server_tool(RUN_SKILL_SCRIPT):
        given = name_attachments(given)
    for index, message in enumerate(map(restore, given)):
        if index in plan.dropped_messages:
            continue
        if message["role"] == "assistant":
            turns = plan.earlier.get(index, ())
            # A client that got the raw reply has all of it, unless tool rounds came before.
            is_whole = len(turns) == 1 and bool(turns[0].step.native)
            is_original = isinstance(message.get("content"), list) and options.is_as_sent
            if is_original and (is_whole or not turns):
                history.append(message)
            else:
                history += replayer.write_reply(message, turns)
        elif index in skills:
            history.append(append_text(message, "\n\n".join(skills[index])))
        else:
            history.append(message)
    history += replayer.write_rounds(call.turns, call.shortened_before, call.stale_turns)
    if CALL_IDS in call.dropped:
        history = _with_valid_call_ids(history, STRICTEST_CALL_ID)
    elif profile.call_id_pattern:
        history = _with_valid_call_ids(history, profile.call_id_pattern)
    messages = _with_instructions(history, [*options.instructions, *skills.get(None, ())], profile)
    if options.closing:
        return _with_closing(messages, options.closing, keep_prefill=options.writes == "answer")
    return messages


def choose_dropped_messages(plan: Plan, context_tokens: int) -> range:
    """Return the fewest early turns to drop so that the prompt and a reply fit the context.

    The leading instructions and the last user turn always stay.
    """
    messages = plan.messages
    first = len(take_leading_instructions(messages))
    reply = plan.parameters.get("max_completion_tokens") or context_tokens // 4
    room = int(context_tokens * CONTEXT_SHARE) - min(reply, context_tokens // 2)
    room -= estimate_prompt_tokens(messages[:first], plan.tools)
    room -= sum(estimate_tokens(skill.text) for skill in plan.skills.fired)
    start = None
    for index in reversed(range(first, len(messages))):
        room -= estimate_prompt_tokens([messages[index]], ())
        if room < 0 and start is not None:
            return range(first, start)
        if messages[index]["role"] == "user":
            start = index
    return range(0)


def _with_valid_call_ids(messages: list[Message], pattern: str) -> list[Message]:
    """Replace each tool call's id that the provider would refuse, the same way every time."""

    def with_valid_id(holder: Json, name: str) -> Json:
        call_id = str(holder.get(name))
        if re.fullmatch(pattern, call_id):
            return holder
        return holder | {name: sha256(call_id.encode(errors="replace")).hexdigest()[:9]}

    valid: list[Message] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": [with_valid_id(call, "id") for call in calls]}
        elif message["role"] == "tool":
            message = with_valid_id(message, "tool_call_id")
        valid.append(message)
    return valid


def _with_instructions(
    messages: list[Message], added: Sequence[str], profile: Profile
) -> list[Message]:
    """Join all leading instructions in one system message, as many chat templates demand."""
    leading = take_leading_instructions(messages)
    rest = messages[len(leading) :]
    if any(message["role"] in INSTRUCTION_ROLES for message in rest):
        rest = _place_late_instructions(rest, profile)
    if len(leading) == 1 and _has_cache_marks(leading[0]):
        system = {**leading[0], "role": "system"}
        if added:
            system = append_text(system, "\n\n".join(added))
        return [system, *rest]
    text = "\n\n".join(filter(None, [*map(extract_text, leading), *added]))
    if text:
        return [{"role": "system", "content": text}, *rest]
    return rest or messages


def _has_cache_marks(message: Message) -> bool:
    content = message.get("content")
    return isinstance(content, list) and any("cache_control" in part for part in content)


def _place_late_instructions(messages: list[Message], profile: Profile) -> list[Message]:
    """Keep later instructions where they are: moving them to the top would change the prefix.

    Where the provider takes none, they join a neighbouring message, so that roles still alternate.
    """
    if profile.late_instructions:
        return [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    placed: list[Message] = []
    waiting = ""
    for instructs, group in groupby(messages, lambda m: m["role"] in INSTRUCTION_ROLES):
        if not instructs:
            placed += _prepend_instruction(waiting, list(group))
            waiting = ""
        elif placed[-1]["role"] == "assistant":
            waiting = "\n\n".join(map(extract_text, group))
        else:
            placed[-1] = append_text(placed[-1], "\n\n".join(map(extract_text, group)))
    return placed + _prepend_instruction(waiting, [])


def replace_system_role(messages: list[Message]) -> list[Message]:
    first, *rest = messages
    if first["role"] != "system":
        return messages
    return _prepend_instruction(extract_text(first), rest)


def acknowledge_results(messages: list[Message]) -> list[Message]:
    """Put a short reply between a tool's result and a user's message that follows it."""
    separated = messages[:1]
    for message in messages[1:]:
        if message["role"] == "user" and separated[-1]["role"] == "tool":
            separated.append({"role": "assistant", "content": "OK."})
        separated.append(message)
    return separated


def _prepend_instruction(instruction: str, messages: list[Message]) -> list[Message]:
    """Put the instruction at the start of the messages, in the user's voice."""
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


def _with_closing(messages: list[Message], closing: str, keep_prefill: bool) -> list[Message]:
    """Append to the last message: strict templates refuse a user turn after a user or tool."""
    last = messages[-1]
    if last["role"] != "assistant":
        return [*messages[:-1], append_text(last, closing)]
    if len(messages) == 1 or messages[-2]["role"] == "assistant" or last.get("tool_calls"):
        return [*messages, {"role": "user", "content": closing}]
    prefill = [last] if keep_prefill else []
    return [*messages[:-2], append_text(messages[-2], closing), *prefill]


@dataclass(frozen=True, slots=True)
class Replayer:
    """Writes earlier assistant turns out again, with the reasoning that the provider wants back."""

    plan: Plan
    profile: Profile
    usual_place: str  # see `CallOptions.replay_place`
    dropped: frozenset[str]

    def write_reply(self, message: Message, turns: Sequence[Turn] | None) -> list[Message]:
        """Write an assistant message of the client's history, restored from its run if known."""
        if turns and turns[-1].calls:
            return self.write_rounds(turns)
        if turns:
            recent = take_turns_since_tools(turns)
            said = {"role": "assistant", "content": turns[-1].text}
            return [
                *self.write_rounds(turns),
                self._with_reasoning(said, join_thinking(recent), turns[-1]),
            ]
        if len(message) == 2 and not self.profile.replay_every_turn and "content" in message:
            return [message]
        return [self._clean_client_message(message)]

    def write_rounds(
        self, turns: Sequence[Turn], shortened_before: int = 0, stale_turns: int = 0
    ) -> list[Message]:
        """Write each turn that called tools, followed by the results that Sotto has for them."""
        messages: list[Message] = []
        start, plan = 0, self.plan
        # Later runs of the conversation share these turns, so the terms cover the plan too.
        of_plan = (plan.limits.result_characters, bool(plan.tools))
        terms = (self.profile, self.usual_place, self.dropped, shortened_before, of_plan)
        for end, turn in enumerate(turns, 1):
            if turn.calls:
                written_terms, written = turn.written
                if written_terms != terms:
                    called = self._write_calls(turn)
                    # Shortening breaks a signature that covers all the messages before it.
                    if end > stale_turns or not self.profile.signs_history:
                        called = self._with_reasoning(called, join_thinking(turns[start:end]), turn)
                    written = [called, *self._write_results(turn.calls, shortened_before)]
                    turn.written = (terms, written)
                messages += written
                start = end
        return messages

    def _write_calls(self, turn: Turn) -> Message:
        own = turn.step.provider == self.profile.provider
        calls = [
            _clean_call(call.as_openai()) | (call.opaque if own else {}) for call in turn.calls
        ]
        return {"role": "assistant", "content": turn.text or None, "tool_calls": calls}

    def _write_results(self, calls: list[Call], shortened_before: int) -> Iterator[Message]:
        for call in calls:
            if call.result is None:
                continue
            text, shortened = call.result.text, call.position < shortened_before
            limit = SHORTENED_CHARACTERS if shortened else self.plan.limits.result_characters
            if limit and len(text) > limit:
                text = f"{text[:limit]}\n[Cut: the first {limit:,} of {len(text):,} characters.]"
            if call.approved_arguments != call.arguments:
                text = f"[A reviewer changed the arguments to {call.approved_arguments}]\n{text}"
            yield {"role": "tool", "tool_call_id": call.id, "content": text}

    def _clean_client_message(self, message: Message) -> Message:
        kept = {name: message[name] for name in KEPT_FIELDS if message.get(name) is not None}
        calls = message.get("tool_calls")
        kept["content"] = (
            message.get("content") or message.get("refusal") or (None if calls else "")
        )
        if calls:
            kept["tool_calls"] = [
                _clean_call(call) | self._pick_opaque_fields(call) for call in calls
            ]
            kept |= self._pick_opaque_fields(message)
        thinking = message.get("reasoning_content") or message.get("reasoning")
        return self._with_reasoning(kept, thinking if isinstance(thinking, str) else "", None)

    def _pick_opaque_fields(self, echoed: Json) -> Json:
        return {name: echoed[name] for name in self.profile.opaque_fields if echoed.get(name)}

    def _with_reasoning(self, message: Message, thinking: str, turn: Turn | None) -> Message:
        calls = message.get("tool_calls")
        every_turn = self.profile.replay_every_turn and bool(self.plan.tools)
        if calls and self.profile.unsigned_call.keys() - calls[0].keys():
            calls[0] = self.profile.unsigned_call | calls[0]
        ran_hosted = False
        if turn and self.profile.offers_hosted_tools:
            ran_hosted = bool(list_hosted_calls(turn.step.opaque))
        if REPLAY in self.dropped or not (calls or every_turn or ran_hosted):
            return message
        if turn and turn.step.provider == self.profile.provider:
            message |= turn.step.opaque
        place = self._choose_place(turn.step.reasoning_in if turn else "")
        if place == "none" or not (thinking or every_turn):
            return message
        if place == "parts":
            thought = {"type": "thinking", "thinking": [{"type": "text", "text": thinking}]}
            text = extract_text(message)
            parts = [thought, {"type": "text", "text": text}] if text else [thought]
            return message | {"content": parts}
        if place.startswith("<"):
            block = f"{place}\n{thinking}\n</{place[1:]}"
            return message | {"content": f"{block}\n\n{extract_text(message)}".rstrip()}
        return message | {place: thinking}

    def _choose_place(self, received: str) -> str:
        """Say where reasoning goes back: a field's name, `parts`, an opening tag, or `none`."""
        came_natively = bool(received) and not received.startswith("<")
        native = came_natively or self.profile.has_native_reasoning
        if native and self.profile.replay != "as_received":
            return self.profile.replay
        if self.usual_place == "none" and not came_natively:
            return "none"
        return received or self.usual_place


def _clean_call(call: Json) -> Json:
    """Return the call with only its standard fields, and arguments that a server can parse."""
    function = call.get("function")
    if function is None:
        return call
    arguments = function.get("arguments") or "{}"
    if not isinstance(parse_json(arguments), dict):
        arguments = json.dumps({"invalid_json": arguments})
    function = {"name": function.get("name"), "arguments": arguments}
    return {"id": call.get("id"), "type": "function", "function": function}
