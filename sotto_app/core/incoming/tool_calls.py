"""Assembling tool calls from the fragments in which providers send them."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from sotto_app.core.messages import Json, parse_json
from sotto_app.core.turns import Call

_CUT_ANSWER = re.compile(r'\s*\{\s*"answer"\s*:\s*"((?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+)')


@dataclass(slots=True)
class _Draft:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    opaque: Json = field(default_factory=dict)


class CallAssembler:
    """Copes with a missing or reused `index` or `id`, and with a name sent in every fragment."""

    def __init__(self, opaque_fields: Sequence[str]) -> None:
        self._opaque_fields = opaque_fields
        self._drafts: list[_Draft] = []
        self._by_index: dict[object, _Draft] = {}
        self._stray: Json = {}  # a signature that came by itself, which is the first call's

    def add(self, fragment: Json, whole: bool) -> None:
        function = fragment.get("function") or {}
        id, name = str(fragment.get("id") or ""), str(function.get("name") or "")
        index = fragment.get("index")
        draft = self._by_index.get(index)
        opaque = {key: fragment[key] for key in self._opaque_fields if fragment.get(key)}
        if (draft is None or index is None) and not (id or name or function.get("arguments")):
            self._stray |= opaque
            return
        if index is None and self._drafts:
            known = (each for each in self._drafts if id and each.id == id)
            draft = next(known, self._drafts[-1])
        if whole or draft is None or _starts_another(draft, id, name, function):
            draft = _Draft()
            self._drafts.append(draft)
        self._by_index[index] = draft
        draft.id = draft.id or id
        draft.name = name if name.startswith(draft.name) else draft.name + name
        if arguments := function.get("arguments"):
            draft.arguments.append(arguments if type(arguments) is str else json.dumps(arguments))
        draft.opaque |= opaque

    def calls(self, id_prefix: str) -> list[Call]:
        """Each call with an id of its own, and with arguments even if the model gave none."""
        calls: dict[str, Call] = {}
        for number, draft in enumerate(each for each in self._drafts if each.name):
            id = draft.id if draft.id and draft.id not in calls else f"{id_prefix}{number}"
            arguments = "".join(draft.arguments)
            arguments = "{}" if arguments.strip() in ("", "null") else arguments
            opaque = draft.opaque if calls else self._stray | draft.opaque
            calls[id] = Call(id, draft.name, arguments, opaque=opaque)
        return list(calls.values())


def _starts_another(draft: _Draft, id: str, name: str, function: Json) -> bool:
    if not name or not draft.name:
        return False
    if id and draft.id and id != draft.id:
        return True
    finished = parse_json("".join(draft.arguments)) is not None
    return finished and bool(function.get("arguments") or name != draft.name)


def read_prompted_reply(text: str, id_prefix: str) -> tuple[str, list[Call]]:
    """The answer or the call in the JSON of a model that was offered tools through its prompt."""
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
