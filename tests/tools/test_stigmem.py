"""What can be shown without a node. tests/real/test_stigmem.py has the rest."""

import json

import pytest

from sotto_app.tools import stigmem_node, stigmem_tools
from sotto_app.tools.schemas import check_parameters
from sotto_app.tools.stigmem_node import StigmemNode


@pytest.fixture
def tools(server):
    return stigmem_tools.build_stigmem_tools(StigmemNode(server.url, "node-key-1"))


def test_only_assert_and_resolve_write_and_all_may_be_retried(tools):
    writers = [name for name, tool in tools.items() if not tool.spec.read_only]
    assert writers == ["assert_fact", "resolve_contradiction"]
    for tool in tools.values():
        assert tool.spec.retry_safe
        check_parameters(tool.spec.parameters)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"value": {"type": "number", "v": "abc"}}, "needs a JSON number"),
        ({"value": {"type": "number", "v": True}}, "needs a JSON number"),
        ({"value": {"type": "number", "v": 2**60 + 1}}, "too many digits"),
        ({"value": {"type": "boolean", "v": "false"}}, "needs a JSON boolean"),
        ({"value": {"type": "string"}}, "needs a JSON string"),
        ({"value": {"type": "datetime", "v": "noon"}}, "ISO 8601"),
        ({"value": {"type": "null", "v": 1}}, "takes no"),
        ({"valid_until": "yesterday"}, "valid_until must be in ISO 8601"),
        ({"entity": "stigmem:resolution:1"}, "reserved"),
        ({"relation": None}, "relation"),
    ],
)
def test_a_fact_that_the_node_would_garble_is_not_sent(run, server, tools, change, message):
    fact = {"entity": "user:dana", "relation": "profile:age", "value": {"type": "number", "v": 4}}
    assert message in run(tools["assert_fact"], fact | change).text
    assert server.requests == []


def test_lint_waits_for_the_job_of_a_large_scope(run, server, tools, monkeypatch):
    monkeypatch.setattr(stigmem_node, "LINT_POLL_SECONDS", 0)
    replies = iter([{"status": "pending"}, {"status": "running"}, {"findings": []}])
    server.answer = lambda r: (200, {}, [json.dumps({"job_id": "7"} | next(replies)).encode()])
    assert json.loads(run(tools["lint_scope"], {"scope": "team"}).text)["findings"] == []
    assert [request.path for request in server.requests] == ["/v1/lint", *["/v1/lint/jobs/7"] * 2]


def test_the_nodes_key_is_masked_in_its_errors(run, server, tools):
    server.answer = lambda request: (500, {}, [request.headers["Authorization"].encode()])
    assert "HTTP 500: [redacted]" in run(tools["query_facts"]).text
