"""The memory tools that change nothing."""

import asyncio
import re

from sotto_app.core.messages import Json
from sotto_app.tools.stigmem.beliefs import (
    RESERVED_ENTITIES,
    SUBJECT,
    Recollection,
    in_time_order,
    is_bookkeeping,
    recall,
    shown,
)
from sotto_app.tools.stigmem.node import WINDOW, StigmemNode
from sotto_app.tools.stigmem.specs import CHECKS, DEFAULT_LIMIT, DEFAULT_LOOKAHEAD_SECONDS
from sotto_app.tools.stigmem.values import entity_name, utc_time
from sotto_app.tools.tool import ToolError

LINT_POLL_SECONDS = 0.5

_BEGINNING = "1970-01-01T00:00:00+00:00"
_PAGE_CURSOR = re.compile(r"\d{4}-[^/]+/[^/]+/\d+")


async def query_facts(node: StigmemNode, arguments: Json) -> Json:
    cursor = arguments.get("cursor")
    if cursor and not _PAGE_CURSOR.fullmatch(cursor):
        raise ToolError("That cursor is not from query_facts. Leave it out to start again.")
    filters = {name: arguments.get(name) for name in SUBJECT}
    found = await recall(node, **filters)
    matches = _matches(found, arguments)
    remaining = sorted((place for place in matches if not cursor or place < cursor), reverse=True)
    page = remaining[: int(arguments.get("limit", DEFAULT_LIMIT))]
    return {
        **gaps(found),
        "total": len(matches),
        "cursor": page[-1] if len(page) < len(remaining) else None,
        "facts": [matches[place] for place in page],
    }


def gaps(found: Recollection) -> Json:
    if not found.all_facts:
        return _incomplete(
            f"The node lists only its newest {WINDOW} matching records, so older facts are "
            "missing. Narrow the query by entity, relation or scope."
        )
    if not found.all_conflicts:
        return _incomplete(
            f"The node lists only its newest {WINDOW} conflicts, so a fact here may have a "
            "conflict or a resolution that is not shown. lint_scope finds every open conflict."
        )
    return {"incomplete": False}


def _incomplete(notice: str) -> Json:
    return {"incomplete": True, "notice": notice}


def _matches(found: Recollection, arguments: Json) -> dict[str, Json]:
    """Entries by their place in the listing, which a new value does not move between pages."""
    matches = {}
    for belief in found.beliefs:
        first = belief.history[0]
        entries = belief.entries()
        # Another source's value is still that source's fact, even when it is not the newest.
        with_rivals = arguments.get("include_contradicted") or arguments.get("source")
        for rank, entry in enumerate(entries if with_rivals else entries[:1]):
            if _is_wanted(entry, arguments):
                matches[f"{first['timestamp']}/{first['id'][:8]}/{WINDOW - rank:03}"] = entry
    return matches


def _is_wanted(entry: Json, arguments: Json) -> bool:
    if not entry["confidence"] or entry["confidence"] < arguments.get("min_confidence", 0):
        return False
    if arguments.get("source") and entity_name(arguments["source"]) != entry["source"]:
        return False
    # Hiding an expired fact that is contradicted would hide its rivals too.
    return bool(arguments.get("include_expired") or entry["contradicted"] or "expired" not in entry)


async def subscribe_scope(node: StigmemNode, arguments: Json) -> Json:
    if not arguments.get("cursor"):
        # "Now" is the newest record's time, because the node's clock may differ from this one.
        newest = (await node.facts(1, scope=arguments["scope"])).rows
        now = newest[0]["timestamp"] if newest else _BEGINNING
        return {"incomplete": False, "cursor": now, "has_more": False, "facts": []}

    after = utc_time(arguments["cursor"], "cursor")
    listing = await node.facts(scope=arguments["scope"], after=after)
    facts = sorted((row for row in listing.rows if not is_bookkeeping(row)), key=in_time_order)
    limit = int(arguments.get("limit", DEFAULT_LIMIT))
    covered = facts[:limit] if len(facts) > limit else listing.rows
    cursor = max((row["timestamp"] for row in covered), default=after)
    page = [shown(fact) for fact in facts if fact["timestamp"] <= cursor]
    result = {"cursor": cursor, "has_more": len(page) < len(facts), "facts": page}
    if listing.whole:
        return {"incomplete": False} | result
    notice = f"Over {WINDOW} records came after that cursor, and the node lists only the newest."
    return _incomplete(f"{notice} Find the earlier ones with query_facts.") | result


async def lint_scope(node: StigmemNode, arguments: Json) -> Json:
    checks = [check.removesuffix("s") for check in arguments.get("checks", ())]
    if unknown := set(checks).difference(CHECKS):
        raise ToolError(f"Unknown check {min(unknown)!r}. Choose from {', '.join(CHECKS)}.")
    request = {
        "scope": arguments["scope"],
        "checks": checks or None,
        "entity": entity_name(arguments.get("entity", "")) or None,
        "relation": arguments.get("relation") or None,
        "stale_lookahead_s": arguments.get("stale_lookahead_s", DEFAULT_LOOKAHEAD_SECONDS),
    }
    report = await node.request("POST", "/v1/lint", request)
    while "findings" not in report:  # A large scope is checked by a job.
        if report["status"] == "failed":
            raise ToolError(f"The node could not check the scope: {report.get('error')}")
        await asyncio.sleep(LINT_POLL_SECONDS)
        report = await node.request("GET", f"/v1/lint/jobs/{report['job_id']}")
    findings = [_with_conflict_id(row) for row in report["findings"] if not _is_noise(row)]
    return report | {"findings": findings}


def _is_noise(finding: Json) -> bool:
    entity = finding.get("entity") or ""
    return entity.startswith(RESERVED_ENTITIES) or finding.get("relation") == "stigmem:resolves"


def _with_conflict_id(finding: Json) -> Json:
    found = re.search(r"stigmem:conflict:[\w-]+", finding["detail"])
    return finding | {"conflict_id": found[0]} if found else finding
