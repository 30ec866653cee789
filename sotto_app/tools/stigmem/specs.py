"""The five memory tools, as a model sees them."""

from sotto_app.core.equipment import ToolSpec
from sotto_app.core.messages import Json

DEFAULT_SCOPE = "company"
DEFAULT_LIMIT = 50
DEFAULT_LOOKAHEAD_SECONDS = 86400
CHECKS = ("contradiction", "stale", "orphan", "broken_ref", "namespacing")


def _field(kind: str, description: str, **constraints: object) -> Json:
    return {"type": kind, "description": description, **constraints}


def _object(*required: str, **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(required)}


def _scope(description: str) -> Json:
    return _field("string", description, enum=["local", "team", "company", "public"])


def _value(description: str) -> Json:
    kinds = ["string", "text", "number", "boolean", "datetime", "ref", "null"]
    content = {"description": "The value itself, of that type. Leave it out for null."}
    shape = _object("type", type={"type": "string", "enum": kinds}, v=content)
    return shape | {"description": description}


_LIMIT = _field("integer", f"How many facts to return, {DEFAULT_LIMIT} by default.", minimum=1)
_ONE_ENTITY = _field("string", "Only facts about this entity.")
_ONE_RELATION = _field("string", "Only facts with this relation.")

# All five are safe to retry: a repeated assert writes nothing, and a conflict closes only once.
ASSERT_FACT = ToolSpec(
    "assert_fact",
    "Remember one fact. A later value for the same entity, relation and scope replaces it, and "
    "the result then lists the conflicts to resolve. Confidence 0 retracts the fact.",
    _object(
        "entity",
        "relation",
        "value",
        entity=_field("string", "What the fact is about, such as user:dana.", minLength=1),
        relation=_field("string", "Which property, such as profile:city.", minLength=1),
        value=_value('The value with its type, such as {"type": "string", "v": "Oslo"}.'),
        source=_field("string", "Leave this out: the configured source is always recorded."),
        confidence=_field("number", "How sure you are, 1 by default.", minimum=0, maximum=1),
        scope=_scope(f"Who may see it, {DEFAULT_SCOPE} by default."),
        valid_until=_field("string", "When it stops being true, in ISO 8601, if it does."),
    ),
    retry_safe=True,
)

QUERY_FACTS = ToolSpec(
    "query_facts",
    "Recall the current facts that match every filter given. A contradicted fact lists its "
    "conflicts, each with a conflict_id and the other value.",
    _object(
        entity=_ONE_ENTITY,
        relation=_ONE_RELATION,
        scope=_scope("Only facts in this scope."),
        source=_field("string", "Only facts that this source recorded."),
        min_confidence=_field("number", "Only facts at least this sure.", minimum=0, maximum=1),
        include_contradicted=_field("boolean", "Also list the other side of each conflict."),
        include_expired=_field("boolean", "Also list facts whose valid_until has passed."),
        limit=_LIMIT,
        cursor=_field("string", "The last result's cursor, to get the next page."),
    ),
    read_only=True,
    retry_safe=True,
)

RESOLVE_CONTRADICTION = ToolSpec(
    "resolve_contradiction",
    "Settle a contradicted fact, by naming the fact that is right or by giving a new value. "
    "This closes all of that fact's conflicts.",
    _object(
        "conflict_id",
        conflict_id=_field("string", "From assert_fact, query_facts or lint_scope.", minLength=1),
        winning_fact_id=_field("string", "The id of the fact that is right."),
        resolution_note=_field("string", "Why you decided so."),
        new_value=_value("The right value, if none of the facts has it."),
    ),
    retry_safe=True,
)

SUBSCRIBE_SCOPE = ToolSpec(
    "subscribe_scope",
    "Get the facts added to a scope since a cursor, oldest first. A call without a cursor "
    "returns no facts, only the cursor that marks now.",
    _object(
        "scope",
        scope=_scope("The scope to follow."),
        cursor=_field("string", "The last result's cursor, or a time in ISO 8601."),
        limit=_LIMIT,
    ),
    read_only=True,
    retry_safe=True,
)

LINT_SCOPE = ToolSpec(
    "lint_scope",
    "Find problems in a scope, such as open conflicts and expiring facts. Changes nothing.",
    _object(
        "scope",
        scope=_scope("The scope to check."),
        checks=_field(
            "array", f"Any of {', '.join(CHECKS)}. All by default.", items={"type": "string"}
        ),
        entity=_ONE_ENTITY,
        relation=_ONE_RELATION,
        stale_lookahead_s=_field(
            "integer",
            f"Report facts expiring within these seconds, {DEFAULT_LOOKAHEAD_SECONDS} by default.",
            minimum=0,
        ),
    ),
    read_only=True,
    retry_safe=True,
)

SPECS = (ASSERT_FACT, QUERY_FACTS, RESOLVE_CONTRADICTION, SUBSCRIBE_SCOPE, LINT_SCOPE)
