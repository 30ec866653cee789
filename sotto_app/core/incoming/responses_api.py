"""What an upstream's Responses API sends, rewritten as chat bodies and chunks."""

from sotto_app.core.messages import REASONING_ITEMS, Json

_DELTA_FIELDS = {
    "response.output_text.delta": "content",
    "response.refusal.delta": "refusal",
    "response.reasoning_text.delta": "reasoning_content",
    "response.reasoning_summary_text.delta": "reasoning_content",
}
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")


def as_chat_payload(payload: Json) -> Json:
    kind = payload.get("type")
    if kind is None:
        return _whole(payload)
    if kind == "error":
        return {"error": payload.get("error") or payload}
    if kind in _ENDINGS:
        return _ending(payload["response"], "delta", {})
    delta: Json = {}
    if kind in _DELTA_FIELDS:
        delta = {_DELTA_FIELDS[kind]: payload["delta"]}
    elif kind == "response.reasoning_summary_part.added" and payload.get("summary_index"):
        delta = {"reasoning_content": "\n\n"}
    elif kind == "response.output_item.done":  # Only here is the sealed reasoning complete.
        delta = _sealed_and_calls([payload["item"]])
    return {"choices": [{"delta": delta}]}


def _whole(response: Json) -> Json:
    items = response.get("output") or []
    parts = [part for item in items for part in (item.get("summary") or item.get("content") or [])]

    def texts(*kinds: str) -> list[str]:
        return [
            part.get("text") or part.get("refusal", "") for part in parts if part["type"] in kinds
        ]

    message = {
        "content": "".join(texts("output_text")),
        "refusal": "".join(texts("refusal")),
        "reasoning_content": "\n\n".join(texts("summary_text", "reasoning_text")),
    }
    return _ending(response, "message", message | _sealed_and_calls(items))


def _sealed_and_calls(items: list[Json]) -> Json:
    kept = ("type", "id", "summary", "encrypted_content")
    sealed = [item for item in items if item.get("encrypted_content")]
    calls = [item for item in items if item.get("type") == "function_call"]
    return {
        REASONING_ITEMS: [{name: item[name] for name in kept if name in item} for item in sealed],
        "tool_calls": [{"id": call.get("call_id"), "function": call} for call in calls],
    }


def _ending(response: Json, key: str, message: Json) -> Json:
    if response.get("error") or response.get("status") == "failed":
        return {"error": response.get("error") or "The response failed."}
    finish = "stop"
    if response.get("status") == "incomplete":
        reason = (response.get("incomplete_details") or {}).get("reason")
        finish = "content_filter" if reason == "content_filter" else "length"
    counts = response.get("usage") or {}
    usage = counts and {
        "prompt_tokens": counts.get("input_tokens"),
        "completion_tokens": counts.get("output_tokens"),
        "prompt_tokens_details": counts.get("input_tokens_details"),
        "completion_tokens_details": counts.get("output_tokens_details"),
    }
    return {"choices": [{key: message, "finish_reason": finish}], "usage": usage}
