"""The memory tools against a real Stigmem node, with and without auth."""

import asyncio
import json
import socket
import subprocess
import time
import uuid
from dataclasses import replace
from pathlib import Path

import pytest

from sotto_app.tools.running import run_tool
from sotto_app.tools.stigmem.node import StigmemNode
from sotto_app.tools.stigmem.tools import stigmem_tools
from sotto_app.tools.tool import ToolError

pytestmark = pytest.mark.shared

LAUNCHER = Path("../shared/real/stigmem-node")
SOURCE = "agent:sotto-test"


@pytest.fixture(scope="module", params=[None, "a-key-of-sixteen-or-more"], ids=["open", "auth"])
def node(request, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    data = tmp_path_factory.mktemp("stigmem")
    command = [LAUNCHER, str(port), data, *(["--key", request.param] if request.param else [])]
    node = StigmemNode(f"http://127.0.0.1:{port}/", request.param, SOURCE)
    with (
        (data / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as child,
    ):
        try:
            while not is_up(node):
                assert child.poll() is None, (data / "log").read_text()
                time.sleep(0.2)
            yield node
        finally:
            child.terminate()


def is_up(node):
    try:
        return asyncio.run(node.request("GET", "/healthz"))
    except ToolError:
        return False


class Memory:
    """The tools as a model calls them, on an entity that no other test uses."""

    def __init__(self, node):
        self.tools = {tool.spec.name: tool for tool in stigmem_tools(node)}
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


def test_300_facts_come_in_pages_of_20_with_none_lost_or_repeated(memory):
    for number in range(300):
        memory.tell(number, "number", relation=f"list:{number}")
    pages = []
    for page in memory.pages(entity=memory.entity, limit=20):
        pages.append(page)
        memory.tell(0, "number", relation="list:0", confidence=1 / (len(pages) + 1))
    assert [(len(page["facts"]), page["incomplete"]) for page in pages] == [(20, False)] * 15
    assert [f["value"]["v"] for page in pages for f in page["facts"]] == list(range(300))[::-1]


def test_what_the_node_cannot_give_whole_is_marked_incomplete(memory):
    start = memory.call("subscribe_scope", scope="team")["cursor"]
    for number in range(24):  # Each conflict adds two records, so these make 576.
        memory.tell(number, "number", scope="team")
    assert memory.call("query_facts", scope="team")["incomplete"]
    assert memory.call("subscribe_scope", scope="team", cursor=start)["incomplete"]
    assert not memory.call("query_facts", entity=memory.entity)["incomplete"]


def test_a_conflict_too_old_for_the_node_to_list_marks_the_result_incomplete(memory, node):
    memory.tell("Oslo")
    memory.tell("Rome")
    busy = Memory(node)
    for number in range(33):  # 528 conflicts
        busy.tell(number, "number", scope="team")
    assert "lint_scope" in memory.call("query_facts", entity=memory.entity)["notice"]


def test_a_missing_key_is_named_when_the_node_wants_one(node):
    result = Memory(replace(node, api_key=None)).call("query_facts", entity="user:nobody")
    assert ("API key" in result.get("error", "")) == bool(node.api_key)
