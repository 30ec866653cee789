"""Read one model call's reply, whole or streamed, into events and then into steps."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from sotto_app.core.dialects.upstream.base import CONTENT, HOSTED_CALL
from sotto_app.core.errors import broken_reply_error
from sotto_app.core.messages import (
    Json,
    estimate_prompt_tokens,
    estimate_tokens,
    parse_json,
    take_tokens,
)
from sotto_app.core.outcome import AnswerDelta, Event, HostedCall, NativeEvent, ThinkingDelta
from sotto_app.core.plan import Plan
from sotto_app.core.prompted_tools import read_prompted_reply
from sotto_app.core.providers import is_llamacpp
from sotto_app.core.request import PreparedCall
from sotto_app.core.steps import (
    AnswerStep,
    ModelCallStep,
    NoticeStep,
    RemarkStep,
    Step,
    ThinkingStep,
    Usage,
)
from sotto_app.core.tags import Piece, PrefillEcho, TagSplitter, starts_inside_block
from sotto_app.core.text_calls import TextCallReader
from sotto_app.core.turns import Call

MAX_UNCOUNTED = 16_384  # characters of an answer, which each further chunk copies
STARTS_OVER = "The model did not think, so Sotto asks again and begins the thinking for it."
OVER_BUDGET = "The model thought on after budget_tokens was spent. That thinking was left out."


class ReplyReader:
    """`feed` it the payloads as they come, then `close` it and call `build_steps`.

    Some chat templates open the thinking block themselves, so a reply has only the closing tag.
    `opens_block` says whether this model's last reply was like that, if there was one.
    """

    def __init__(
        self, plan: Plan, prepared: PreparedCall, id_prefix: str, opens_block: bool | None = None
    ) -> None:
        self.needs_prefill = False
        self._is_dropped = False  # The call is to be made again, with a prefill.
        self._opens_block = opens_block
        self._is_native = prepared.options.is_as_sent and not plan.hides_reasoning
        self._native_events: list[Event] = []
        self._is_block_presumed = False
        self._received: list[str] = []  # all reasoning and content, as it came
        self._content: list[str] = []
        self._echo = PrefillEcho(prepared.options.prefill, prepared.options.first_words)
        self._text_calls: TextCallReader | None = None
        if prepared.may_call_in_text:
            self._text_calls = TextCallReader(plan.tools, not prepared.expects_json)
        self._plan, self._prepared = plan, prepared
        self._spec, self._options = prepared.spec, prepared.options
        self._id_prefix = id_prefix  # for tool calls that come without an id of their own
        self._decoder = prepared.dialect.decoder(prepared.request, prepared.target.profile)
        self._limit = AnswerLimit(prepared.stops, prepared.options.caps.answer)
        self._splitter: TagSplitter | None = None
        self._events: list[Event] = []
        self._thinking: list[str] = []
        self._thinking_length = 0
        self._later_blocks: list[int] = []  # where in the thinking blocks 2, 3, ... start
        self._answer: list[str] = []
        self._calls: list[Call] = []
        self._reasoning_source = ""  # the field in which the first reasoning came
        self._may_be_answer: list[str] = []  # reasoning that looks like the JSON asked for
        self._prompted_json: list[str] = []  # the reply of a model with prompted tools
        self._length_over_budget = 0
        self._hosted_count = 0  # the hosted calls that have been passed on
        self._has_unwanted_call = False
        self._has_notes = False  # a call that only thinks has begun its text
        self._is_closed = False

    @property
    def has_enough(self) -> bool:
        """Tell whether the reply is dropped, or has met the client's `stop` or `max_tokens`."""
        return self._is_dropped or self._limit.finish is not None

    @property
    def has_ended(self) -> bool:
        return self._decoder.finish is not None

    @property
    def has_begun(self) -> bool:
        """Tell whether the model has written anything."""
        decoder = self._decoder
        return any(self._received) or bool(decoder.hosted_calls or decoder.calls.build_calls(""))

    def feed(self, payloads: Sequence[Json]) -> list[Event]:
        for source, text in self._decoder.decode(payloads):
            self._received.append(text)
            if text and source == CONTENT:
                self._read_content(self._echo.feed(text))
            elif text:
                self._read_reasoning(source, text)
            elif source == HOSTED_CALL and self._plan.hosted:
                self._events += map(HostedCall, self._decoder.hosted_calls[self._hosted_count :])
                self._hosted_count = len(self._decoder.hosted_calls)
        if self._is_native and self._plan.is_live and not self._decoder.is_whole:
            self._native_events += map(NativeEvent, payloads)
            # Until the model writes, the call can still go to another route.
            if self._decoder.has_content:
                self._events += self._native_events
                self._native_events = []
        return self._take_events()

    def close(self) -> list[Event]:
        if self._is_dropped:
            return []
        if not (self.has_ended or self.has_enough):
            raise broken_reply_error("ended before it was complete")
        if held := self._echo.close():
            self._read_content(held)
        if self._splitter:
            self._read_pieces(self._splitter.close(cut_off=self._decoder.finish == "length"))
        elif self._options.splits_tags:
            self._read_untagged("".join(self._content))  # It is blank.
        if self._spec.may_call_tools and not self.has_enough:
            self._calls = self._decoder.calls.build_calls(self._id_prefix)
        if self._is_block_presumed and self._thinking and self._has_ended_unclosed:
            self._read_thinking_as_answer()
        self._read_json_sent_as_reasoning()
        if self._text_calls:
            rest, calls = self._text_calls.close(f"{self._id_prefix}t")
            self._add_answer(self._limit.feed(rest))
            if not (self._calls or self.has_enough):
                self._calls = calls
        if self._prompted_json:
            self._read_prompted_json()
        self._add_answer(self._limit.close())
        self._is_closed = not self._is_dropped
        return self._take_events()

    def _take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def _read_content(self, text: str) -> None:
        if self._reasoning_source and self._options.first_words:
            return  # This is an answer, which the stop that ends the thinking may have cut short.
        if self._decoder.is_whole and (usage := self._decoder.usage):
            self._limit.allow(text, usage.completion - usage.reasoning)
        self._content.append(text)
        if not self._options.splits_tags:
            self._read_untagged(text)
        elif self._splitter:
            self._read_pieces(self._splitter.feed(text))
        elif text.strip():
            text = "".join(self._content)
            self._splitter = self._make_splitter(text)
            self._read_pieces(self._splitter.feed(text))

    def _make_splitter(self, text: str) -> TagSplitter:
        if self._reasoning_source:  # The server has a parser, so no block is left open.
            return TagSplitter(has_thought=True)
        if self._options.prefill:  # Only that of a first call leaves the block open.
            is_first = self._spec.purpose == "reply"
            return TagSplitter(inside=is_first, has_thought=not is_first)
        has_thought = self._spec.purpose == "answer"
        is_constrained = self._prepared.expects_json or self._prepared.has_prompted_tools
        if is_constrained and text.lstrip().startswith(("{", "[", "`")):
            return TagSplitter(has_thought=has_thought)
        inside = self._prepared.target.profile.opens_block and not self._prepared.expects_json
        if self._decoder.is_whole and not inside:
            inside = starts_inside_block(text)
        # A reply that has ended by itself without closing a block was not inside one.
        if not inside and (not self._decoder.is_whole or self._decoder.finish == "length"):
            inside = self._is_block_presumed = self._presume_open_block()
        return TagSplitter(inside=inside, has_thought=has_thought)

    def _presume_open_block(self) -> bool:
        """Guess whether the reply starts inside a block. In doubt, hidden reasoning stays so."""
        profile = self._prepared.target.profile
        is_usual = profile.usually_opens_block and not self._prepared.is_switched_off
        if self._plan.hides_reasoning:
            return is_usual or self._opens_block is not False
        return is_usual if self._opens_block is None else self._opens_block

    def detect_open_block(self) -> bool | None:
        """Tell whether the template opened the thinking block, or None if the reply cannot show."""
        if self._reasoning_source:
            return False
        if not self._splitter or self._splitter.has_opener or self._options.prefill:
            return None
        if starts_inside_block("".join(self._content)):
            return True
        is_constrained = self._prepared.expects_json or self._prepared.has_prompted_tools
        is_prefilled = self._plan.messages[-1]["role"] == "assistant"
        return None if is_constrained or is_prefilled or not self._has_ended_unclosed else False

    @property
    def _has_ended_unclosed(self) -> bool:
        """Tell whether the model ended its reply by itself, with no tag that opens or closes."""
        splitter = self._splitter
        if not splitter or splitter.has_opener or splitter.has_closer or self._calls:
            return False
        return self._decoder.finish != "length" and "stop" not in self._prepared.chat_body

    def _read_thinking_as_answer(self) -> None:
        """Undo the presumption of an open block, which the reply never closed."""
        if not self._splitter or self._options.writes == "thinking":
            return
        if self._plan.hides_reasoning or not self._plan.is_live:  # The client has not seen it.
            self._thinking, self._thinking_length = [], 0
        self._splitter.tag = ""
        self._read_untagged("".join(self._content))

    def _read_reasoning(self, source: str, text: str) -> None:
        self._reasoning_source = self._reasoning_source or source
        if self._splitter:
            self._splitter.has_thought = True  # A block may now repeat this, so it is held.
        # A grammar forbids the closing tag, so some servers send the whole JSON as reasoning.
        constrained = self._prepared.expects_json or self._prepared.has_prompted_tools
        if constrained and not self._thinking:
            if self._may_be_answer or text.lstrip().startswith(("{", "[")):
                self._may_be_answer.append(text)
                return
            if not text.strip():
                return
        self._add_thinking(text)

    def _read_json_sent_as_reasoning(self) -> None:
        text, self._may_be_answer = "".join(self._may_be_answer), []
        unanswered = not (self._answer or self._prompted_json or self._calls)
        if unanswered and (parse_json(text) is not None or self._decoder.finish == "length"):
            self._read_untagged(text.strip())
        else:
            self._add_thinking(text)

    def _read_prompted_json(self) -> None:
        """Take the answer or the call, unless the model only copied its last call."""
        text, calls = read_prompted_reply("".join(self._prompted_json), self._id_prefix)
        self._add_answer(self._limit.feed(text))
        barred = not self._spec.may_call_tools or self._plan.parameters.get("tool_choice") == "none"
        for call in calls:
            made = {"tool": call.name, "arguments": parse_json(call.arguments)}
            self._has_unwanted_call = barred or made in self._prepared.just_answered
            self._calls = [] if self._has_unwanted_call else calls

    def _read_pieces(self, pieces: list[Piece]) -> None:
        for kind, text in pieces:
            if kind == "answer":
                if self._options.detects_prefill:
                    self._detect_need_for_prefill()
                if not self._is_dropped:
                    self._read_untagged(text)
            elif kind == "thinking" or not self._thinking:
                self._add_thinking(text)
            elif self._later_blocks or text != "".join(self._thinking).strip():
                self._later_blocks.append(self._thinking_length)
                self._add_thinking(f"\n\n{text}")

    def _detect_need_for_prefill(self) -> None:
        """Drop an answer that begins with no thinking, if its server takes a prefill."""
        if self._thinking or self._answer or not is_llamacpp(self._decoder.envelope):
            return
        self.needs_prefill = True
        # Under a cap on all tokens, too few might be left for another call.
        self._is_dropped = not self._plan.parameters.get("max_completion_tokens")

    def _read_untagged(self, text: str) -> None:
        if not text:
            return
        if self._options.writes == "thinking":
            if not self._has_notes and (text := text.lstrip()):
                self._has_notes = True
                if self._thinking:
                    text = f"\n\n{text}"
            self._add_thinking(text)
        elif self._prepared.has_prompted_tools:
            self._prompted_json.append(text)
        elif self._text_calls:
            self._add_answer(self._limit.feed(self._text_calls.feed(text)))
        else:
            self._add_answer(self._limit.feed(text))

    def _add_thinking(self, text: str) -> None:
        if not text:
            return
        if self._plan.thinking.budget_tokens and self._spec.purpose == "answer":
            self._length_over_budget += len(text)
            return
        follows_earlier = not self._thinking and any(turn.thinking for turn in self._spec.turns)
        self._thinking.append(text)
        self._thinking_length += len(text)
        if follows_earlier:
            text = f"\n\n{text}"
        self._events.append(ThinkingDelta(text, self._spec.branch))

    def _add_answer(self, text: str) -> None:
        if not text:
            return
        follows_earlier = not self._answer and any(turn.text for turn in self._spec.turns)
        self._answer.append(text)
        if follows_earlier:
            text = f"\n\n{text}"
        self._events.append(AnswerDelta(text, self._spec.branch))

    def build_steps(self, keep_text: bool, **details: Any) -> list[Step]:
        """Return the call's steps. If it broke off, they hold its cost and what came before."""
        decoder, target, branch = self._decoder, self._prepared.target, self._spec.branch
        text, finish = "".join(self._answer), self._limit.finish or decoder.finish
        outputs = self._build_outputs(text, finish) if keep_text else []
        usage = self._count_usage(text)
        tier = decoder.envelope.get("service_tier", self._prepared.request.body.get("service_tier"))
        call = ModelCallStep(
            branch=branch,
            purpose=self._spec.purpose,
            upstream=target.upstream,
            model=target.model,
            provider=target.profile.provider,
            usage=usage,
            cost=target.prices.compute_cost(usage, tier) if target.prices else None,
            estimated=self._is_estimated,
            stopped=self._limit.finish is not None,
            stop_sequence=self._limit.stop_sequence,
            blanks=self._echo.blanks or "",
            unwanted_call=self._has_unwanted_call,
            reasoning_in=self._reasoning_source or (self._splitter.tag if self._splitter else ""),
            opaque=decoder.build_opaque() if self._calls or decoder.hosted_calls else {},
            message=decoder.build_message_extras(),
            envelope=decoder.envelope,
            native=decoder.build_native() if self._is_native and self._is_closed else {},
            logprobs=_take_answer_logprobs(decoder.logprobs, "".join(self._thinking), text),
            later_blocks=self._later_blocks,
            finish=finish,
            produced=len(outputs) if self._is_closed else None,
            **details,
        )
        if self._is_dropped:
            outputs.append(NoticeStep(branch=branch, kind="prefill", text=STARTS_OVER))
        if self._length_over_budget:
            outputs.append(NoticeStep(branch=branch, kind="budget", text=OVER_BUDGET))
        for item in decoder.hosted_calls:
            outputs.append(NoticeStep(branch=branch, kind="hosted", text=_describe_hosted(item)))
        return [call, *outputs]

    def _build_outputs(self, text: str, finish: str | None) -> list[Step]:
        branch, thinking = self._spec.branch, "".join(self._thinking)
        outputs: list[Step] = []
        if thinking.strip():
            cut = not self._is_closed or (finish == "length" and not text and not self._calls)
            outputs.append(ThinkingStep(branch=branch, text=thinking, cut=cut))
        if text and (self._calls or self._options.writes == "remark"):
            outputs.append(RemarkStep(branch=branch, text=text))
        elif text:
            outputs.append(AnswerStep(branch=branch, text=text))
        return outputs + [call.as_step(branch) for call in self._calls]

    @property
    def _is_estimated(self) -> bool:
        """Tell whether the upstream's final counts are missing."""
        usage = self._decoder.usage
        return usage is None or not usage.prompt or not self.has_ended

    def _count_usage(self, text: str) -> Usage:
        """Return the upstream's counts, with an estimate for each one that it did not give."""
        thought = self._thinking_length + self._length_over_budget
        said = len(text) + sum(len(call.arguments) + len(call.name) for call in self._calls)
        usage = self._decoder.usage
        if usage is None or self._is_estimated:
            calls = [call.name + call.arguments for call in self._decoder.calls.build_calls("")]
            written = estimate_tokens("".join(self._received + calls))
            body, usage = self._prepared.chat_body, usage or Usage()
            sent = usage.prompt or estimate_prompt_tokens(body["messages"], body.get("tools", ()))
            usage = replace(usage, prompt=sent, completion=max(usage.completion, written))
        if self._options.writes == "thinking":
            return replace(usage, reasoning=usage.completion)
        if thought and not usage.reasoning:
            return replace(usage, reasoning=round(usage.completion * thought / (thought + said)))
        return usage


def _describe_hosted(item: Json) -> str:
    asked = item.get("action") if isinstance(item.get("action"), dict) else None
    detail = json.dumps(asked, ensure_ascii=False) if asked else item.get("code")
    text = f"The upstream ran its {item['type'].removesuffix('_call')} tool."
    return f"{text} {detail or item.get('revised_prompt') or ''}".rstrip()


def _take_answer_logprobs(logprobs: list[Json], thinking: str, answer: str) -> Json | None:
    """Keep the tokens that spell the answer: not the thinking's, and none after a stop."""
    if not logprobs:
        return None
    tokens = [_read_token_bytes(entry) for entry in logprobs]
    spelled, wanted = b"".join(tokens), answer.encode(errors="replace")
    thought = thinking.strip().encode(errors="replace")
    start = spelled.find(wanted, spelled.find(thought) + len(thought) if thought in spelled else 0)
    if start < 0:
        start = spelled.rfind(wanted)
    if start < 0 and thinking:  # Tokens that cannot be placed may be the thinking's.
        return {"content": []}
    if start < 0:
        return {"content": logprobs}
    spans = zip(logprobs, tokens, accumulate(map(len, tokens)), strict=True)
    stop = start + len(wanted)
    return {"content": [e for e, token, end in spans if end > start and end - len(token) < stop]}


def _read_token_bytes(entry: Json) -> bytes:
    """Return a token's bytes, which may be only a part of a character."""
    given = entry.get("bytes")
    if isinstance(given, list) and given and all(type(n) is int and 0 <= n < 256 for n in given):
        return bytes(given)
    return str(entry["token"]).encode(errors="replace")


class AnswerLimit:
    """Holds the client's `stop` and `max_tokens` on the answer, where the upstream cannot."""

    def __init__(self, stops: tuple[str, ...], tokens: int | None) -> None:
        self.finish: str | None = None  # says which limit was met
        self.stop_sequence = ""  # the one that was met
        self._stops = stops
        self._tokens_left = tokens
        self._held = ""  # may be the start of a stop sequence
        self._uncounted = ""  # the end of what was passed on

    def feed(self, text: str) -> str:
        if self.finish:
            return ""
        if self._stops:
            text = self._cut_at_stop(text)
        return self._cut_at_token_limit(text)

    def allow(self, text: str, counted: int) -> None:
        """Lift the token limit if the upstream's own count of a whole answer is within it."""
        if self._tokens_left and estimate_tokens(text) / 2 <= counted <= self._tokens_left:
            self._tokens_left = None

    def close(self) -> str:
        held, self._held = self._held, ""
        if self.finish:
            return ""
        return self._cut_at_token_limit(held)

    def _cut_at_stop(self, text: str) -> str:
        text, self._held = self._held + text, ""
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.finish, self.stop_sequence = "stop", text[start:end]
            return text[:start]
        window = max(0, len(text) - max(map(len, self._stops)) + 1)
        for start in range(window, len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                self._held = text[start:]
                return text[:start]
        return text

    def _cut_at_token_limit(self, text: str) -> str:
        if self._tokens_left is None or not text:
            return text
        joined = self._uncounted + text
        if len(joined) <= min(self._tokens_left, MAX_UNCOUNTED):  # No token is under a character.
            self._uncounted = joined
            return text
        allowed = take_tokens(joined, self._tokens_left)
        if len(allowed) < len(joined):
            self.finish = "length"
            return allowed[len(self._uncounted) :]
        # A word may go on in the next chunk, so it is counted again then.
        self._uncounted = "" if joined[-1].isspace() else joined.rsplit(None, 1)[-1][-64:]
        self._tokens_left -= estimate_tokens(joined) - estimate_tokens(self._uncounted)
        return text
