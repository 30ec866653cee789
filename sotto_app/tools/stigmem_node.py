"""A client for a Stigmem node, and the rules for what is true now in the node's log of facts.

A node never replaces a fact. A new value, and even a retraction, is one more fact in conflict with
the earlier ones, and a resolution is filed under an entity of its own.

A node does not keep its clients' facts apart either. So each memory has a namespace, which this
client puts in front of every entity and reference, and takes off again in replies.
"""

import asyncio
import json
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from operator import itemgetter
from typing import TypeVar
from urllib.parse import quote, urlencode

from sotto_app.core.messages import Json
from sotto_app.tools.addresses import AddressPolicy
from sotto_app.tools.outbound import fetch, parse_host
from sotto_app.tools.redaction import find_request_secrets
from sotto_app.tools.tool import ToolError

DEFAULT_SOURCE = "agent:sotto"
# A node lists no more at once. It sorts by time but pages by id, so its cursors lose and
# repeat rows, and are never sent back.
MAX_LISTED_ROWS = 500
MAX_REPLY_CHARACTERS = 32 * 1024 * 1024
LINT_POLL_SECONDS = 0.5
NAMESPACE_ROOT = "urn:sotto-memory:"  # A URN, since the node drops any other kind of reference.

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Listing:
    """The newest rows that match. Unless `is_complete`, the node holds older ones too."""

    rows: list[Json]
    is_complete: bool
    since: str = ""  # For conflicts: the time of the oldest that the node listed, in any memory.


@dataclass(frozen=True, slots=True)
class StigmemNode:
    """A client for one memory on a node. Only `request` reaches beyond that memory."""

    url: str = field(repr=False)
    api_key: str | None = field(default=None, repr=False)
    source: str = DEFAULT_SOURCE
    policy: AddressPolicy | None = None  # None: the operator chose this host, so it may be private
    namespace: str = ""  # Empty: the facts that are in no namespace.

    @property
    def prefix(self) -> str:
        if not self.namespace:
            return ""
        return f"{NAMESPACE_ROOT}{self.namespace}:"

    @property
    def _stored_source(self) -> str:
        """Return the source of new facts. A node can list a namespace only by its source."""
        return self.prefix.removesuffix(":") or normalize_entity(self.source)

    @property
    def secrets(self) -> set[str]:
        return find_request_secrets(self.url, self._auth_headers)

    @property
    def _auth_headers(self) -> dict[str, str]:
        if not self.api_key:
            return {}
        return {"Authorization": f"Bearer {self.api_key.strip()}"}

    async def list_facts(self, limit: int = MAX_LISTED_ROWS, /, **filters: str | None) -> Listing:
        """Return the newest facts that match, contradicted and expired facts included.

        Hiding any fact at the node would make an older value look current.
        """
        query: Json = {name: value for name, value in filters.items() if value}
        if "entity" in query:
            query["entity"] = self._qualify(normalize_entity(query["entity"]))
        elif self.namespace:  # Else other memories would fill the listing.
            query["source"] = self._stored_source
        query |= {"include_contradicted": "true", "include_expired": "true", "limit": limit}
        page = await self.request("GET", f"/v1/facts?{urlencode(query)}")
        rows = [row for row in page["facts"] if self._owns(row["entity"])]
        return Listing(self._unqualify(rows), is_complete=not page["cursor"])

    async def get_fact(self, fact_id: str) -> Json:
        """Return a fact whose id the node gave in one of this memory's conflicts."""
        return self._unqualify(await self.request("GET", f"/v1/facts/{fact_id}"))

    async def add_fact(self, fact: Json) -> Json:
        """Store a fact, and return the node's record of it."""
        entity, value = self._qualify(fact["entity"]), self._qualify_value(fact["value"])
        body = fact | {"entity": entity, "value": value, "source": self._stored_source}
        return self._unqualify(await self.request("POST", "/v1/facts", body))

    async def list_conflicts(self, status: str) -> Listing:
        """Return the newest conflicts that are "resolved" or "unresolved"."""
        page = await self.request("GET", f"/v1/conflicts?status={status}&limit={MAX_LISTED_ROWS}")
        rows = [
            row
            for row in page["conflicts"]
            if row["fact_a"] and row["fact_b"] and self._owns(row["fact_a"]["entity"])
        ]
        since = min((row["detected_at"] for row in page["conflicts"]), default="")
        return Listing(self._unqualify(rows), not page["has_more"], since)

    async def has_conflict(self, conflict_id: str) -> bool:
        """Return whether a conflict, however old, is between facts of this memory."""
        query = {"entity": conflict_id, "relation": "stigmem:conflict:between"}
        for row in (await self.request("GET", f"/v1/facts?{urlencode(query)}"))["facts"]:
            if row["source"] == "system:stigmem":
                fact = await self.request("GET", f"/v1/facts/{row['value']['v'].split()[0]}")
                return self._owns(fact["entity"])
        return False

    async def resolve_conflict(self, conflict_id: str, resolution: Json) -> Json:
        """Close a conflict, which the caller must know to be in this memory."""
        if "new_value" in resolution:
            resolution = resolution | {"new_value": self._qualify_value(resolution["new_value"])}
        path = f"/v1/conflicts/{quote(conflict_id, safe='')}/resolve"
        return await self.request("POST", path, resolution)

    async def lint(self, options: Json) -> Json:
        """Run the node's checks on a scope, and return the findings on this memory."""
        if options["entity"]:
            options = options | {"entity": self._qualify(options["entity"])}
        report = await self.request("POST", "/v1/lint", options)
        while "findings" not in report:  # A large scope is checked by a job.
            if report["status"] == "failed":
                raise ToolError(f"The node could not check the scope: {report.get('error')}")
            await asyncio.sleep(LINT_POLL_SECONDS)
            report = await self.request("GET", f"/v1/lint/jobs/{report['job_id']}")
        report.pop("fact_count", None)  # It counts every memory's facts.
        findings = [row for row in report["findings"] if self._owns(row.get("entity") or "")]
        return report | {"findings": self._unqualify(findings)}

    async def add_tombstone(self, entity: str) -> None:
        """Ask the node to hide an entity from all its clients. This needs its admin key."""
        body = {"entity_uri": self._qualify(entity), "scope": "*", "reason": "Erasure"}
        await self.request("POST", "/v1/tombstones", body)

    def _owns(self, entity: str) -> bool:
        if self.namespace:
            return entity.startswith(self.prefix)
        return not entity.startswith(NAMESPACE_ROOT)

    def _qualify(self, name: str) -> str:
        """Return a name as the node stores it, or raise ToolError if it names another memory."""
        if normalize_entity(name).startswith(NAMESPACE_ROOT):
            raise ToolError(f"Names that start with {NAMESPACE_ROOT} are reserved.")
        return self.prefix + name

    def _qualify_value(self, value: Json) -> Json:
        if value["type"] == "ref" and value["v"]:
            return value | {"v": self._qualify(value["v"])}
        return value

    def _unqualify(self, reply: T) -> T:
        """Remove the namespace from a reply, where it is also inside sentences."""
        if not self.namespace:
            return reply
        text = json.dumps(reply).replace(self.prefix, "")
        source = json.dumps(normalize_entity(self.source))
        return json.loads(text.replace(json.dumps(self._stored_source), source))

    async def request(self, method: str, path: str, body: Json | None = None) -> Json:
        """Send `body` without its None values, and return the JSON reply or raise ToolError."""
        url = self.url.strip().rstrip("/")
        payload = None
        if body:
            fields = {name: value for name, value in body.items() if value is not None}
            payload = json.dumps(fields).encode()
        reply = await fetch(
            method,
            url + path,
            policy=self.policy or AddressPolicy.allowing([parse_host(url)]),
            headers={"Content-Type": "application/json", **self._auth_headers},
            body=payload,
            max_characters=MAX_REPLY_CHARACTERS,
        )
        if reply.status == 401:
            raise ToolError("The Stigmem node answered HTTP 401: its API key is missing or wrong.")
        if not reply.ok:
            reason = self._unqualify(reply.text)
            raise ToolError(f"The Stigmem node answered HTTP {reply.status}: {reason}")
        if reply.cut_off:
            raise ToolError("The Stigmem node's reply is too large. Narrow the filters.")
        try:
            return json.loads(reply.text)
        except ValueError:
            raise ToolError("The reply is not JSON. Check the Stigmem node's URL.") from None


_JSON_TYPES = {"number": (int, float), "boolean": (bool,)}


def normalize_value(value: Json) -> Json:
    """Return a model's value in a form that the node reads back unchanged, or raise ToolError.

    The node would store a mistyped value as some other value.
    """
    kind, content = value["type"], value.get("v")
    if kind == "null":
        if content is not None:
            raise ToolError('A value of type null takes no "v".')
        return {"type": "null", "v": None}
    if type(content) not in _JSON_TYPES.get(kind, (str,)):
        expected = kind if kind in _JSON_TYPES else "string"
        raise ToolError(f'A value of type {kind} needs a JSON {expected} in "v", not {content!r}.')
    if kind == "number" and float(value["v"]) != content:
        raise ToolError("That number has too many digits to keep exactly. Store it as a string.")
    if kind == "datetime":
        normalize_time(value["v"], "A datetime value")
    if kind == "ref" and "://" not in value["v"] and not value["v"].startswith("urn:"):
        kind = "string"  # The node reads a ref such as user:dana back as null.
    return {"type": kind, "v": content}


def normalize_time(text: str, name: str) -> str:
    """Return an ISO 8601 time in the node's own UTC form, since it compares times as text."""
    try:
        moment = datetime.fromisoformat(text.strip())
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).isoformat()
    except (ValueError, OverflowError):
        raise ToolError(
            f"{name} must be in ISO 8601, such as 2030-01-31T09:00:00Z, not {text!r}."
        ) from None


def normalize_entity(text: str) -> str:
    """Return the name under which the node stores an entity or a source."""
    return "-".join(text.lower().split())


RESERVED_ENTITIES = ("stigmem:resolution:", "stigmem:conflict:")
CONFIDENCE_DIGITS = 3
SUBJECT_FIELDS = ("entity", "relation", "scope")

get_subject_key = itemgetter(*SUBJECT_FIELDS)
get_time_order = itemgetter("timestamp", "id")

_SHOWN_FIELDS = ("id", "entity", "relation", "value", "scope", "source", "timestamp", "valid_until")


@dataclass(frozen=True, slots=True)
class Subject:
    """The facts that a node holds about one entity, relation and scope."""

    history: list[Json]  # Oldest first.
    current: Json
    conflicting: dict[str, Json]  # By the id of the open conflict with `current`.

    def format_entries(self) -> list[Json]:
        """Return the current fact and then the facts in conflict with it, as a model reads them."""
        entries = [_format_entry(self.current, self.conflicting)]
        for conflict_id, fact in self.conflicting.items():
            entries.append(_format_entry(fact, {conflict_id: self.current}))
        return entries


@dataclass(frozen=True, slots=True)
class SearchResult:
    """The subjects that were found, and whether the node listed all that bears on them."""

    subjects: list[Subject]
    has_all_facts: bool
    has_all_conflicts: bool


async def find_subjects(node: StigmemNode, **filters: str | None) -> SearchResult:
    """Fetch the matching facts, and work out each subject's current fact and open conflicts."""
    listing = await node.list_facts(**filters)
    histories = defaultdict(list)
    for fact in sorted(listing.rows, key=get_time_order):
        if not is_internal(fact):
            histories[get_subject_key(fact)].append(fact)
    changed = [history[-1] for history in histories.values() if len(history) > 1]
    unresolved = resolved = Listing([], is_complete=True)
    if changed or not listing.is_complete:
        unresolved = await node.list_conflicts("unresolved")
        resolved = await node.list_conflicts("resolved")

    facts_by_id = {fact["id"]: fact for fact in listing.rows}
    unresolved_by_fact, resolved_by_fact = _index_by_fact(unresolved), _index_by_fact(resolved)
    subjects = []
    for history in histories.values():
        newest_id = history[-1]["id"]
        resolutions = []
        for conflict in resolved_by_fact[newest_id]:
            resolution = facts_by_id.get(conflict["resolved_by"])
            if resolution is None:
                resolution = await node.get_fact(conflict["resolved_by"])
            resolutions.append(resolution)
        current = _choose_current_fact(history, resolutions)
        conflicting = _find_conflicting_facts(current, unresolved_by_fact[newest_id])
        subjects.append(Subject(history, current, conflicting))
    has_all_conflicts = all(
        _covers_fact(conflicts, fact) for conflicts in (unresolved, resolved) for fact in changed
    )
    return SearchResult(subjects, listing.is_complete, has_all_conflicts)


def is_internal(fact: Json) -> bool:
    """Return whether a fact is the node's own record of a conflict or a resolution."""
    return fact["source"] == "system:stigmem" or fact["entity"].startswith(RESERVED_ENTITIES)


def read_value(fact: Json) -> Json:
    """Return a fact's value as its type and content alone, so that values can be compared."""
    return {"type": fact["value"]["type"], "v": fact["value"].get("v")}


def format_fact(fact: Json) -> Json:
    """Return a fact as a model reads it, without the node's internal fields."""
    confidence = round(fact["confidence"], CONFIDENCE_DIGITS)
    entry = {name: fact[name] for name in _SHOWN_FIELDS}
    entry |= {"value": read_value(fact), "confidence": confidence}
    if fact["valid_until"] and fact["valid_until"] <= datetime.now(UTC).isoformat():
        entry["expired"] = True
    return entry


def _format_entry(fact: Json, conflicting: dict[str, Json]) -> Json:
    """Return a fact as a model reads it, with its open conflicts."""
    entry = format_fact(fact) | {"contradicted": bool(conflicting)}
    if conflicting:
        entry["conflicts"] = [
            {"conflict_id": key, "other_fact_id": other["id"], "other_value": read_value(other)}
            for key, other in conflicting.items()
        ]
    return entry


def _index_by_fact(conflicts: Listing) -> defaultdict[str, list[Json]]:
    """Return the conflicts by the id of each of their two facts."""
    index = defaultdict(list)
    for row in conflicts.rows:
        index[row["fact_a"]["id"]].append(row)
        index[row["fact_b"]["id"]].append(row)
    return index


def _choose_current_fact(history: list[Json], resolutions: list[Json]) -> Json:
    """Return the fact that won the latest resolution, or the newest fact if nothing was resolved.

    A resolution keeps the winner's value, but not its source, confidence or expiry.
    """
    if not resolutions:
        return history[-1]
    resolution = max(resolutions, key=get_time_order)
    for fact in reversed(history):
        if read_value(fact) == read_value(resolution):
            return fact
    return resolution | {"entity": history[0]["entity"]}


def _find_conflicting_facts(current: Json, conflicts: list[Json]) -> dict[str, Json]:
    """Return the facts that disagree with `current`, by conflict id.

    The node also opens conflicts with retractions and between equal values, which are left out.
    """
    return {
        row["conflict_id"]: fact
        for row in conflicts
        for fact in (row["fact_a"], row["fact_b"])
        if current["confidence"] and fact["confidence"] and read_value(fact) != read_value(current)
    }


def _covers_fact(conflicts: Listing, fact: Json) -> bool:
    """Return whether the listing goes back far enough to hold every conflict that `fact` opened."""
    return conflicts.is_complete or conflicts.since < fact["timestamp"]
