"""Working out what is true now from a node's log of facts, conflicts and resolutions.

A node never replaces a fact. A new value, and even a retraction, is one more fact in conflict with
the earlier ones, and a resolution is filed under an entity of its own.
"""

from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from operator import itemgetter

from sotto_app.core.messages import Json
from sotto_app.tools.stigmem.node import Listing, StigmemNode

RESERVED_ENTITIES = ("stigmem:resolution:", "stigmem:conflict:")
CONFIDENCE_DIGITS = 3
SUBJECT = ("entity", "relation", "scope")

subject_of = itemgetter(*SUBJECT)
in_time_order = itemgetter("timestamp", "id")

_SHOWN = ("id", "entity", "relation", "value", "scope", "source", "timestamp", "valid_until")


@dataclass(frozen=True, slots=True)
class Belief:
    """What the node holds about one entity, relation and scope."""

    history: list[Json]  # oldest first
    current: Json
    rivals: dict[str, Json]  # by the id of the open conflict with `current`

    def entries(self) -> list[Json]:
        """The current fact and then its rivals, as a model reads them."""
        rivals = [_entry(fact, {key: self.current}) for key, fact in self.rivals.items()]
        return [_entry(self.current, self.rivals), *rivals]


@dataclass(frozen=True, slots=True)
class Recollection:
    beliefs: list[Belief]
    all_facts: bool
    all_conflicts: bool


async def recall(node: StigmemNode, **filters: str | None) -> Recollection:
    listing = await node.facts(**filters)
    histories = defaultdict(list)
    for fact in sorted(listing.rows, key=in_time_order):
        if not is_bookkeeping(fact):
            histories[subject_of(fact)].append(fact)
    changed = [history[-1] for history in histories.values() if len(history) > 1]
    opened = closed = Listing([], whole=True)
    if changed or not listing.whole:
        opened, closed = await node.conflicts("unresolved"), await node.conflicts("resolved")

    known = {fact["id"]: fact for fact in listing.rows}
    open_with, closed_with = _by_fact(opened), _by_fact(closed)
    beliefs = []
    for history in histories.values():
        newest = history[-1]
        outcomes = [
            known.get(row["resolved_by"])
            or await node.request("GET", f"/v1/facts/{row['resolved_by']}")
            for row in closed_with[newest["id"]]
        ]
        current = _settled(history, max(outcomes, key=in_time_order)) if outcomes else newest
        beliefs.append(Belief(history, current, _rivals(current, open_with[newest["id"]])))
    covered = all(_reaches(rows, fact) for rows in (opened, closed) for fact in changed)
    return Recollection(beliefs, listing.whole, covered)


def is_bookkeeping(fact: Json) -> bool:
    return fact["source"] == "system:stigmem" or fact["entity"].startswith(RESERVED_ENTITIES)


def value_of(fact: Json) -> Json:
    return {"type": fact["value"]["type"], "v": fact["value"].get("v")}


def shown(fact: Json) -> Json:
    """A fact without the node's many fields of bookkeeping."""
    confidence = round(fact["confidence"], CONFIDENCE_DIGITS)
    entry = {name: fact[name] for name in _SHOWN}
    entry |= {"value": value_of(fact), "confidence": confidence}
    if fact["valid_until"] and fact["valid_until"] <= datetime.now(UTC).isoformat():
        entry["expired"] = True
    return entry


def _entry(fact: Json, rivals: dict[str, Json]) -> Json:
    conflicts = [
        {"conflict_id": key, "other_fact_id": other["id"], "other_value": value_of(other)}
        for key, other in rivals.items()
    ]
    entry = shown(fact) | {"contradicted": bool(conflicts)}
    return entry | {"conflicts": conflicts} if conflicts else entry


def _by_fact(conflicts: Listing) -> defaultdict[str, list[Json]]:
    index = defaultdict(list)
    for row in conflicts.rows:
        index[row["fact_a"]["id"]].append(row)
        index[row["fact_b"]["id"]].append(row)
    return index


def _settled(history: list[Json], resolution: Json) -> Json:
    """The fact that won, whose source, confidence and expiry the resolution does not keep."""
    winners = [fact for fact in history if value_of(fact) == value_of(resolution)]
    return winners[-1] if winners else resolution | {"entity": history[0]["entity"]}


def _rivals(current: Json, conflicts: list[Json]) -> dict[str, Json]:
    """The node also opens conflicts with retractions and between equal values. Those are none."""
    return {
        row["conflict_id"]: fact
        for row in conflicts
        for fact in (row["fact_a"], row["fact_b"])
        if current["confidence"] and fact["confidence"] and value_of(fact) != value_of(current)
    }


def _reaches(conflicts: Listing, fact: Json) -> bool:
    """Whether the listing goes back far enough to hold every conflict that `fact` opened."""
    return conflicts.whole or any(row["detected_at"] < fact["timestamp"] for row in conflicts.rows)
