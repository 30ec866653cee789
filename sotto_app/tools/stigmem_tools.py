"""The five memory tools: their specs as a model sees them, and what each does at the node."""

import json
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from sotto_app.core.messages import Json
from sotto_app.core.plan import ToolSpec
from sotto_app.tools.stigmem_node import (
    CONFIDENCE_DIGITS,
    MAX_LISTED_ROWS,
    RESERVED_ENTITIES,
    SUBJECT_FIELDS,
    SearchResult,
    StigmemNode,
    find_subjects,
    format_fact,
    get_subject_key,
    get_time_order,
    is_internal,
    normalize_entity,
    normalize_time,
    normalize_value,
    read_value,
)
from sotto_app.tools.tool import MAX_RESULT_BYTES, TIMEOUT_SECONDS, ToolError

SCOPES = ("local", "team", "company", "public")
DEFAULT_SCOPE = "company"
DEFAULT_LIMIT = 50
DEFAULT_LOOKAHEAD_SECONDS = 86400
CHECKS = ("contradiction", "stale", "orphan", "broken_ref", "namespacing")


def _build_field(kind: str, description: str, **constraints: object) -> Json:
    return {"type": kind, "description": description, **constraints}


def _build_object(*required: str, **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(required)}


def _build_scope_field(description: str) -> Json:
    return _build_field("string", description, enum=list(SCOPES))


def _build_value_field(description: str) -> Json:
    kinds = ["string", "text", "number", "boolean", "datetime", "ref", "null"]
    content = {"description": "The value itself, of that type. Leave it out for null."}
    shape = _build_object("type", type={"type": "string", "enum": kinds}, v=content)
    return shape | {"description": description}


_LIMIT = _build_field(
    "integer", f"How many facts to return, {DEFAULT_LIMIT} by default.", minimum=1
)
_ONE_ENTITY = _build_field("string", "Only facts about this entity.")
_ONE_RELATION = _build_field("string", "Only facts with this relation.")

# All five are safe to retry: a repeated assert writes nothing, and a conflict closes only once.
ASSERT_FACT = ToolSpec(
    "assert_fact",
    "Remember one fact. A later value for the same entity, relation and scope replaces it, and "
    "the result then lists the conflicts to resolve. Confidence 0 retracts the fact.",
    _build_object(
        "entity",
        "relation",
        "value",
        entity=_build_field("string", "What the fact is about, such as user:dana.", minLength=1),
        relation=_build_field("string", "Which property, such as profile:city.", minLength=1),
        value=_build_value_field(
            'The value with its type, such as {"type": "string", "v": "Oslo"}.'
        ),
        source=_build_field("string", "Leave this out: the configured source is always recorded."),
        confidence=_build_field("number", "How sure you are, 1 by default.", minimum=0, maximum=1),
        scope=_build_scope_field(f"Who may see it, {DEFAULT_SCOPE} by default."),
        valid_until=_build_field("string", "When it stops being true, in ISO 8601, if it does."),
    ),
    retry_safe=True,
)

QUERY_FACTS = ToolSpec(
    "query_facts",
    "Recall the current facts that match every filter given. A contradicted fact lists its "
    "conflicts, each with a conflict_id and the other value.",
    _build_object(
        entity=_ONE_ENTITY,
        relation=_ONE_RELATION,
        scope=_build_scope_field("Only facts in this scope."),
        source=_build_field("string", "Only facts that this source recorded."),
        min_confidence=_build_field(
            "number", "Only facts at least this sure.", minimum=0, maximum=1
        ),
        include_contradicted=_build_field("boolean", "Also list the other side of each conflict."),
        include_expired=_build_field("boolean", "Also list facts whose valid_until has passed."),
        limit=_LIMIT,
        cursor=_build_field("string", "The last result's cursor, to get the next page."),
    ),
    read_only=True,
    retry_safe=True,
)

RESOLVE_CONTRADICTION = ToolSpec(
    "resolve_contradiction",
    "Settle a contradicted fact, by naming the fact that is right or by giving a new value. "
    "This closes all of that fact's conflicts.",
    _build_object(
        "conflict_id",
        conflict_id=_build_field(
            "string", "From assert_fact, query_facts or lint_scope.", minLength=1
        ),
        winning_fact_id=_build_field("string", "The id of the fact that is right."),
        resolution_note=_build_field("string", "Why you decided so."),
        new_value=_build_value_field("The right value, if none of the facts has it."),
    ),
    retry_safe=True,
)

SUBSCRIBE_SCOPE = ToolSpec(
    "subscribe_scope",
    "Get the facts added to a scope since a cursor, oldest first. A call without a cursor "
    "returns no facts, only the cursor that marks now.",
    _build_object(
        "scope",
        scope=_build_scope_field("The scope to follow."),
        cursor=_build_field("string", "The last result's cursor, or a time in ISO 8601."),
        limit=_LIMIT,
    ),
    read_only=True,
    retry_safe=True,
)

LINT_SCOPE = ToolSpec(
    "lint_scope",
    "Find problems in a scope, such as open conflicts and expiring facts. Changes nothing.",
    _build_object(
        "scope",
        scope=_build_scope_field("The scope to check."),
        checks=_build_field(
            "array", f"Any of {', '.join(CHECKS)}. All by default.", items={"type": "string"}
        ),
        entity=_ONE_ENTITY,
        relation=_ONE_RELATION,
        stale_lookahead_s=_build_field(
            "integer",
            f"Report facts expiring within these seconds, {DEFAULT_LOOKAHEAD_SECONDS} by default.",
            minimum=0,
        ),
    ),
    read_only=True,
    retry_safe=True,
)

SPECS = (ASSERT_FACT, QUERY_FACTS, RESOLVE_CONTRADICTION, SUBSCRIBE_SCOPE, LINT_SCOPE)


_EPOCH = "1970-01-01T00:00:00+00:00"
_PAGE_CURSOR = re.compile(r"\d{4}-[^/]+/[^/]+/\d+")


async def query_facts(node: StigmemNode, arguments: Json) -> Json:
    """Return one page of the current facts that match the filters, newest subject first."""
    cursor = arguments.get("cursor")
    if cursor and not _PAGE_CURSOR.fullmatch(cursor):
        raise ToolError("That cursor is not from query_facts. Leave it out to start again.")
    filters = {name: arguments.get(name) for name in SUBJECT_FIELDS}
    found = await find_subjects(node, **filters)
    matches = _collect_matches(found, arguments)
    remaining = sorted((key for key in matches if not cursor or key < cursor), reverse=True)
    page = remaining[: int(arguments.get("limit", DEFAULT_LIMIT))]
    return {
        **_describe_gaps(found),
        "total": len(matches),
        "cursor": page[-1] if len(page) < len(remaining) else None,
        "facts": [matches[key] for key in page],
    }


def _describe_gaps(found: SearchResult) -> Json:
    """Return the result fields that tell a model whether facts or conflicts may be missing."""
    if not found.has_all_facts:
        return _mark_incomplete(
            f"The node lists only its newest {MAX_LISTED_ROWS} matching records, so older "
            "facts are missing. Narrow the query by entity, relation or scope."
        )
    if not found.has_all_conflicts:
        return _mark_incomplete(
            f"The node lists only its newest {MAX_LISTED_ROWS} conflicts, so a fact here may "
            "have a conflict or a resolution that is not shown. lint_scope finds every open "
            "conflict."
        )
    return {"incomplete": False}


def _mark_incomplete(notice: str) -> Json:
    return {"incomplete": True, "notice": notice}


def _collect_matches(found: SearchResult, arguments: Json) -> dict[str, Json]:
    """Return the matching entries by their page cursor.

    A cursor comes from a subject's first fact, so a new value does not move it between pages.
    """
    matches = {}
    for subject in found.subjects:
        first = subject.history[0]
        entries = subject.format_entries()
        # Another source's value is still that source's fact, even when it is not the newest.
        if not arguments.get("include_contradicted") and not arguments.get("source"):
            entries = entries[:1]
        for rank, entry in enumerate(entries):
            if _passes_filters(entry, arguments):
                cursor = f"{first['timestamp']}/{first['id'][:8]}/{MAX_LISTED_ROWS - rank:03}"
                matches[cursor] = entry
    return matches


def _passes_filters(entry: Json, arguments: Json) -> bool:
    """Return whether an entry passes the query's filters on confidence, source and expiry."""
    if not entry["confidence"] or entry["confidence"] < arguments.get("min_confidence", 0):
        return False
    if arguments.get("source") and normalize_entity(arguments["source"]) != entry["source"]:
        return False
    # Hiding an expired fact that is contradicted would hide the facts in conflict with it too.
    return bool(arguments.get("include_expired") or entry["contradicted"] or "expired" not in entry)


async def subscribe_scope(node: StigmemNode, arguments: Json) -> Json:
    """Return the facts added to a scope after a cursor. With no cursor, return one for now."""
    if not arguments.get("cursor"):
        # "Now" is the newest record's time, because the node's clock may differ from this one.
        newest = (await node.list_facts(scope=arguments["scope"])).rows
        now = newest[0]["timestamp"] if newest else _EPOCH
        return {"incomplete": False, "cursor": now, "has_more": False, "facts": []}

    after = normalize_time(arguments["cursor"], "cursor")
    listing = await node.list_facts(scope=arguments["scope"], after=after)
    facts = sorted((row for row in listing.rows if not is_internal(row)), key=get_time_order)
    limit = int(arguments.get("limit", DEFAULT_LIMIT))
    covered = facts[:limit] if len(facts) > limit else listing.rows
    cursor = max((row["timestamp"] for row in covered), default=after)
    page = [format_fact(fact) for fact in facts if fact["timestamp"] <= cursor]
    result = {"cursor": cursor, "has_more": len(page) < len(facts), "facts": page}
    if listing.is_complete:
        return {"incomplete": False} | result
    notice = (
        f"Over {MAX_LISTED_ROWS} records came after that cursor, and the node lists only the "
        "newest. Find the earlier ones with query_facts."
    )
    return _mark_incomplete(notice) | result


async def lint_scope(node: StigmemNode, arguments: Json) -> Json:
    """Run the node's checks on a scope, and return the findings once they are ready."""
    checks = [check.removesuffix("s") for check in arguments.get("checks", ())]
    if unknown := set(checks).difference(CHECKS):
        raise ToolError(f"Unknown check {min(unknown)!r}. Choose from {', '.join(CHECKS)}.")
    request = {
        "scope": arguments["scope"],
        "checks": checks or None,
        "entity": normalize_entity(arguments.get("entity", "")) or None,
        "relation": arguments.get("relation") or None,
        "stale_lookahead_s": arguments.get("stale_lookahead_s", DEFAULT_LOOKAHEAD_SECONDS),
    }
    report = await node.lint(request)
    findings = [row for row in report["findings"] if not _is_internal_finding(row)]
    return report | {"findings": [_add_conflict_id(row) for row in findings]}


def _is_internal_finding(finding: Json) -> bool:
    """Return whether a lint finding is about the node's own records."""
    entity = finding.get("entity") or ""
    return entity.startswith(RESERVED_ENTITIES) or finding.get("relation") == "stigmem:resolves"


def _add_conflict_id(finding: Json) -> Json:
    """Return a lint finding with a `conflict_id` field, if its text names a conflict."""
    found = re.search(r"stigmem:conflict:[\w-]+", finding["detail"])
    if found:
        return finding | {"conflict_id": found[0]}
    return finding


# Too small to show in a result, or to move a fact across a `min_confidence`.
_CONFIDENCE_STEP = 1e-7


async def assert_fact(node: StigmemNode, arguments: Json) -> Json:
    """Store a fact unless it is already current, and return the current fact with its conflicts."""
    fact = _build_fact(arguments, node.source)
    filters = {name: fact[name] for name in SUBJECT_FIELDS}
    found = await find_subjects(node, **filters)
    if not found.subjects:
        stored = await node.add_fact(fact)
        if not stored["contradicted"]:
            return format_fact(stored) | {"contradicted": False}
        found = await find_subjects(node, **filters)
    elif not _is_same_fact(found.subjects[0].current, fact):
        history = found.subjects[0].history
        stored = await node.add_fact(_make_distinct(fact, history))
        if stored["timestamp"] < history[-1]["timestamp"]:
            raise ToolError("The node took this for an old fact. Send a different confidence.")
        found = await find_subjects(node, **filters)
    entry = found.subjects[0].format_entries()[0]
    if not found.has_all_conflicts:
        entry |= _describe_gaps(found)
    return entry


def _build_fact(arguments: Json, source: str) -> Json:
    """Return the fact to store for a model's arguments, or raise ToolError."""
    entity = normalize_entity(arguments["entity"])
    if not entity or entity.startswith(RESERVED_ENTITIES):
        raise ToolError("That entity is blank or reserved for the node. Use one like user:dana.")
    fact = {
        "entity": entity,
        "relation": arguments["relation"],
        "scope": arguments.get("scope", DEFAULT_SCOPE),
        "value": normalize_value(arguments["value"]),
        "source": normalize_entity(source),
        "confidence": round(arguments.get("confidence", 1), CONFIDENCE_DIGITS),
        "valid_until": None,
    }
    if expiry := arguments.get("valid_until"):
        fact["valid_until"] = normalize_time(expiry, "valid_until")
    return fact


def _is_same_fact(current: Json, fact: Json) -> bool:
    """Return whether storing `fact` would change nothing. Any two retractions are the same."""
    if not fact["confidence"]:
        return not current["confidence"]
    formatted = format_fact(current)
    return all(formatted[name] == value for name, value in fact.items())


def _make_distinct(fact: Json, history: list[Json]) -> Json:
    """Return the fact, changed just enough to differ from every earlier fact of its subject.

    The node ignores a fact whose value, source and confidence it has ever seen together.
    """
    if not fact["confidence"]:
        return fact | {"value": {"type": "string", "v": f"retracts {history[-1]['id']}"}}
    used = {old["confidence"] for old in history if read_value(old) == fact["value"]}
    confidence = fact["confidence"]
    while confidence in used:
        confidence = round(confidence - _CONFIDENCE_STEP, 9)
    return fact | {"confidence": confidence}


async def resolve_contradiction(node: StigmemNode, arguments: Json) -> Json:
    """Close every open conflict of one subject, with the winning fact's value or a new value."""
    conflict_id, winner = arguments["conflict_id"], arguments.get("winning_fact_id")
    value = None
    if "new_value" in arguments:
        value = normalize_value(arguments["new_value"])
    if not winner and not value:
        raise ToolError("Give winning_fact_id or new_value.")
    # None are found if the conflict is closed, or too old to list. The node then says which.
    related = await _list_related_conflicts(node, conflict_id)
    if not related and not await node.has_conflict(conflict_id):
        raise ToolError("This memory has no conflict with that id.")
    if related and value:
        # A resolution's source is whoever the node takes the caller for. A fact's is ours.
        subject = {name: related[0]["fact_a"][name] for name in SUBJECT_FIELDS}
        await assert_fact(node, subject | {"value": value})
        related = await _list_related_conflicts(node, conflict_id) or related
    elif related:
        value = _find_winning_value(related, winner)

    body: Json = {"winning_fact_id": winner}
    if value:
        body = {"new_value": value}
    body["resolution_note"] = arguments.get("resolution_note", "")
    others = [row["conflict_id"] for row in related if row["conflict_id"] != conflict_id]
    # The named conflict closes last, so that a retry after a crash still finds the others.
    for key in [*others, conflict_id]:
        reply = await node.resolve_conflict(key, body)
    return reply | {"conflicts_resolved": len(others) + 1}


async def _list_related_conflicts(node: StigmemNode, conflict_id: str) -> list[Json]:
    """Return the open conflicts with the same entity, relation and scope as the named conflict."""
    rows = (await node.list_conflicts("unresolved")).rows
    subjects = {get_subject_key(row["fact_a"]) for row in rows if row["conflict_id"] == conflict_id}
    return [row for row in rows if get_subject_key(row["fact_a"]) in subjects]


def _find_winning_value(conflicts: list[Json], winner: str | None) -> Json:
    """Return the value of the fact with the id `winner`, which must be in one of the conflicts."""
    facts = {row[side]["id"]: row[side] for row in conflicts for side in ("fact_a", "fact_b")}
    if winner not in facts:
        raise ToolError(f"winning_fact_id must be one of: {', '.join(facts)}.")
    return read_value(facts[winner])


@dataclass(slots=True)
class Retraction:
    """How far the retraction of a whole memory has come."""

    retracted: int = 0
    has_history: bool = False
    is_complete: bool = False


async def retract_all(node: StigmemNode, progress: Retraction) -> None:
    """Retract a memory's facts, and ask the node to hide its entities. Raise ToolError."""
    searches = [await find_subjects(node, scope=scope) for scope in SCOPES]
    subjects = [subject for search in searches for subject in search.subjects]
    progress.has_history = bool(subjects)
    for subject in subjects:
        if subject.current["confidence"]:
            fact = {name: subject.current[name] for name in SUBJECT_FIELDS}
            await node.add_fact(_make_distinct(fact | {"confidence": 0}, subject.history))
            progress.retracted += 1
    progress.is_complete = all(search.has_all_facts for search in searches)
    with suppress(ToolError):  # Most keys may not, and the retractions stand without it.
        for entity in {subject.current["entity"] for subject in subjects}:
            await node.add_tombstone(entity)


@dataclass(frozen=True, slots=True)
class StigmemTool:
    spec: ToolSpec
    operation: Callable[[StigmemNode, Json], Awaitable[Json]]
    node: StigmemNode
    timeout: float = TIMEOUT_SECONDS
    max_bytes: int = MAX_RESULT_BYTES

    @property
    def secrets(self) -> set[str]:
        return self.node.secrets

    async def call(self, arguments: Json, idempotency_key: str) -> str:
        return json.dumps(await self.operation(self.node, arguments), ensure_ascii=False)


def build_stigmem_tools(node: StigmemNode) -> dict[str, StigmemTool]:
    """Return the five memory tools bound to a node, by name."""
    tools = [
        StigmemTool(ASSERT_FACT, assert_fact, node),
        StigmemTool(QUERY_FACTS, query_facts, node),
        StigmemTool(RESOLVE_CONTRADICTION, resolve_contradiction, node),
        StigmemTool(SUBSCRIBE_SCOPE, subscribe_scope, node),
        StigmemTool(LINT_SCOPE, lint_scope, node),
    ]
    return {tool.spec.name: tool for tool in tools}
