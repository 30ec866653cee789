"""What holds for every resource of the management API."""

import pytest

from sotto_app.models import Tool

RESOURCES = {
    "keys": {"name": "shop", "monthly_budget": 5, "webhook_url": "https://example.com/hook"},
    "upstreams": {"name": "one", "base_url": "https://example.com/v1", "api_key": "secret"},
    "skills": {"name": "tone", "description": "Use for letters.", "body": "Be brief."},
    "tools": {
        "name": "look",
        "description": "Looks.",
        "url": "https://example.com/look",
        "headers": {"X-Key": "secret"},
        "skills": ["tone"],
    },
    "models": {
        "name": "assistant",
        "routes": [{"upstream": "one"}],
        "thinking": {"effort": "low"},
        "tools": ["look"],
    },
}


@pytest.fixture
def urls(sotto):
    made = {}
    for kind, body in RESOURCES.items():
        reply = sotto.post(f"/api/{kind}/", json=body)
        assert reply.status_code == 201, reply.text
        made[kind] = f"/api/{kind}/{reply.json()['id' if kind == 'keys' else 'name']}/"
    return made


def test_what_get_returns_can_be_put(sotto, urls):
    Tool.objects.create(name="declared", description="Adds.", kind="python")
    for url in [*urls.values(), "/api/tools/declared/"]:
        before = sotto.get(url).json()
        reply = sotto.put(url, json=before)
        assert reply.status_code == 200, reply.text
        new_version = {"version": None, "updated_at": None}  # Each write of a skill makes one.
        assert sotto.get(url).json() | new_version == before | new_version


def test_an_unknown_field_is_refused_with_the_nearest_and_nothing_changes(sotto, urls):
    slips = [
        ("keys", {"monthly_buget": 1}, "monthly_buget", "monthly_budget"),
        ("upstreams", {"apiKey": "x"}, "apiKey", "api_key"),
        ("skills", {"keyword": ["x"]}, "keyword", "keywords"),
        ("tools", {"need_approval": True}, "need_approval", "needs_approval"),
        ("models", {"outputprice": 1}, "outputprice", "output_price"),
        ("models", {"routes": [{"upstream": "one", "fall_back": 1}]}, "fall_back", "fallback"),
        ("models", {"thinking": {"type": "enabled", "efort": "low"}}, "efort", "effort"),
        ("models", {"profile": {"refuse": []}}, "refuse", "refused"),
    ]
    for kind, slip, wrong, right in slips:
        before = sotto.get(urls[kind]).json()
        for reply in (
            sotto.patch(urls[kind], json=slip),
            sotto.put(urls[kind], json=before | slip),
            sotto.post(f"/api/{kind}/", json=RESOURCES[kind] | {"name": "other"} | slip),
        ):
            assert reply.status_code == 400
            assert f'"{wrong}"' in reply.text and f"'{right}'" in reply.text
        assert sotto.get(urls[kind]).json() == before


def test_actions_refuse_unknown_fields_too(sotto):
    run = f"/api/runs/{sotto.chat().run_id}"
    slips = [
        (f"{run}/feedback/", {"score": 1, "notes": "x"}, "note"),
        (f"{run}/fork/", {"position": 0, "modle": "x"}, "model"),
        (f"{run}/approve/", {"argumnets": {}}, "arguments"),
        (f"{run}/reject/", {"callid": "x"}, "call_id"),
        ("/api/runs/forget/", {"enduser": "x"}, "end_user"),
        ("/api/skills/match/", {"text": "x", "limt": 1}, "limit"),
        ("/api/skills/import/?previw=true", {}, "preview"),
    ]
    for url, body, right in slips:
        reply = sotto.post(url, json=body)
        assert reply.status_code == 400 and f"'{right}'" in reply.text, url
