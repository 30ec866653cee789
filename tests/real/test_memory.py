"""Separate memories through the gateway, on a real Stigmem node."""

import json
import uuid

import httpx2
import pytest
from django.core.management import call_command

from sotto_app import StigmemOpenAIToolsAdapter
from sotto_app.services.tools.registration import register_declared
from tests.support.environment import SHARED, free_port
from tests.support.servers import Process
from tests.support.tools import results
from tests.support.upstream import Say, call

pytestmark = pytest.mark.shared


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    data, port = tmp_path_factory.mktemp("stigmem"), free_port()
    process = Process([SHARED / "real" / "stigmem-node", str(port), data], data / "node.log")
    try:
        process.wait_for(f"http://127.0.0.1:{port}/healthz", 600)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()


@pytest.fixture
def person(server, node, configure, upstream):
    """Makes the memory tools as the model calls them for one client and end user."""
    configure(STIGMEM_URL=node)
    register_declared()
    own_entity = f"user:{uuid.uuid4()}"

    class Person:
        entity = own_entity

        def __init__(self, client, user=None):
            self.client, self.user = client, user

        def use(self, name, **arguments):
            upstream.will(Say(tool_calls=[call(name, **arguments)]), Say("Done."))
            assert self.client.chat(server_tools=[name], user=self.user).content == "Done."
            return json.loads(*results(upstream.bodies[-1]))

        def tell(self, city, kind="string"):
            value = {"type": kind, "v": city}
            return self.use("assert_fact", entity=self.entity, relation="home:city", value=value)

        def recall(self, **filters):
            facts = self.use("query_facts", include_contradicted=True, **filters)["facts"]
            return [fact["value"]["v"] for fact in facts if fact["entity"] == self.entity]

    return Person


def list_stored(node, entity):
    query = {"include_contradicted": "true", "limit": 500}
    facts = httpx2.get(f"{node}/v1/facts", params=query).json()["facts"]
    return [fact for fact in facts if fact["entity"].endswith(entity)]


def test_each_key_and_end_user_has_a_memory_of_their_own(person, new_client):
    shop, bank = new_client("shop"), new_client("bank")
    people = [person(shop, "ann"), person(shop, "bo"), person(shop), person(bank, "ann")]
    people += [person(new_client(shared_memory=name)) for name in ("team", "default")]
    for number, each in enumerate(people):
        assert not each.tell(f"City {number}")["contradicted"]
    for number, each in enumerate(people):
        assert each.recall() == each.recall(entity=each.entity) == [f"City {number}"]
        feed = each.use("subscribe_scope", scope="company", cursor="2020-01-01")["facts"]
        assert [f["value"]["v"] for f in feed if f["entity"] == each.entity] == [f"City {number}"]


@pytest.mark.parametrize("shared", ["", "default"])
def test_no_argument_reaches_another_memory(person, new_client, node, shared):
    ann, other = person(new_client(), "ann"), person(new_client(shared_memory=shared))
    old, conflict = ann.tell("Oslo"), ann.tell("Rome")["conflicts"][0]["conflict_id"]
    stored = list_stored(node, ann.entity)[0]
    assert "reserved" in other.use("query_facts", entity=stored["entity"].upper())["error"]
    assert other.recall(source=stored["source"]) == []
    value = {"type": "string", "v": "Lima"}
    written = other.use("assert_fact", entity=stored["entity"], relation="home:city", value=value)
    assert "reserved" in written["error"]
    for outcome in ({"winning_fact_id": old["id"]}, {"new_value": value}):
        refusal = other.use("resolve_contradiction", conflict_id=conflict, **outcome)
        assert "no conflict" in refusal["error"]
    assert ann.entity not in str(other.use("lint_scope", scope="company"))
    assert ann.recall() == ["Rome", "Oslo"]


def test_a_conflict_is_found_and_settled_inside_a_memory(person, new_client, upstream):
    ann = person(new_client(), "ann")
    old = ann.tell("urn:city:oslo", "ref")
    ann.tell("Rome")
    (finding,) = ann.use("lint_scope", scope="company", checks=["contradiction"])["findings"]
    ann.use("resolve_contradiction", conflict_id=finding["conflict_id"], winning_fact_id=old["id"])
    assert (finding["entity"], ann.recall()) == (ann.entity, ["urn:city:oslo"])
    assert old["source"] == "agent:sotto" and "sotto-memory" not in str(upstream.bodies)


def test_a_memory_outlives_a_change_of_the_configured_source(person, sotto, configure):
    person(sotto, "ann").tell("Oslo")
    configure(STIGMEM_SOURCE_ENTITY="agent:renamed")
    assert person(sotto, "ann").recall() == ["Oslo"]


def test_keys_that_name_a_memory_share_it(person, new_client):
    person(new_client(shared_memory="team"), "ann").tell("Oslo")
    assert person(new_client(shared_memory="team"), "bo").recall() == ["Oslo"]
    assert person(new_client(shared_memory="team-2"), "ann").recall() == []


def test_facts_from_outside_a_namespace_are_in_the_default_memory(person, new_client, node):
    fact = {
        "entity": person.entity,
        "relation": "home:city",
        "value": {"type": "text", "v": "Oslo"},
    }
    StigmemOpenAIToolsAdapter(node).dispatch(call("assert_fact", **fact))
    assert person(new_client(shared_memory="default")).recall() == ["Oslo"]
    assert person(new_client()).recall() == []


def test_erasure_retracts_one_end_users_facts_and_names_what_stays(person, new_client, node):
    shop = new_client()
    ann, others = person(shop, "ann"), [person(shop, "bo"), person(new_client(), "ann")]
    ann.tell("Oslo")
    (stored,) = list_stored(node, ann.entity)
    for each in others:
        each.tell("Rome")
    reply = shop.post("/api/runs/forget/", json={"end_user": "ann"}).json()
    assert (reply["deleted"], reply["facts_retracted"]) == (1, 1)
    assert stored["entity"].removesuffix(ann.entity) in reply["not_removed"][0]
    assert list_stored(node, stored["entity"])[0]["confidence"] == 0
    assert [each.recall() for each in (ann, *others)] == [[], ["Rome"], ["Rome"]]


def test_an_erasure_that_the_node_missed_can_be_repeated(
    person, sotto, node, configure, new_upstream, capsys
):
    ann, stopped = person(sotto, "ann"), new_upstream()
    ann.tell("Oslo")
    stopped.stop()
    configure(STIGMEM_URL=stopped.origin)
    reply = sotto.post("/api/runs/forget/", json={"end_user": "ann"}).json()
    assert reply["facts_retracted"] == 0 and "erase again" in reply["not_removed"][0]
    configure(STIGMEM_URL=node)
    assert ann.recall() == []
    call_command("runs", "prune", "--end-user", "ann")
    assert "Memory facts retracted: 1." in capsys.readouterr().out


def test_erasure_names_a_shared_memory_that_the_end_user_used(person, new_client):
    shop = new_client(shared_memory="team")
    person(shop, "ann").tell("Oslo")
    reply = shop.post("/api/runs/forget/", json={"end_user": "ann"}).json()
    assert "shared memory 'team'" in reply["not_removed"][0]
