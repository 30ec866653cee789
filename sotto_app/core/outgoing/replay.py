"""Writing earlier assistant turns out again, with the reasoning that each provider wants back."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sotto_app.core.messages import Json, Message, parse_json, text_of
from sotto_app.core.outgoing.refusals import REPLAY
from sotto_app.core.plan import Plan
from sotto_app.core.profiles import Profile
from sotto_app.core.rounds import SHORTENED_CHARACTERS
from sotto_app.core.thinking import NATIVE
from sotto_app.core.turns import Call, Turn, thinking_of

# Of what a client echoes, these go upstream. SDKs add others, which strict servers refuse.
KEPT_FIELDS = ("role", "name", "audio", "function_call", "prefix", "partial", "cache_control")


@dataclass(frozen=True, slots=True)
class Replayer:
    plan: Plan
    profile: Profile
    strategy: str
    dropped: frozenset[str]

    def reply(self, message: Message, turns: Sequence[Turn] | None) -> list[Message]:
        """An assistant message of the client's history, restored from its run if Sotto has that."""
        if turns and turns[-1].calls:
            return self.rounds(turns)
        if turns:
            recent = turns[max((i + 1 for i, t in enumerate(turns) if t.calls), default=0) :]
            said = {"role": "assistant", "content": turns[-1].text}
            return [*self.rounds(turns), self._with_reasoning(said, thinking_of(recent), turns[-1])]
        if len(message) == 2 and not self.profile.replay_every_turn and "content" in message:
            return [message]
        return [self._echoed(message)]

    def rounds(self, turns: Sequence[Turn], shortened_before: int = 0) -> list[Message]:
        """Each turn that called tools, followed by the results that Sotto has for them."""
        messages: list[Message] = []
        start, terms = 0, (self.profile, self.strategy, self.dropped, shortened_before)
        for end, turn in enumerate(turns, 1):
            if turn.calls:
                if turn.written[0] != terms:
                    called = self._called(turn, thinking_of(turns[start:end]))
                    turn.written = terms, [called, *self._results(turn.calls, shortened_before)]
                messages += turn.written[1]
                start = end
        return messages

    def _called(self, turn: Turn, thinking: str) -> Message:
        own = turn.data["provider"] == self.profile.provider
        calls = [_sound(call.as_openai()) | (call.opaque if own else {}) for call in turn.calls]
        message = {"role": "assistant", "content": turn.text or None, "tool_calls": calls}
        return self._with_reasoning(message, thinking, turn)

    def _results(self, calls: list[Call], shortened_before: int) -> Iterator[Message]:
        for call in calls:
            if call.result is None:
                continue
            text, shortened = call.result.text, call.position < shortened_before
            most = SHORTENED_CHARACTERS if shortened else self.plan.limits.result_characters
            if most and len(text) > most:
                text = f"{text[:most]}\n[Cut: the first {most:,} of {len(text):,} characters.]"
            if call.approved_arguments != call.arguments:
                text = f"[A reviewer changed the arguments to {call.approved_arguments}]\n{text}"
            yield {"role": "tool", "tool_call_id": call.id, "content": text}

    def _echoed(self, message: Message) -> Message:
        kept = {name: message[name] for name in KEPT_FIELDS if message.get(name) is not None}
        calls = message.get("tool_calls")
        kept["content"] = (
            message.get("content") or message.get("refusal") or (None if calls else "")
        )
        if calls:
            kept["tool_calls"] = [_sound(call) | self._opaque(call) for call in calls]
            kept |= self._opaque(message)
        thinking = message.get("reasoning_content") or message.get("reasoning")
        return self._with_reasoning(kept, thinking if isinstance(thinking, str) else "", None)

    def _opaque(self, echoed: Json) -> Json:
        return {name: echoed[name] for name in self.profile.opaque_fields if echoed.get(name)}

    def _with_reasoning(self, message: Message, thinking: str, turn: Turn | None) -> Message:
        calls = message.get("tool_calls")
        every_turn = self.profile.replay_every_turn and bool(self.plan.tools)
        if calls and self.profile.unsigned_call.keys() - calls[0].keys():
            calls[0] = self.profile.unsigned_call | calls[0]
        if REPLAY in self.dropped or not (calls or every_turn):
            return message
        if turn and turn.data["provider"] == self.profile.provider:
            message |= turn.data.get("opaque", {})
        place = self._place(turn.data.get("reasoning_in", "") if turn else "")
        if place == "none" or not (thinking or every_turn):
            return message
        if place == "parts":
            thought = {"type": "thinking", "thinking": [{"type": "text", "text": thinking}]}
            text = text_of(message)
            return message | {"content": [thought, *[{"type": "text", "text": text}] * bool(text)]}
        if place.startswith("<"):
            block = f"{place}\n{thinking}\n</{place[1:]}"
            return message | {"content": f"{block}\n\n{text_of(message)}".rstrip()}
        return message | {place: thinking}

    def _place(self, received: str) -> str:
        """Where reasoning goes back: a field's name, `parts`, an opening tag, or `none`."""
        came_natively = bool(received) and not received.startswith("<")
        native = came_natively or self.profile.strategy in NATIVE
        if native and self.profile.replay != "as_received":
            return self.profile.replay
        if self.strategy == "off" and not came_natively:
            return "none"
        return received or ("reasoning_content" if self.strategy in NATIVE else "<thinking>")


def _sound(call: Json) -> Json:
    """A call with only its standard fields, and arguments that a server can parse."""
    function = call.get("function")
    if function is None:
        return call
    arguments = function.get("arguments") or "{}"
    if not isinstance(parse_json(arguments), dict):
        arguments = json.dumps({"invalid_json": arguments})
    function = {"name": function.get("name"), "arguments": arguments}
    return {"id": call.get("id"), "type": "function", "function": function}
