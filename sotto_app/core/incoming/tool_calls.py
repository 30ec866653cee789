"""Assembling tool calls from the fragments in which providers send them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from sotto_app.core.messages import Json, parse_json
from sotto_app.core.turns import Call


@dataclass(slots=True)
class _Draft:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    opaque: Json = field(default_factory=dict)
    custom: bool = False

    @property
    def is_finished(self) -> bool:
        closes = bool(self.arguments) and self.arguments[-1].rstrip()[-1:] in ("}", "")
        return closes and parse_json("".join(self.arguments)) is not None


class CallAssembler:
    """Copes with a missing, reused or drifting `index` or `id`, and with parts that come twice."""

    def __init__(self, opaque_fields: Sequence[str]) -> None:
        self._opaque_fields = opaque_fields
        self._drafts: list[_Draft] = []
        self._by_index: dict[object, _Draft] = {}
        self._by_id: dict[str, _Draft] = {}
        self._stray: Json = {}  # a signature that came by itself, which is the first call's

    @property
    def is_cut_off(self) -> bool:
        return any(d.arguments and not (d.custom or d.is_finished) for d in self._drafts)

    def add(self, fragment: Json, whole: bool) -> None:
        described = fragment.get("function") or fragment.get("custom") or {}
        id, name = str(fragment.get("id") or ""), str(described.get("name") or "")
        given = described.get("arguments") or described.get("input") or ""
        arguments = given if type(given) is str else json.dumps(given)
        index = fragment.get("index")
        opaque = {key: fragment[key] for key in self._opaque_fields if fragment.get(key)}
        if (index is None or index not in self._by_index) and not (id or name or arguments):
            self._stray |= opaque
            return
        draft = None if whole else self._continued(index, id, name, arguments)
        if draft is None:
            draft = _Draft(custom=not fragment.get("function") and bool(fragment.get("custom")))
            self._drafts.append(draft)
        elif arguments.startswith("{") and not draft.custom and draft.is_finished:
            draft.arguments = []  # They are sent again, or what came first was a placeholder.
        self._by_index[index] = self._by_id[id] = draft
        draft.id = draft.id or id
        draft.name = name if name.startswith(draft.name) else draft.name + name
        draft.arguments += [arguments] if arguments else []
        draft.opaque |= opaque

    def _continued(self, index: object, id: str, name: str, arguments: str) -> _Draft | None:
        """The call that a fragment belongs to, or None if it starts another."""
        last = self._drafts[-1] if self._drafts else None
        draft = self._by_id.get(id, last) if index is None and id else self._by_index.get(index)
        if draft is None:
            may_be_last = index is None or not (id or name or (last and last.is_finished))
            draft = last if may_be_last else None
        if draft is None or not (name and draft.name):
            return draft
        if id and draft.id and id != draft.id:
            return None
        if not (arguments.lstrip().startswith("{") or name != draft.name) or not draft.is_finished:
            return draft
        repeats = id and name == draft.name and "".join(draft.arguments) in (arguments, "{}")
        return draft if repeats else None

    def calls(self, id_prefix: str) -> list[Call]:
        """Each call with an id of its own, and with arguments even if the model gave none."""
        calls: dict[str, Call] = {}
        for number, draft in enumerate(each for each in self._drafts if each.name):
            id = draft.id if draft.id and draft.id not in calls else f"{id_prefix}{number}"
            arguments = "".join(draft.arguments)
            if arguments.strip() in ("", "null") and not draft.custom:
                arguments = "{}"
            opaque = draft.opaque if calls else self._stray | draft.opaque
            calls[id] = Call(id, draft.name, arguments, opaque=opaque, custom=draft.custom)
        return list(calls.values())
