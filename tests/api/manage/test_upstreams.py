import pytest
from django.core import serializers

from sotto_app.models import Model, Upstream
from tests.support.upstream import PROMPT_TOKENS, Raw, Say

SECRET = "sk-of-the-provider-0123456789"
UPSTREAM, MODEL = "/api/upstreams/own/", "/api/models/team/big:8b/"


@pytest.fixture
def own(sotto, new_upstream):
    """The upstream `own`, behind the model `team/big:8b`."""
    server = new_upstream()
    sotto.post("/api/upstreams/", json={"name": "own", "base_url": server.url, "api_key": SECRET})
    routes = [{"upstream": "own", "upstream_model": "big"}]
    sotto.post("/api/models/", json={"name": "team/big:8b", "routes": routes}).raise_for_status()
    return server


def ask(sotto, **fields):
    return sotto.chat(model="team/big:8b", **fields)


def test_a_model_leads_to_its_upstream_under_the_name_there(sotto, own, upstream):
    assert ask(sotto).payloads[0]["model"] == "team/big:8b"
    assert own.bodies[0]["model"] == "big" and not upstream.seen
    assert own.seen[0].headers["Authorization"] == f"Bearer {SECRET}"


def test_an_upstreams_key_is_encrypted_and_never_shown(sotto, own):
    shown = [sotto.get(path).text for path in (UPSTREAM, f"/api/runs/{ask(sotto).run_id}/")]
    assert SECRET not in "".join(shown) + serializers.serialize("json", Upstream.objects.all())
    assert sotto.get(UPSTREAM).json()["has_api_key"]


def test_a_saved_key_stays_through_an_edit_but_does_not_follow_a_new_url(sotto, own, upstream):
    assert sotto.patch(UPSTREAM, json={"retries": 0}).json()["has_api_key"]
    assert sotto.patch(UPSTREAM, json={"base_url": upstream.url}).json().keys() == {"api_key"}
    assert sotto.patch(UPSTREAM, json={"base_url": upstream.url, "api_key": ""}).is_success
    ask(sotto)
    assert "Authorization" not in upstream.seen[0].headers


def test_a_key_sealed_under_another_secret_key_fails_with_the_cause(sotto, own, configure):
    configure(SECRET_KEY="another-secret-key")
    assert "SECRET_KEY_FALLBACKS" in ask(sotto).error["message"]


def test_an_upstream_in_use_cannot_be_deleted(sotto, own):
    refusal = sotto.delete(UPSTREAM)
    assert refusal.status_code == 409 and "team/big:8b" in refusal.text
    assert [sotto.delete(path).status_code for path in (MODEL, UPSTREAM)] == [204, 204]


@pytest.mark.parametrize("path", [UPSTREAM, MODEL])
def test_what_is_disabled_does_not_fall_through_to_the_default(sotto, own, upstream, path):
    sotto.patch(path, json={"enabled": False})
    assert ask(sotto).status == 404 and not upstream.seen


def test_routes_are_kept_unless_given_and_then_replaced(sotto, own):
    assert len(sotto.patch(MODEL, json={"strategy": "staged"}).json()["routes"]) == 1
    routes = [{"upstream": "own", "upstream_model": "", "weight": 3, "fallback": n} for n in (0, 1)]
    assert sotto.patch(MODEL, json={"routes": routes}).json()["routes"] == routes


def test_default_thinking_holds_until_a_request_says_otherwise(sotto, own):
    sotto.patch(MODEL, json={"thinking": {"enabled": False}})
    assert not ask(sotto).reasoning and ask(sotto, reasoning_effort="low").reasoning


def test_a_models_skills_go_with_every_request(sotto, own):
    skill = {"name": "tone", "description": "House style.", "body": "Write like a lighthouse."}
    sotto.post("/api/skills/", json=skill)
    sotto.patch(MODEL, json={"skills": ["tone"]})
    ask(sotto)
    assert skill["body"] in own.bodies[0]["messages"][0]["content"]


def test_a_profile_can_be_overridden(sotto, own):
    profile = {"effort_field": "think.level", "efforts": {"high": 9}, "refused": ["seed"]}
    sotto.patch(MODEL, json={"strategy": "visible_native", "profile": profile})
    ask(sotto, reasoning_effort="high", seed=1)
    assert own.bodies[0]["think"] == {"level": 9} and "seed" not in own.bodies[0]


def test_a_run_has_a_cost_where_the_price_is_known(sotto, own, stream):
    own.will(Say("one two three"))
    costs = []
    for prices in ({}, {"input_price": 2, "output_price": 10}):
        sotto.patch(MODEL, json=prices)
        costs.append(sotto.get(f"/api/runs/{ask(sotto, stream=stream).run_id}/").json()["cost"])
    assert costs == [None, pytest.approx((PROMPT_TOKENS * 2 + 3 * 10) / 1e6)]


def test_cached_input_has_its_own_price(sotto, own):
    usage = {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 60}}
    own.will(Raw(Say("Yes.").wire({}).body | {"usage": usage | {"completion_tokens": 1}}))
    sotto.patch(MODEL, json={"input_price": 10, "cached_input_price": 1})
    assert sotto.get(f"/api/runs/{ask(sotto).run_id}/").json()["cost"] == pytest.approx(460 / 1e6)


def test_a_row_that_was_spoiled_by_hand_fails_only_its_own_requests(sotto, own):
    Model.objects.create(name="spoiled", profile={"colour": "red"})
    assert "colour" in sotto.chat(model="spoiled").error["message"]
    assert ask(sotto).status == 200


def test_a_wrong_field_is_refused_by_name_and_changes_nothing(sotto, own):
    before = [sotto.get(path).json() for path in (UPSTREAM, MODEL)]
    urls = ["localhost:80", "ftp://x", f"{own.url}/chat/completions", f"{own.url}?api-key=1"]
    profiles = [{"colour": 1}, {"api": "soap"}, {"refused": "seed"}, {"refused": ["messages"]}, []]
    wrong = [
        *((UPSTREAM, "base_url", url) for url in [*urls, "http://me:pw@localhost/v1"]),
        *((UPSTREAM, "api_key", key) for key in ("Bearer x", "a\nb", "ключ")),
        *((UPSTREAM, "timeout_seconds", seconds) for seconds in (0, "NaN")),
        (UPSTREAM, "provider", "acme"),
        *((MODEL, "profile", profile) for profile in [*profiles, {"on": {"a": "\0"}}]),
        *((MODEL, "thinking", each) for each in ({"effort": "huge"}, {"efort": "low"}, "low")),
        *((MODEL, "routes", [each]) for each in ({}, {"upstream": "other"}, {"upstream": "\0"})),
        (MODEL, "routes", [{"upstream": "own", "weight": 0}]),
        (MODEL, "skills", ["absent"]),
        (MODEL, "input_price", -1),
    ]
    for path, name, value in wrong:
        reply = sotto.patch(path, json={name: value})
        assert (reply.status_code, [*reply.json()]) == (400, [name]), (name, value)
    assert [sotto.get(path).json() for path in (UPSTREAM, MODEL)] == before
