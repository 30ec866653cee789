from sotto_app.core.dialects.upstream import UPSTREAM_DIALECTS
from sotto_app.core.strategies import STRATEGIES
from tests.core.toys import PlainTextDialect, Socratic
from tests.support.upstream import Raw


def add_model(sotto, upstream, **fields):
    sotto.post("/api/upstreams/", json={"name": "toy", "base_url": upstream.url}).raise_for_status()
    model = {"name": "toy", "routes": [{"upstream": "toy", "upstream_model": "small"}], **fields}
    response = sotto.post("/api/models/", json=model)
    assert response.status_code == 201, response.text


def test_a_strategy_is_one_module_and_one_registry_entry(sotto, upstream, stream, monkeypatch):
    assert sotto.chat(thinking={"mode": "socratic"}).status == 400
    monkeypatch.setitem(STRATEGIES, "socratic", Socratic())
    add_model(sotto, upstream, strategy="socratic")

    for fields in ({"thinking": {"mode": "socratic", "samples": 2}}, {"model": "toy"}):
        answer = sotto.chat(stream=stream, **fields)
        assert (answer.reasoning, answer.content) == ("Let me see.", "The answer is four.")
        assert sotto.get(f"/api/runs/{answer.run_id}/").json()["strategy"] == "socratic"
    assert [body["messages"][0]["content"] for body in upstream.bodies] == ["Ask why."] * 3


def test_an_upstream_dialect_is_one_module_and_one_registry_entry(
    sotto, upstream, stream, monkeypatch
):
    monkeypatch.setitem(UPSTREAM_DIALECTS, "plain", PlainTextDialect())
    add_model(sotto, upstream, strategy="visible_native", profile={"api": "plain"})
    upstream.will(Raw({"musing": "Hm.", "said": "Four.", "read": 7, "wrote": 2}))

    answer = sotto.chat("Two and two?", model="toy", stream=stream)

    assert (answer.reasoning, answer.content, answer.usage["total_tokens"]) == ("Hm.", "Four.", 9)
    (seen,) = upstream.seen
    assert (seen.path, seen.body) == ("/v1/generate", {"prompt": "Two and two?"})
    assert seen.headers["X-Model"] == "small"
