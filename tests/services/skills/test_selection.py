"""Skills as a client of /v1 meets them."""

import pytest

from sotto_app.models import ApiKey, Run, Skill, SkillVersion
from sotto_app.services.runs.storage.plans import load_run
from sotto_app.services.skills import editing
from sotto_app.services.skills.importing import import_skills_dir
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
    Skill.objects.all().delete()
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
