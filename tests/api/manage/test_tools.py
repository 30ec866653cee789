import json

import pytest

from sotto_app.models import Model, Tool
from tests.support.tools import add_tool, results
from tests.support.upstream import Raw, Say, call

SECRET = {"Authorization": "Bearer tool-secret-123456"}


def test_a_new_tool_is_called_with_its_arguments_key_and_headers(sotto, upstream, new_upstream):
    service = new_upstream()
    service.will(Raw({"echo": SECRET["Authorization"]}))
    add_tool(sotto, service, headers=SECRET)
    upstream.will(Say(tool_calls=[call("look", city="Oslo")]), Say("Cold."))
    answer = sotto.chat(server_tools=["look"])
    (seen,) = service.seen
    assert (answer.content, seen.method, seen.body) == ("Cold.", "POST", {"city": "Oslo"})
    assert seen.headers["Authorization"] == SECRET["Authorization"]
    assert seen.headers["Idempotency-Key"].startswith(answer.run_id.replace("-", ""))
    assert results(upstream.bodies[1]) == ['{"echo": "[redacted]"}']


def test_a_tool_is_read_by_name_without_its_secrets(sotto, upstream):
    schema = {"type": "object", "properties": {"z": {}, "a": {}}}
    made = add_tool(sotto, upstream, headers=SECRET, parameters=schema)
    assert sotto.get("/api/tools/look/").json() == made
    assert sotto.get("/api/tools/").json()["results"] == [made]
    assert (made["read_only"], made["retry_safe"], made["needs_approval"]) == (False,) * 3
    assert (list(made["parameters"]["properties"]), made["header_names"]) == (["z", "a"], [*SECRET])
    assert "tool-secret" not in json.dumps([made, *Tool.objects.values()])


def test_saved_headers_outlast_an_edit_but_do_not_follow_a_new_url(sotto, upstream):
    made = add_tool(sotto, upstream, headers=SECRET)
    assert sotto.put("/api/tools/look/", json=made | {"read_only": True}).status_code == 200
    assert Tool.objects.get().read_headers() == SECRET
    moved = {"url": f"{upstream.origin}/elsewhere"}
    assert "new URL" in sotto.patch("/api/tools/look/", json=moved).json()["headers"][0]
    assert sotto.patch("/api/tools/look/", json=moved | {"headers": {}}).status_code == 200
    assert Tool.objects.get().read_headers() == {}


def test_a_tool_is_attached_to_models_by_name(sotto, upstream):
    model = Model.objects.create(name="agent")
    assert add_tool(sotto, upstream, models=["agent"])["models"] == ["agent"]
    assert sotto.delete("/api/tools/look/").status_code == 204
    assert not model.tools.exists()


WRONG = {
    "name": ["look", "two words", "load_skill", "x" * 65, "a\0", None],
    "url": ["", "ftp://host/", "http://", "http://u:p@host/", "http://[", "http://host:x/"],
    "parameters": [[], "{}", {"type": "string"}, {"properties": 1}, {"$ref": "#/nowhere"}],
    "headers": [[], {"A": "b\r\nC: d"}, {"a b": "c"}, {"Host": "c"}, {"a": "b", "A": "c"}],
    "description": ["\0", "\ud800"],
    "timeout_seconds": [0, "nan", "inf"],
    "skills": [["absent"], ["\0"], ["\ud800"], [{}], "one"],
}


def test_a_wrong_field_gets_a_400_that_names_it(sotto, upstream):
    add_tool(sotto, upstream)
    for field, values in WRONG.items():
        for value in values:
            body = json.dumps({"name": "new", "url": upstream.url, field: value})
            response = sotto.post(
                "/api/tools/", content=body, headers={"Content-Type": "application/json"}
            )
            assert (response.status_code, list(response.json())) == (400, [field]), value


def test_a_declared_tool_can_be_flagged_but_not_redefined(sotto, upstream):
    Tool.objects.create(name="add", kind="python", source_name="operator.add")
    flagged = sotto.get("/api/tools/add/").json() | {"needs_approval": True}
    assert sotto.put("/api/tools/add/", json=flagged).json() == flagged
    assert sotto.patch("/api/tools/add/", json={"url": upstream.url}).status_code == 400


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_an_ordinary_key_is_refused(new_client, method):
    assert new_client().request(method, "/api/tools/").status_code == 403
