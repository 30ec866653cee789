import pytest
from django.core.management import call_command

from sotto_app.models import Model, Upstream
from tests.support.upstream import UPSTREAM_KEY, Raw, refuse

LISTED = Raw({"data": [{"id": "org/small"}, {"id": "large"}, {"id": 7}, "junk"]})
VECTORS = Raw(
    {
        "object": "list",
        "model": "their-name",
        "data": [{"object": "embedding", "index": 0, "embedding": [0.5, -0.5]}],
        "usage": {"prompt_tokens": 600, "total_tokens": 600},
    }
)


def names(client):
    return [model.id for model in client.sdk().models.list()]


def embed(client, **fields):
    return client.post("/v1/embeddings", json={"model": "vectors", "input": "Hello"} | fields)


def route(name, *upstreams, **fields):
    model = Model.objects.create(name=name, **fields)
    for order, each in enumerate(upstreams):
        stored = Upstream.objects.create(name=f"up-{order}", base_url=each.url)
        model.routes.create(upstream=stored, upstream_model="their-name", fallback=order)


def test_the_list_joins_the_admins_models_and_the_upstreams(sotto, upstream):
    upstream.will(LISTED)
    Model.objects.create(name="helpdesk")
    assert names(sotto) == ["helpdesk", "large", "org/small"]
    (seen,) = upstream.seen
    assert (seen.method, seen.path) == ("GET", "/v1/models")
    assert seen.headers["Authorization"] == f"Bearer {UPSTREAM_KEY}"


def test_a_key_is_shown_only_what_it_may_use(new_client, upstream):
    upstream.will(LISTED)
    client = new_client(allowed_models=["org/*"])
    assert names(client) == ["org/small"]
    assert client.sdk().models.retrieve("org/small").id == "org/small"
    assert client.get("/v1/models/large").status_code == 404


def test_a_disabled_model_is_not_listed_although_the_upstream_has_it(sotto, upstream):
    upstream.will(LISTED)
    Model.objects.create(name="large", enabled=False)
    assert names(sotto) == ["org/small"]


@pytest.mark.parametrize("reply", [refuse("No.", 500), Raw(b"<html>"), Raw({"data": None})])
def test_an_upstream_that_cannot_list_hides_no_other_model(sotto, upstream, reply):
    upstream.will(reply)
    Model.objects.create(name="helpdesk")
    assert names(sotto) == ["helpdesk"]


def test_embeddings_pass_through_under_the_public_name(sotto, upstream):
    upstream.will(VECTORS)
    route("vectors", upstream)
    reply = embed(sotto, dimensions=2, skills=[], encoding_format=None).json()
    assert reply == VECTORS.body | {"model": "vectors"}
    assert upstream.bodies == [{"model": "their-name", "input": "Hello", "dimensions": 2}]


@pytest.mark.parametrize("given", ["An okapi", ["An okapi"], ["a", ""], [1, 2], [[1], [2, 3]]])
def test_embeddings_are_stored_as_a_run_with_their_cost(sotto, reviewer, upstream, given, tmp_path):
    upstream.will(VECTORS)
    route("vectors", upstream, input_price=1000)
    run_id = embed(sotto, input=given, user="ann").headers["X-Sotto-Run-Id"]
    assert upstream.bodies == [{"model": "their-name", "input": given, "user": "ann"}]
    run = sotto.get(f"/api/runs/{run_id}/").json()
    assert (run["status"], run["end_user"]) == ("completed", "ann")
    assert run["cost"] == pytest.approx(VECTORS.body["usage"]["total_tokens"] / 1000)
    page = reviewer.get(f"/admin/sotto_app/run/{run_id}/").text
    assert "Embeddings returned: 1" in page and "Fork here" not in page
    call_command("runs", "export", tmp_path / "chats.jsonl", "--format", "chat")
    assert (tmp_path / "chats.jsonl").read_text() == ""
    assert sotto.post(f"/api/runs/{run_id}/fork/", json={"position": 0}).status_code == 400


def test_embeddings_without_usage_are_charged_by_estimate_and_keep_no_text(new_client, upstream):
    upstream.will(Raw({"data": VECTORS.body["data"]}))
    route("vectors", upstream, input_price=1000)
    client = new_client(keep_no_text=True)
    trace = client.get(
        f"/api/runs/{embed(client, input='okapi ' * 200).headers['X-Sotto-Run-Id']}/"
    )
    assert 0.2 < trace.json()["cost"] < 0.5 and "okapi" not in trace.text


def test_embeddings_fall_back_to_the_next_upstream(sotto, upstream, new_upstream):
    upstream.will(refuse("Down.", 503))
    (spare := new_upstream()).will(VECTORS)
    route("vectors", upstream, spare)
    assert embed(sotto).status_code == 200


@pytest.mark.parametrize(
    ("reply", "status"),
    [
        (refuse("Too long."), 400),
        (refuse("Wait.", 429, {"Retry-After": "30"}), 429),
        (Raw({"error": {"message": "Too long.", "code": 400}}), 400),
    ],
)
def test_an_upstreams_refusal_of_embeddings_is_passed_on(sotto, upstream, reply, status):
    upstream.will(reply)
    answer = embed(sotto)
    assert answer.status_code == status
    assert reply.body["error"]["message"] in answer.json()["error"]["message"]
    assert answer.headers.get("Retry-After") == reply.headers.get("Retry-After")


@pytest.mark.parametrize("fields", [{"input": None}, {"input": []}, {"input": 5}, {"model": 5}])
def test_a_bad_request_for_embeddings_names_its_field(sotto, upstream, fields):
    assert [embed(sotto, **fields).json()["error"]["param"]] == list(fields)
    assert not upstream.seen


@pytest.mark.parametrize(
    "limit", [{"requests_per_minute": 1}, {"tokens_per_minute": 500}, {"monthly_budget": 0.5}]
)
def test_embeddings_count_towards_a_keys_limits(new_client, upstream, limit):
    upstream.will(VECTORS)
    route("vectors", upstream, input_price=1000)
    client = new_client(**limit)
    assert [embed(client).status_code for _ in range(2)] == [200, 429]


def test_embeddings_need_an_allowed_model(new_client):
    assert embed(new_client(allowed_models=["other"])).status_code == 403
