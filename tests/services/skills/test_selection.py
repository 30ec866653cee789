"""Skills as a client of /v1 meets them."""

import pytest

from sotto_app.models import ApiKey, Model, Run, Skill, SkillVersion
from sotto_app.services.skills import editing
from sotto_app.services.skills.transfer import import_skills_dir
from sotto_app.services.traces.reading import load_run
from tests.support.client import user

HAIKU = {"name": "haiku", "description": "Write haiku poems about seasons.", "body": "COUNT TO 17"}
TAX = {"name": "tax", "keywords": ["vat"], "body": "ADD A FIFTH"}
POEM = "Write haiku poems about autumn"


@pytest.fixture(autouse=True)
def skills(sotto):
    for skill in (HAIKU, TAX):
        assert sotto.post("/api/skills/", json=skill).status_code == 201


@pytest.fixture
def used(sotto):
    """The skills in the trace of a request."""

    def ask(messages=POEM, client=sotto, **fields):
        answer = client.chat(messages, **fields)
        assert answer.status == 200, answer.error
        run = sotto.get(f"/api/runs/{answer.run_id}/").json()
        return sorted(f"{skill['name']}@{skill['version']}" for skill in run["skills"])

    return ask


def test_an_edit_is_in_force_on_the_next_request(sotto, upstream, used):
    assert used() == ["haiku@1"]
    sotto.patch("/api/skills/haiku/", json={"body": "COUNT TO 31"})
    assert used() == ["haiku@2"]
    assert "COUNT TO 31" in upstream.bodies[-1]["messages"][0]["content"]
    sotto.patch("/api/skills/haiku/", json={"enabled": False})
    assert used() == []


def test_follow_ups_keep_their_skills_and_extend_what_was_sent(sotto, upstream, stream):
    history = []
    for text in (POEM, "Yes, go on", "What VAT is due on it?", "Thanks", POEM):
        history.append(user(text))
        history.append(sotto.chat(history, stream=stream).message)
    sent = [body["messages"] for body in upstream.bodies]
    assert all(sent[-1][: len(messages)] == messages for messages in sent)
    carrying = {
        skill["name"]: [at for at, m in enumerate(sent[-1]) if skill["body"] in m["content"]]
        for skill in (HAIKU, TAX)
    }
    assert carrying == {"haiku": [0], "tax": [5]}


def test_the_skills_field_overrides_matching(sotto, used):
    sotto.patch("/api/skills/tax/", json={"by_name_only": True})
    assert used("VAT on haiku poems?", skills="auto") == ["haiku@1"]
    assert used(skills=[]) == []
    assert used(skills=["tax"]) == ["tax@2"]
    assert used(skills=["tax@1", "haiku"]) == ["haiku@1", "tax@1"]


def test_an_unknown_name_or_version_is_refused(sotto, upstream):
    for name in ("nothing", "haiku@2", "haiku@", f"haiku@{10**30}", "\0@1"):
        answer = sotto.chat(skills=[name])
        assert (answer.status, answer.error["param"]) == (400, "skills")
    assert not upstream.seen


def test_only_an_administrator_tries_a_draft(new_client, used):
    author = editing.Author("ann", SkillVersion.Source.ADMIN)
    editing.edit(Skill.objects.get(name="haiku"), {"body": "DRAFT"}, author, draft=True)
    assert used() == ["haiku@1"]
    assert used(skills=["haiku@2"]) == ["haiku@2"]
    assert new_client().chat(skills=["haiku@2"]).status == 400


def test_a_skill_reaches_only_its_models_and_keys(sotto, new_client, used):
    poets, others = new_client("poets"), new_client("others")
    limits = {"only_models": ["gpt-*"], "only_keys": [ApiKey.objects.get(name="poets").pk]}
    sotto.patch("/api/skills/haiku/", json=limits)
    assert used(client=poets, model="gpt-x") == ["haiku@2"]
    assert used(client=poets, model="llama") == used(client=others, model="gpt-x") == []
    for name in ("haiku", "haiku@1"):
        assert others.chat(model="gpt-x", skills=[name]).status == 400


def test_a_trace_keeps_versions_reasons_and_near_misses_after_a_deletion(sotto):
    sotto.patch("/api/skills/haiku/", json={"counter_examples": [f"{POEM} and VAT"]})
    run_id = sotto.chat(f"{POEM} and VAT").run_id
    for name in ("haiku", "tax"):
        sotto.delete(f"/api/skills/{name}/")
    choice = load_run(Run.objects.get(pk=run_id)).plan.skills
    [fired], [missed] = choice.fired, choice.near_misses
    assert (fired.name, fired.version, fired.text) == ("tax", 1, "ADD A FIFTH")
    assert "keyword “vat”" in fired.reason
    assert (missed.name, missed.version) == ("haiku", 2)
    assert "counter-example" in missed.reason


def test_the_memory_skill_fires_only_where_the_memory_tools_are_on(configure, used, upstream):
    import_skills_dir()
    request = "Remember that Dana prefers tea"
    assert used(request) == []
    configure(STIGMEM_URL=upstream.origin)
    assert used(request) == ["memory@1"]


def test_a_rename_keeps_pins_runs_and_tools(sotto, new_client, upstream, used):
    Skill.objects.get(name="haiku").tools.create(name="look", url=upstream.url)
    Model.objects.create(name="poet").skills.add(Skill.objects.get(name="haiku"))
    before = sotto.chat(POEM).run_id
    sotto.patch("/api/skills/haiku/", json={"name": "poem", "body": "RHYME"})
    after = sotto.chat(POEM, skills=["poem"]).run_id
    found = sotto.get("/api/runs/?skill=poem").json()["results"]
    assert [run["id"] for run in found] == [after, before]
    for pin in ("haiku@1", "poem@1"):
        assert used(skills=[pin], model="poet") == ["haiku@1"]
        assert upstream.bodies[-1]["tools"][0]["function"]["name"] == "look"
        assert new_client(pin).chat(skills=[pin]).status == 200
    sotto.delete("/api/skills/poem/")
    sotto.post("/api/skills/", json=HAIKU)
    assert sotto.chat(skills=["haiku@1"]).status == 400


@pytest.mark.parametrize(
    ("header", "fields", "expected"),
    [
        ("none", {}, []),
        ("Auto", {}, ["haiku@1"]),
        ("", {}, ["haiku@1"]),
        ("tax", {}, ["tax@1"]),
        ("tax@1 , haiku,", {}, ["haiku@1", "tax@1"]),
        ("none", {"skills": "auto"}, ["haiku@1"]),
        ("haiku", {"skills": ["tax"]}, ["tax@1"]),
    ],
)
def test_a_header_chooses_skills_unless_the_body_does(sotto, used, header, fields, expected):
    sotto.headers["X-Sotto-Skills"] = header
    assert used(**fields) == expected


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses"])
def test_the_header_works_in_every_dialect(sotto, upstream, path):
    asked = {"input": POEM} if "responses" in path else {"messages": [user(POEM)], "max_tokens": 99}
    reply = sotto.post(path, json={"model": "m", **asked}, headers={"X-Sotto-Skills": "tax"})
    assert reply.status_code == 200
    assert TAX["body"] in str(upstream.bodies) and HAIKU["body"] not in str(upstream.bodies)


@pytest.mark.parametrize(
    ("header", "cause"),
    [("nothing", "no skill 'nothing'"), ("none, tax", "X-Sotto"), ("tax," * 101, "X-Sotto")],
)
def test_a_header_that_cannot_be_followed_is_refused(sotto, header, cause):
    sotto.headers["X-Sotto-Skills"] = header
    answer = sotto.chat(POEM)
    assert answer.status == 400 and cause in answer.error["message"]


@pytest.mark.parametrize("owner", ["key", "model"])
def test_without_matching_only_named_and_always_on_skills_apply(sotto, upstream, used, owner):
    key = sotto.post("/api/keys/", json={"name": "k", "skill_matching": owner != "key"}).json()
    sotto.post("/api/upstreams/", json={"name": "u", "base_url": upstream.url})
    model = {"name": "m", "routes": [{"upstream": "u"}], "skill_matching": owner != "model"}
    assert sotto.post("/api/models/", json=model).status_code == 201
    sotto.patch("/api/skills/tax/", json={"always_on": True})
    sotto.headers["Authorization"] = f"Bearer {key['key']}"
    assert used(model="m") == used(model="m", skills="auto") == ["tax@2"]
    assert used(model="m", skills=["haiku"]) == ["haiku@1"]
