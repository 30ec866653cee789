"""OpenAI's Responses API towards an upstream."""

from collections.abc import Iterator

from sotto_app.core.actions import HOSTED_TOOLS
from sotto_app.core.dialects.upstream.base import (
    CONTENT,
    END,
    HOSTED_CALL,
    Decoder,
    ModelInput,
    UpstreamDialect,
    UpstreamRequest,
    require_text,
)
from sotto_app.core.dialects.upstream.chat import CHAT_PATH, ChatDecoder
from sotto_app.core.errors import read_upstream_error
from sotto_app.core.messages import (
    HOSTED_CALLS,
    REASONING_ITEMS,
    WEB_SEARCH,
    Json,
    Message,
    extract_text,
)
from sotto_app.core.plan import Profile, get_tool_name
from sotto_app.core.steps import Usage

PATH = "/responses"
REASONING = "reasoning_content"
# Chat fields that this API lacks or has under another name. All others go through as they are.
CHAT_ONLY = (
    *("messages", "tools", "tool_choice", "response_format", "verbosity", "reasoning_effort"),
    *("max_tokens", "max_completion_tokens", "stream_options", "stop", "seed", "logprobs"),
    *("logit_bias", "presence_penalty", "frequency_penalty", "prediction", "modalities", "audio"),
)
# These name things that the provider's account stores, and all keys share that account.
ACCOUNT_FIELDS = ("previous_response_id", "conversation", "prompt")
IMAGE_CALL_FIELDS = ("type", "id", "status", "result")  # As input, it has no others.
REASONING_DELTAS = ("response.reasoning_text.delta", "response.reasoning_summary_text.delta")
THOUGHT_PARTS = ("summary_text", "reasoning_text")
CALL_KINDS = {"function_call": "function", "custom_tool_call": "custom"}
ENDINGS = ("response.completed", "response.incomplete", "response.failed")


class ResponsesDialect(UpstreamDialect):
    def build(self, given: ModelInput) -> UpstreamRequest:
        body = _write_body(given.body, given.is_reasoning, given.profile)
        if _has_hosted_tools(given):
            _add_hosted_tools(body, given)
        return UpstreamRequest(PATH, body)

    def decoder(self, request: UpstreamRequest, profile: Profile) -> Decoder:
        return ResponsesDecoder(profile)


class ResponsesWithHostedToolsDialect(ResponsesDialect):
    """For models that take chat completions, which has no hosted tools."""

    def needs_responses(self, given: ModelInput) -> bool:
        return _has_hosted_tools(given)

    def build(self, given: ModelInput) -> UpstreamRequest:
        if self.needs_responses(given):
            return super().build(given)
        messages = [_strip_items(message) for message in given.body["messages"]]
        return UpstreamRequest(CHAT_PATH, given.body | {"messages": messages})

    def decoder(self, request: UpstreamRequest, profile: Profile) -> Decoder:
        if request.path == PATH:
            return super().decoder(request, profile)
        return ChatDecoder(profile, request.streamed)


class ResponsesWithToolsDialect(ResponsesWithHostedToolsDialect):
    """For models that also need this API to reason with tools or at the top effort."""

    def needs_responses(self, given: ModelInput) -> bool:
        is_top_effort = given.body.get("reasoning_effort") == "max"
        if given.is_reasoning and ("tools" in given.body or is_top_effort):
            return True
        return super().needs_responses(given)


def _strip_items(message: Message) -> Message:
    if REASONING_ITEMS not in message:
        return message
    return {name: value for name, value in message.items() if name != REASONING_ITEMS}


def _has_hosted_tools(given: ModelInput) -> bool:
    is_offered = bool(given.plan.hosted) and given.profile.offers_hosted_tools
    return is_offered and HOSTED_TOOLS not in given.call.dropped


def _add_hosted_tools(body: Json, given: ModelInput) -> None:
    plan, hosted = given.plan, given.plan.hosted
    if not plan.tools:  # Without other tools, the body has neither of these.
        names = ("tool_choice", "parallel_tool_calls")
        body |= {name: plan.parameters[name] for name in names if name in plan.parameters}
    for name, value in hosted.items():
        body[name] = [*body.get(name, ()), *value] if isinstance(value, list) else value
    if not given.call.may_call_tools:
        body["tool_choice"] = "none"


def _write_body(given: Json, reasoning: bool, profile: Profile) -> Json:
    body = {name: value for name, value in given.items() if name not in CHAT_ONLY + ACCOUNT_FIELDS}
    body["input"] = list(_write_items(given["messages"], profile))
    body["store"] = False  # Sotto keeps the history, and replays the sealed reasoning itself.
    effort = {"effort": given["reasoning_effort"]} if "reasoning_effort" in given else {}
    if reasoning:
        body["reasoning"] = effort | {"summary": "auto"}
        body["include"] = ["reasoning.encrypted_content"]
    elif effort:
        body["reasoning"] = effort
    if cap := given.get("max_completion_tokens") or given.get("max_tokens"):
        body["max_output_tokens"] = max(cap, 16)  # the least that this API takes
    if "tools" in given:
        body["tools"] = [_write_tool(tool) for tool in given["tools"] if _is_safe_to_send(tool)]
    if choice := given.get("tool_choice"):
        if isinstance(choice, dict) and get_tool_name(choice):
            choice = {"type": choice.get("type", "function"), "name": get_tool_name(choice)}
        body["tool_choice"] = choice
    if text := _write_text_settings(given):
        body["text"] = text
    return body


def _is_safe_to_send(tool: Json) -> bool:
    """Allow a chat client's own tools, and of hosted tools only the search, which has no ids."""
    return bool(get_tool_name(tool)) or tool["type"].startswith(WEB_SEARCH)


def _write_tool(tool: Json) -> Json:
    if "function" in tool:  # Unlike chat, this API makes it strict unless it is told otherwise.
        return {"type": "function", "strict": False, **_drop_type(tool["function"])}
    if "custom" not in tool:
        return tool
    flat = {"type": "custom", **_drop_type(tool["custom"])}
    if isinstance(form := flat.get("format"), dict) and isinstance(form.get("grammar"), dict):
        flat["format"] = {"type": "grammar", **form["grammar"]}
    return flat


def _write_text_settings(given: Json) -> Json:
    text = {"verbosity": given["verbosity"]} if "verbosity" in given else {}
    if form := given.get("response_format"):
        text["format"] = {"type": form["type"], **(form.get("json_schema") or {})}
    return text


def _write_items(messages: list[Message], profile: Profile) -> Iterator[Json]:
    custom_ids: set[str] = set()
    for message in messages:
        role, content, calls = message["role"], message.get("content"), message.get("tool_calls")
        if role == "tool":
            call_id = message["tool_call_id"]
            kind = "custom_tool_call_output" if call_id in custom_ids else "function_call_output"
            yield {"type": kind, "call_id": call_id, "output": extract_text(message)}
            continue
        if role == "assistant":
            yield from map(_write_earlier_item, message.get(REASONING_ITEMS, ()))
        if role != "assistant" and isinstance(content, list):
            yield {"role": role, "content": [_write_part(part) for part in content]}
        elif text := extract_text(message):
            item = {"role": role, "content": text}
            if role == "assistant" and profile.marks_phase:
                item["phase"] = "commentary" if calls else "final_answer"
            yield item
        for call in calls or ():
            if "function" in call:
                yield {"type": "function_call", "call_id": call["id"], **call["function"]}
            else:
                custom_ids.add(call["id"])
                yield {
                    "type": "custom_tool_call",
                    "call_id": call["id"],
                    **_drop_type(call["custom"]),
                }


def _drop_type(described: Json) -> Json:
    """Keep a client's nested `type` from turning its tool or call into a hosted one."""
    return {name: value for name, value in described.items() if name != "type"}


def _write_earlier_item(item: Json) -> Json:
    if item.get("type") != "image_generation_call":
        return item
    return {name: item[name] for name in IMAGE_CALL_FIELDS if name in item}


def _write_part(part: Json) -> Json:
    kind = part.get("type")
    if kind == "text":
        return {"type": "input_text", "text": part["text"]}
    if kind == "image_url":
        image = part["image_url"]
        image = image if isinstance(image, dict) else {"url": image}
        detail = image.get("detail") or "auto"
        return {"type": "input_image", "image_url": image.get("url"), "detail": detail}
    if kind == "file" and isinstance(part.get("file"), dict):
        return {"type": "input_file", **part["file"]}
    return part


class ResponsesDecoder(Decoder):
    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self._kept_items: list[Json] = []  # sealed reasoning and hosted calls, to be sent back
        self._citations: list[Json] = []
        self._length = 0  # of the answer so far
        self._refusal: list[str] = []
        self._is_commentary = False  # the message that is being written is not the answer
        self._commentary: list[str] = []  # held until it is known whether an answer follows

    def build_opaque(self) -> Json:
        return {REASONING_ITEMS: self._kept_items} if self._kept_items else {}

    def build_message_extras(self) -> Json:
        extras = {"refusal": "".join(self._refusal), "annotations": self._citations}
        return {name: value for name, value in extras.items() if value}

    def read_payload(self, payload: Json) -> Iterator[tuple[str, str]]:
        kind = payload.get("type")
        if payload is END:
            return
        if kind is None:
            yield from self._read_whole(payload)
        elif kind == "response.output_item.added":
            yield from self._start_item(payload["item"])
        elif kind == "response.output_text.delta":
            yield from self._read_text(require_text(payload["delta"] or ""))
        elif kind in REASONING_DELTAS:
            yield REASONING, require_text(payload["delta"] or "")
        elif kind == "response.refusal.delta":
            self._refusal.append(require_text(payload["delta"] or ""))
        elif kind == "response.reasoning_summary_part.added" and payload.get("summary_index"):
            yield REASONING, "\n\n"
        elif kind == "response.output_item.done":  # Only here is the sealed reasoning complete.
            yield from self._end_item(payload["item"])
        elif kind in ENDINGS:
            self._read_ending(payload["response"])
            yield CONTENT, "".join(self._commentary).strip()
        elif kind == "error":
            raise read_upstream_error({"error": payload.get("error") or payload})

    def _read_whole(self, response: Json) -> Iterator[tuple[str, str]]:
        self.is_whole = True
        self._read_ending(response)
        items = response.get("output") or ()
        thoughts = [part["text"] for item in items for part in _list_parts(item, THOUGHT_PARTS)]
        yield REASONING, "\n\n".join(thoughts)
        for item in items:
            self._refusal += [part["refusal"] for part in _list_parts(item, ("refusal",))]
            yield from self._start_item(item)
            for part in _list_parts(item, ("output_text",)):
                yield from self._read_text(part["text"])
            yield from self._end_item(item)
        yield CONTENT, "".join(self._commentary).strip()

    def _start_item(self, item: Json) -> Iterator[tuple[str, str]]:
        """Keep messages apart. Commentary is thinking if an answer follows, and else a remark."""
        if item.get("type") != "message":
            return
        self._is_commentary = item.get("phase") == "commentary"
        if self._is_commentary:
            self._commentary.append("\n\n")
        elif self._commentary:
            yield REASONING, "".join(self._commentary)
            self._commentary = []
        elif self._length:
            yield from self._read_text("\n\n")

    def _read_text(self, text: str) -> Iterator[tuple[str, str]]:
        if self._is_commentary:
            self._commentary.append(text)
        else:
            self._length += len(text)
            yield CONTENT, text

    def _end_item(self, item: Json) -> Iterator[tuple[str, str]]:
        if item.get("type") in HOSTED_CALLS:
            self._kept_items.append(item)
            self.hosted_calls.append(item)
            yield HOSTED_CALL, ""
        elif item.get("type") == "message" and not self._is_commentary:
            self._read_citations(_list_parts(item, ("output_text",)))
        elif item.get("encrypted_content"):
            kept = ("type", "id", "summary", "encrypted_content")
            self._kept_items.append({name: item[name] for name in kept if name in item})
        if kind := CALL_KINDS.get(item.get("type", "")):
            self.calls.add({"id": item.get("call_id"), kind: item}, whole=True)

    def _read_citations(self, parts: list[Json]) -> None:
        """Keep the citations of the message that has just ended, placed in the whole answer."""
        start = self._length - sum(len(part["text"]) for part in parts)
        for part in parts:
            for given in part.get("annotations") or ():
                if given.get("type") == "url_citation":
                    cited = {name: given.get(name) for name in ("url", "title")}
                    cited |= {n: start + (given.get(n) or 0) for n in ("start_index", "end_index")}
                    self._citations.append({"type": "url_citation", "url_citation": cited})
            start += len(part["text"])

    def _read_ending(self, response: Json) -> None:
        if response.get("error") or response.get("status") == "failed":
            raise read_upstream_error({"error": response.get("error") or "The response failed."})
        self.finish = "stop"
        if response.get("status") == "incomplete":
            reason = (response.get("incomplete_details") or {}).get("reason")
            self.finish = "content_filter" if reason == "content_filter" else "length"
        if tier := response.get("service_tier"):
            self.envelope["service_tier"] = tier
        if isinstance(counts := response.get("usage"), dict):
            self.usage = Usage.from_openai(counts)


def _list_parts(item: Json, kinds: tuple[str, ...]) -> list[Json]:
    parts = item.get("summary") or item.get("content") or ()
    return [part for part in parts if part["type"] in kinds]
