"""The memory tools that write."""

from urllib.parse import quote

from sotto_app.core.messages import Json
from sotto_app.tools.stigmem.beliefs import (
    CONFIDENCE_DIGITS,
    RESERVED_ENTITIES,
    SUBJECT,
    Belief,
    recall,
    shown,
    subject_of,
    value_of,
)
from sotto_app.tools.stigmem.node import StigmemNode
from sotto_app.tools.stigmem.reading import gaps
from sotto_app.tools.stigmem.specs import DEFAULT_SCOPE
from sotto_app.tools.stigmem.values import entity_name, storable_value, utc_time
from sotto_app.tools.tool import ToolError

# Too small to show in a result, or to move a fact across a `min_confidence`.
_CONFIDENCE_STEP = 1e-7


async def assert_fact(node: StigmemNode, arguments: Json) -> Json:
    fact = _fact_from(arguments, node.source)
    subject = {name: fact[name] for name in SUBJECT}
    found = await recall(node, **subject)
    held = found.beliefs[0] if found.beliefs else None
    if not held or not _says_the_same(held.current, fact):
        stored = await node.request("POST", "/v1/facts", _made_new(fact, held) if held else fact)
        if held and stored["timestamp"] < held.history[-1]["timestamp"]:
            raise ToolError("The node took this for an old fact. Send a different confidence.")
        if not held and not stored["contradicted"]:
            return shown(stored) | {"contradicted": False}
        found = await recall(node, **subject)
    entry = found.beliefs[0].entries()[0]
    return entry if found.all_conflicts else entry | gaps(found)


def _fact_from(arguments: Json, source: str) -> Json:
    entity, relation = entity_name(arguments["entity"]), arguments["relation"]
    if not entity or entity.startswith(RESERVED_ENTITIES):
        raise ToolError("That entity is blank or reserved for the node. Use one like user:dana.")
    expiry = arguments.get("valid_until")
    return {
        "entity": entity,
        "relation": relation,
        "scope": arguments.get("scope", DEFAULT_SCOPE),
        "value": storable_value(arguments["value"]),
        "source": entity_name(source),
        "confidence": round(arguments.get("confidence", 1), CONFIDENCE_DIGITS),
        "valid_until": utc_time(expiry, "valid_until") if expiry else None,
    }


def _says_the_same(current: Json, fact: Json) -> bool:
    if not fact["confidence"]:
        return not current["confidence"]
    held = shown(current)
    return all(held[name] == value for name, value in fact.items())


def _made_new(fact: Json, belief: Belief) -> Json:
    """The node ignores a fact whose value, source and confidence it has ever seen together."""
    if not fact["confidence"]:
        return fact | {"value": {"type": "string", "v": f"retracts {belief.history[-1]['id']}"}}
    used = {old["confidence"] for old in belief.history if value_of(old) == fact["value"]}
    confidence = fact["confidence"]
    while confidence in used:
        confidence = round(confidence - _CONFIDENCE_STEP, 9)
    return fact | {"confidence": confidence}


async def resolve_contradiction(node: StigmemNode, arguments: Json) -> Json:
    conflict_id, winner = arguments["conflict_id"], arguments.get("winning_fact_id")
    value = storable_value(arguments["new_value"]) if "new_value" in arguments else None
    if not winner and not value:
        raise ToolError("Give winning_fact_id or new_value.")
    # If none is found, the conflict is unknown, closed or too old to list. The node says which.
    related = await _open_conflicts(node, conflict_id)
    if related and value:
        # A resolution's source is whoever the node takes the caller for. A fact's is ours.
        subject = {name: related[0]["fact_a"][name] for name in SUBJECT}
        await assert_fact(node, subject | {"value": value})
        related = await _open_conflicts(node, conflict_id) or related
    elif related:
        value = _value_of_winner(related, winner)

    outcome: Json = {"new_value": value} if value else {"winning_fact_id": winner}
    body = outcome | {"resolution_note": arguments.get("resolution_note", "")}
    others = [row["conflict_id"] for row in related if row["conflict_id"] != conflict_id]
    # The named conflict closes last, so that a retry after a crash still finds the others.
    for key in [*others, conflict_id]:
        reply = await node.request("POST", f"/v1/conflicts/{quote(key, safe='')}/resolve", body)
    return reply | {"conflicts_resolved": len(others) + 1}


async def _open_conflicts(node: StigmemNode, conflict_id: str) -> list[Json]:
    """The open conflicts with the same entity, relation and scope as the one named."""
    rows = (await node.conflicts("unresolved")).rows
    subjects = {subject_of(row["fact_a"]) for row in rows if row["conflict_id"] == conflict_id}
    return [row for row in rows if subject_of(row["fact_a"]) in subjects]


def _value_of_winner(conflicts: list[Json], winner: str | None) -> Json:
    facts = {row[side]["id"]: row[side] for row in conflicts for side in ("fact_a", "fact_b")}
    if winner not in facts:
        raise ToolError(f"winning_fact_id must be one of: {', '.join(facts)}.")
    return value_of(facts[winner])
