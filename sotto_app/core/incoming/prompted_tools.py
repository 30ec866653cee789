"""Reading the JSON of a model that was offered tools through its prompt."""

import json
import re

from sotto_app.core.messages import parse_json
from sotto_app.core.turns import Call

_CUT_ANSWER = re.compile(r'\s*\{\s*"answer"\s*:\s*"((?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+)')


def read_prompted_reply(text: str, id_prefix: str) -> tuple[str, list[Call]]:
    """Its answer, or its call."""
    reply = parse_json(text.strip().removeprefix("```json").strip("`"))
    if isinstance(reply, dict) and isinstance(reply.get("tool"), str):
        arguments = json.dumps(reply.get("arguments") or {}, ensure_ascii=False)
        return "", [Call(f"{id_prefix}0", reply["tool"], arguments)]
    if isinstance(reply, dict) and "answer" in reply:
        answer = reply["answer"]
        return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False), []
    if cut_off := _CUT_ANSWER.match(text):  # by the client's `max_tokens` or `stop`
        return json.loads(f'"{cut_off[1]}"', strict=False), []
    return text, []
