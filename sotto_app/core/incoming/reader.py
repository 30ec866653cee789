"""Reading one model call's reply, whole or streamed, into events and then into steps."""

from collections.abc import Sequence
from dataclasses import replace

from sotto_app.core.actions import Ask
from sotto_app.core.events import AnswerDelta, Event, ThinkingDelta
from sotto_app.core.incoming.answer_limit import AnswerLimit
from sotto_app.core.incoming.counting import estimated_usage, logprobs_of, with_reasoning
from sotto_app.core.incoming.failures import broken
from sotto_app.core.incoming.payloads import CONTENT, END, Payloads
from sotto_app.core.incoming.prompted_tools import read_prompted_reply
from sotto_app.core.incoming.responses_api import as_chat_payload
from sotto_app.core.incoming.tags import Piece, TagSplitter, starts_inside_block
from sotto_app.core.messages import Json, parse_json
from sotto_app.core.outgoing.request import UpstreamRequest
from sotto_app.core.plan import Plan, Target
from sotto_app.core.steps import Step, notice
from sotto_app.core.turns import Call

OVER_BUDGET = "The model thought on after budget_tokens was spent. That thinking was left out."


class Reader:
    """`feed` it the payloads as they come, then `close` it and take its `steps`."""

    def __init__(
        self, plan: Plan, ask: Ask, target: Target, request: UpstreamRequest, id_prefix: str
    ) -> None:
        self._plan, self._ask, self._target, self._request = plan, ask, target, request
        self._id_prefix = id_prefix  # for tool calls that come without an id of their own
        self._payloads = Payloads(target.profile, request.streamed)
        self._limit = AnswerLimit(request.stops, request.answer_tokens)
        self._splitter: TagSplitter | None = None
        self._events: list[Event] = []
        self._thinking: list[str] = []
        self._thought = 0  # the characters in that
        self._later_blocks: list[int] = []  # where in it each block after the first starts
        self._answer: list[str] = []
        self._calls: list[Call] = []
        self._source = ""  # where the first reasoning came
        self._may_be_answer: list[str] = []  # reasoning that looks like the JSON asked for
        self._envelope: list[str] = []  # the JSON of a reply with prompted tools
        self._left_out = 0  # characters of thinking past the budget
        self._unwanted_call = False
        self._drafting = False
        self._closed = False

    @property
    def has_enough(self) -> bool:
        """The answer has met the client's `stop` or `max_tokens`, so the rest is not needed."""
        return self._limit.finish is not None

    @property
    def has_ended(self) -> bool:
        return self._payloads.finish is not None

    def feed(self, payloads: Sequence[Json]) -> list[Event]:
        """Runs of chunks are joined, so work is done for each read rather than for each token."""
        source, texts = CONTENT, list[str]()
        try:
            for payload in payloads:
                if self._request.path == "/responses" and payload is not END:
                    payload = as_chat_payload(payload)
                for came_in, text in self._payloads.read(payload):
                    if came_in != source:
                        self._take(source, "".join(texts))
                        source, texts = came_in, []
                    texts.append(text)
            self._take(source, "".join(texts))
        except (AttributeError, LookupError, TypeError) as error:
            raise broken("is not in OpenAI's format") from error
        return self._take_events()

    def close(self) -> list[Event]:
        if not (self.has_ended or self.has_enough):
            raise broken("ended before it was complete")
        if self._splitter:
            self._route(self._splitter.close(cut_off=self._payloads.finish == "length"))
        if self._ask.may_call_tools and not self.has_enough:
            self._calls = self._payloads.calls.calls(self._id_prefix)
        self._settle_misfiled_json()
        if self._envelope:
            self._open_envelope()
        self._say(self._limit.close())
        self._closed = True
        return self._take_events()

    def _open_envelope(self) -> None:
        """Small models copy their last call instead of reading its result. That is no reply."""
        text, calls = read_prompted_reply("".join(self._envelope), self._id_prefix)
        self._say(self._limit.feed(text))
        barred = not self._ask.may_call_tools or self._plan.parameters.get("tool_choice") == "none"
        for call in calls:
            made = {"tool": call.name, "arguments": parse_json(call.arguments)}
            self._unwanted_call = barred or made in self._request.just_answered
            self._calls = [] if self._unwanted_call else calls

    def _take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def _take(self, source: str, text: str) -> None:
        if not text:
            return
        if source != CONTENT:
            self._take_reasoning(source, text)
            return
        if self._payloads.whole and (usage := self._payloads.usage):
            self._limit.allow(text, usage.completion - usage.reasoning)
        if self._request.strategy == "off":
            self._take_answer(text)
        else:
            self._splitter = self._splitter or self._new_splitter(text)
            self._route(self._splitter.feed(text))

    def _new_splitter(self, text: str) -> TagSplitter:
        separated = bool(self._source)  # The server has a parser, so no block is left open.
        announced = self._target.profile.opens_block and not self._request.expects_json
        evident = self._payloads.whole and not self._request.expects_json
        inside = not separated and (announced or (evident and starts_inside_block(text)))
        return TagSplitter(inside=inside, has_thought=separated or self._ask.purpose == "answer")

    def _take_reasoning(self, source: str, text: str) -> None:
        self._source = self._source or source
        if self._splitter:
            self._splitter.has_thought = True  # A block may now repeat this, so it is held.
        # A grammar forbids the closing tag, so some servers file the whole JSON as reasoning.
        constrained = self._request.expects_json or self._request.prompted_tools
        if constrained and not self._thinking:
            first = (self._may_be_answer[0] if self._may_be_answer else text).lstrip()
            if first[:1] in "{[":
                self._may_be_answer += [text] if first else []
                return
        self._think(text)

    def _settle_misfiled_json(self) -> None:
        text, self._may_be_answer = "".join(self._may_be_answer), []
        unanswered = not (self._answer or self._envelope or self._calls)
        if unanswered and (parse_json(text) is not None or self._payloads.finish == "length"):
            self._take_answer(text.strip())
        else:
            self._think(text)

    def _route(self, pieces: list[Piece]) -> None:
        for kind, text in pieces:
            if kind == "answer":
                self._take_answer(text)
            elif kind == "thinking" or not self._thinking:
                self._think(text)
            elif self._later_blocks or text != "".join(self._thinking).strip():
                self._later_blocks.append(self._thought)
                self._think(f"\n\n{text}")

    def _take_answer(self, text: str) -> None:
        if self._ask.purpose == "think":  # All that this call writes is thinking.
            if not self._drafting and (text := text.lstrip()):
                self._drafting, text = True, "\n\n" * bool(self._thinking) + text
            self._think(text)
        elif self._request.prompted_tools:
            self._envelope.append(text)
        else:
            self._say(self._limit.feed(text))

    def _think(self, text: str) -> None:
        if not text:
            return
        if self._plan.thinking.budget_tokens and self._ask.purpose == "answer":
            self._left_out += len(text)
            return
        gap = not self._thinking and any(turn.thinking for turn in self._ask.turns)
        self._thinking.append(text)
        self._thought += len(text)
        self._events.append(ThinkingDelta("\n\n" * gap + text, self._ask.branch))

    def _say(self, text: str) -> None:
        if text:
            gap = not self._answer and any(turn.text for turn in self._ask.turns)
            self._answer.append(text)
            self._events.append(AnswerDelta("\n\n" * gap + text, self._ask.branch))

    def steps(self, timings: Json) -> list[Step]:
        """The call's steps. If the reader was not closed, what came before the call broke off."""
        branch, thinking, text = self._ask.branch, "".join(self._thinking), "".join(self._answer)
        finish = self._limit.finish or self._payloads.finish
        outputs = []
        if thinking.strip():
            cut = not self._closed or (finish == "length" and not text and not self._calls)
            outputs.append(Step("thinking", branch, thinking, data={"cut": True} if cut else {}))
        if text:
            is_answer = not self._calls and self._ask.purpose != "choose"
            outputs.append(Step("answer" if is_answer else "remark", branch, text))
        outputs += [call.as_step(branch) for call in self._calls]
        if not (self._closed or outputs):
            return []
        details = self._details(text) | timings
        details |= {"finish": finish, "produced": len(outputs) if self._closed else None}
        notices = [notice("budget", OVER_BUDGET, branch)] if self._left_out else []
        return [Step("model_call", branch, data=details), *outputs, *notices]

    def _details(self, text: str) -> Json:
        payloads, target = self._payloads, self._target
        thought = self._thought + self._left_out
        said = len(text) + sum(len(call.arguments) + len(call.name) for call in self._calls)
        usage = payloads.usage or estimated_usage(self._plan.messages, thought + said)
        if self._ask.purpose == "think":
            usage = replace(usage, reasoning=usage.completion)
        usage = with_reasoning(usage, thought, said)
        details: Json = {
            "purpose": self._ask.purpose,
            "upstream": target.upstream,
            "model": target.model,
            "provider": target.profile.provider,
            "usage": [usage.prompt, usage.completion, usage.reasoning, usage.cached],
        }
        if target.prices:
            details["cost"] = target.prices.cost_of(usage)
        optional = {
            "estimated": payloads.usage is None,
            "stopped": self.has_enough,
            "unwanted_call": self._unwanted_call,
            "reasoning_in": self._source or (self._splitter and self._splitter.tag),
            "opaque": payloads.opaque if self._calls else None,
            "message": payloads.message,
            "envelope": payloads.envelope,
            "logprobs": payloads.logprobs and logprobs_of(text, payloads.logprobs),
            "later_blocks": self._later_blocks,
        }
        return details | {name: value for name, value in optional.items() if value}
