"""The memory tools against a real Stigmem node, with and without auth."""

import asyncio
import json
import sqlite3
import uuid
from contextlib import closing
from dataclasses import replace

import pytest

from sotto_app.tools.running import run_tool
from sotto_app.tools.stigmem_node import StigmemNode
from sotto_app.tools.stigmem_tools import build_stigmem_tools
from tests.support.environment import SHARED, eventually, free_port
from tests.support.servers import Process

pytestmark = pytest.mark.shared

SOURCE = "agent:sotto-test"
KEY = "a-key-of-sixteen-or-more"

with_and_without_auth = pytest.mark.parametrize("node", ["open", "auth"], indirect=True)


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """Two nodes over one database. Checking a key is slow by design, so bulk goes in without."""
    data, ports, started = tmp_path_factory.mktemp("stigmem"), [free_port(), free_port()], []

    def start(port, *options):
        command = [SHARED / "real" / "stigmem-node", str(port), data, *options]
        started.append(Process(command, data / f"{port}.log"))

    try:
        start(ports[0], "--key", KEY)
        registered = data / ".key-registered"  # by then the database has its tables
        eventually(lambda: registered.exists() or started[0].popen.poll() is not None, 600)
        start(ports[1])
        urls = [f"http://127.0.0.1:{port}/" for port in ports]
        for process, url in zip(started, urls, strict=True):
            process.wait_for(f"{url}healthz")
        # SQLite writes its log back to disk whenever the last connection closes.
        with closing(sqlite3.connect(data / "stigmem.db")) as keeps_it_open:
            keeps_it_open.execute("SELECT count(*) FROM facts").fetchall()
            yield {
                "auth": StigmemNode(urls[0], KEY, SOURCE),
                "open": StigmemNode(urls[1], None, SOURCE),
            }
    finally:
        for process in started:
            process.kill()


@pytest.fixture
def node(request, nodes):
    return nodes[getattr(request, "param", "open")]


def numbered_facts(node, relations, scope):
    """A new entity, whose nth fact has the value n."""
    entity = f"user:{uuid.uuid4()}"
    for number, relation in enumerate(relations):
        fact = {"entity": entity, "relation": relation, "scope": scope, "source": SOURCE}
        value = {"type": "number", "v": number}
        asyncio.run(node.request("POST", "/v1/facts", fact | {"value": value}))
    return entity


class Memory:
    """The tools as a model calls them, on an entity that no other test uses."""

    def __init__(self, node):
        self.tools = build_stigmem_tools(node)
        self.entity = f"user:{uuid.uuid4()}"

    def call(self, name, **arguments):
        return json.loads(asyncio.run(run_tool(self.tools[name], json.dumps(arguments), "k")).text)

    def tell(self, v, kind="string", **more):
        fact = {"entity": self.entity, "relation": "profile:city", "value": {"type": kind, "v": v}}
        result = self.call("assert_fact", **fact | more)
        assert "error" not in result
        return result

    def facts(self, **filters):
        return self.call("query_facts", entity=self.entity, **filters)["facts"]

    def values(self, **filters):
        return [fact["value"]["v"] for fact in self.facts(**filters)]

    def resolve(self, fact, **outcome):
        conflict_id = fact["conflicts"][0]["conflict_id"]
        return self.call("resolve_contradiction", conflict_id=conflict_id, **outcome)

    def pages(self, **filters):
        page = {"cursor": None}
        while (page := self.call("query_facts", **filters, cursor=page["cursor"]))["cursor"]:
            yield page
        yield page


@pytest.fixture
def memory(node):
    return Memory(node)


@pytest.mark.parametrize(
    ("kind", "v"),
    [
        *[("string", "Tromsø & Bodø"), ("text", "one\ntwo"), ("number", 4.5), ("boolean", False)],
        *[("datetime", "2030-01-01T09:00:00Z"), ("null", None)],
        *[("ref", "user:bob"), ("ref", "urn:isbn:1")],
    ],
)
def test_a_value_of_each_type_reads_back(memory, kind, v):
    memory.tell(v, kind)
    assert memory.values() == [v]


@with_and_without_auth
def test_all_five_tools_take_a_fact_through_a_contradiction_and_back(memory):
    cursor = memory.call("subscribe_scope", scope="company")["cursor"]
    old, new = memory.tell("Oslo", source="agent:ceo"), memory.tell("Rome")
    [finding] = memory.call("lint_scope", scope="company", entity=memory.entity)["findings"]
    assert finding["conflict_id"] == new["conflicts"][0]["conflict_id"]
    assert memory.resolve(new, winning_fact_id=old["id"])["conflict_status"] == "resolved"
    [fact] = memory.facts()
    assert (fact["value"]["v"], fact["source"], fact["contradicted"]) == ("Oslo", SOURCE, False)
    feed = memory.call("subscribe_scope", scope="company", cursor=cursor)
    assert [fact["value"]["v"] for fact in feed["facts"]] == ["Oslo", "Rome"]


def test_the_source_is_the_configured_one_and_the_scope_defaults_to_company(memory):
    memory.tell("Oslo", source="agent:ceo")
    assert [(f["source"], f["scope"]) for f in memory.facts()] == [(SOURCE, "company")]


def test_a_contradiction_is_visible_with_its_id(memory):
    old, new = memory.tell("Oslo"), memory.tell("Rome")
    [fact] = memory.facts(limit=1)
    assert fact == new and fact["contradicted"]
    assert [(c["other_fact_id"], c["other_value"]) for c in fact["conflicts"]] == [
        (old["id"], old["value"])
    ]
    assert memory.values(include_contradicted=True) == ["Rome", "Oslo"]


@pytest.mark.parametrize("winner", [0, 1, 2])
def test_resolving_closes_every_conflict_and_the_winner_reads_back(memory, winner):
    told = [memory.tell(city) for city in ("Oslo", "Rome", "Lima")]
    assert memory.resolve(told[2], winning_fact_id=told[winner]["id"])["conflicts_resolved"] == 3
    [fact] = memory.facts(include_contradicted=True)
    assert (fact["value"], fact["contradicted"]) == (told[winner]["value"], False)
    assert memory.call("lint_scope", scope="company", entity=memory.entity)["findings"] == []


def test_a_new_value_settles_a_conflict_under_the_configured_source(memory):
    memory.tell("Oslo")
    memory.resolve(memory.tell("Rome"), new_value={"type": "ref", "v": "city:lima"})
    assert [(f["value"]["v"], f["source"], f["contradicted"]) for f in memory.facts()] == [
        ("city:lima", SOURCE, False)
    ]


def test_a_resolution_made_by_another_client_reads_back(memory, node):
    memory.tell("Oslo")
    path = f"/v1/conflicts/{memory.tell('Rome')['conflicts'][0]['conflict_id']}/resolve"
    asyncio.run(node.request("POST", path, {"new_value": {"type": "string", "v": "Lima"}}))
    assert memory.values() == ["Lima"]


def test_a_wrong_or_repeated_resolution_is_an_error_that_changes_nothing(memory):
    old, new = memory.tell("Oslo"), memory.tell("Rome")
    assert old["id"] in memory.resolve(new, winning_fact_id="other")["error"]
    memory.resolve(new, winning_fact_id=old["id"])
    assert "already resolved" in memory.resolve(new, winning_fact_id=new["id"])["error"]
    assert memory.values() == ["Oslo"]


def test_the_value_that_lost_can_be_asserted_again(memory):
    old = memory.tell("Oslo")
    memory.resolve(memory.tell("Rome"), winning_fact_id=old["id"])
    memory.tell("Rome")
    assert memory.values() == ["Rome"]


def test_bookkeeping_is_never_shown(memory):
    old = memory.tell("Oslo", scope="local")
    memory.resolve(memory.tell("Rome", scope="local"), winning_fact_id=old["id"])
    assert [f["id"] for f in memory.call("query_facts", scope="local")["facts"]] == [old["id"]]
    feed = memory.call("subscribe_scope", scope="local", cursor="2020-01-01")
    assert [fact["value"]["v"] for fact in feed["facts"]] == ["Oslo", "Rome"]
    assert memory.call("lint_scope", scope="local")["findings"] == []


def test_a_repeated_assert_adds_nothing(memory):
    assert memory.tell("Oslo") == memory.tell("Oslo")


def test_an_old_value_can_come_back_again_and_again(memory):
    for city in ("Oslo", "Rome", "Oslo", "Rome", "Oslo"):
        memory.tell(city)
        assert memory.values(min_confidence=1) == [city]


def test_a_retracted_fact_stays_gone_until_it_is_asserted_again(memory):
    for _ in range(2):
        assert not memory.tell("Oslo")["contradicted"]
        assert memory.values() == ["Oslo"]
        memory.tell("Oslo", confidence=0)
        assert memory.values() == memory.values(min_confidence=0.1) == []


def test_a_new_expiry_takes_effect(memory):
    memory.tell("Oslo")
    memory.tell("Oslo", valid_until="2020-01-01T02:00:00+02:00")
    assert memory.facts() == []
    assert memory.facts(include_expired=True)[0]["valid_until"] == "2020-01-01T00:00:00+00:00"


def test_lint_takes_plural_checks_and_an_entity_as_it_was_typed(memory):
    memory.entity = "User:Alice Smith"
    memory.tell("Oslo")
    conflict_id = memory.tell("Rome")["conflicts"][0]["conflict_id"]
    checks = ["contradictions", "orphans", "broken_refs", "stale"]
    report = memory.call("lint_scope", scope="company", entity=memory.entity, checks=checks)
    assert [finding["conflict_id"] for finding in report["findings"]] == [conflict_id]


def test_a_subscription_starts_now_and_delivers_each_fact_once_in_order(memory):
    memory.tell("before", scope="public")
    page, seen = memory.call("subscribe_scope", scope="public"), []
    assert page["facts"] == []
    for number in range(30):
        memory.tell(number, "number", relation=f"list:{number}", scope="public")
    for more in (True, True, True, True, False, False):
        page = memory.call("subscribe_scope", scope="public", cursor=page["cursor"], limit=7)
        assert page["has_more"] == more
        seen += [fact["value"]["v"] for fact in page["facts"]]
    assert seen == list(range(30))


@pytest.fixture(scope="module")
def long_list(nodes):
    return numbered_facts(nodes["open"], [f"list:{number}" for number in range(300)], "company")


@with_and_without_auth
def test_300_facts_come_in_pages_of_20_with_none_lost_or_repeated(memory, long_list):
    memory.entity, pages = long_list, []
    for page in memory.pages(entity=long_list, limit=20):
        pages.append(page)
        if len(pages) == 12:  # A fact that is still to come changes in the meantime.
            memory.tell(0, "number", relation="list:0", confidence=0.5)
    assert [(len(page["facts"]), page["incomplete"]) for page in pages] == [(20, False)] * 15
    assert [f["value"]["v"] for page in pages for f in page["facts"]] == list(range(300))[::-1]


@pytest.fixture(scope="module")
def overflow(nodes):
    """An entity with an old conflict, and one with 528 newer ones. It spoils later tests."""
    quiet = numbered_facts(nodes["open"], ["profile:city"] * 2, "company")
    return quiet, numbered_facts(nodes["open"], ["profile:city"] * 33, "team")


@with_and_without_auth
def test_what_the_node_cannot_give_whole_is_marked_incomplete(memory, overflow):
    quiet, busy = overflow
    assert "older facts" in memory.call("query_facts", scope="team")["notice"]
    assert memory.call("subscribe_scope", scope="team", cursor="2020-01-01")["incomplete"]
    assert not memory.call("query_facts", entity=busy)["incomplete"]
    old = memory.call("query_facts", entity=quiet)
    assert old["incomplete"] and "lint_scope" in old["notice"]


@with_and_without_auth
def test_a_missing_key_is_named_when_the_node_wants_one(node):
    result = Memory(replace(node, api_key=None)).call("query_facts", entity="user:nobody")
    assert ("API key" in result.get("error", "")) == bool(node.api_key)
