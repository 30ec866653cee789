"""A model's default way of thinking: setting it, and being told that it does not work."""

import re

import pytest
from django.core.management import call_command

from sotto_app.models import AuditEntry, Model
from tests.support.upstream import Say, call

AT = "/admin/sotto_app"
NOTICE = "answers without thinking"
DEFAULTS = {"samples": 2, "select": "judge", "judge_model": "wise", "revisions": 1}
NO_ROUTES = {"routes-TOTAL_FORMS": 0, "routes-INITIAL_FORMS": 0, "name": "m", "enabled": "on"}


def read_seen(page):
    return re.search(r'name="seen" value="(\w+)"', page.text)[1]


@pytest.mark.parametrize("place", ["admin", "API", "config file"])
def test_samples_a_judge_and_revisions_can_be_defaults(
    sotto, upstream, admin_client, tmp_path, place
):
    if place == "admin":
        admin_client.post(f"{AT}/model/add/", NO_ROUTES | DEFAULTS)
    elif place == "API":
        sotto.post("/api/models/", json={"name": "m", "thinking": DEFAULTS})
    else:
        (tmp_path / "sotto.yaml").write_text(f"models:\n  m:\n    thinking: {DEFAULTS}\n")
        call_command("config", "apply", tmp_path / "sotto.yaml")
    upstream.will(*map(Say, ["One.", "Two.", "1", "Too short.", "Rewritten."]))
    assert sotto.chat(model="m").content == "Rewritten."
    assert [body["model"] for body in upstream.bodies] == ["m", "m", "wise", "m", "m"]


def test_a_form_that_was_opened_before_a_change_does_not_undo_it_unseen(server, admin_client):
    page = f"{AT}/model/{Model.objects.create(name='m').pk}/change/"
    seen = read_seen(admin_client.get(page))
    Model.objects.update(thinking={"samples": 3})
    refused = admin_client.post(page, NO_ROUTES | {"seen": seen})
    assert "changed after you opened" in refused.text
    assert Model.objects.get().thinking == {"samples": 3}
    admin_client.post(page, NO_ROUTES | {"seen": read_seen(refused)})
    assert Model.objects.get().thinking == {}


def test_replies_that_keep_lacking_thinking_are_pointed_out(sotto, upstream, admin_client, member):
    page = f"{AT}/model/{Model.objects.create(name='m').pk}/change/"
    upstream.will(Say("<thinking>Hm.</thinking> Four."), Say("Four."))
    thought, *_ = (sotto.chat(model="m").run_id for _ in range(4))
    assert NOTICE not in admin_client.get(page).text
    trace = f"{AT}/run/{sotto.chat(model='m').run_id}/"
    assert "4 of its latest 5 replies" in admin_client.get(page).text
    assert "Switch to staged" in admin_client.get(trace).text
    assert "An operator can switch" in member("Reader").get(trace).text
    assert NOTICE not in admin_client.get(f"{AT}/run/{thought}/").text
    assert len(upstream.seen) == 5


def test_one_click_switches_to_staged_even_without_a_row(sotto, upstream, admin_client):
    upstream.will(Say("Four."))
    *_, trace = (f"{AT}/run/{sotto.chat().run_id}/" for _ in range(5))
    form = {"model": "scripted", "seen": read_seen(admin_client.get(trace))}
    switched = admin_client.post(f"{AT}/model/use-staged/", form, follow=True)
    assert NOTICE not in switched.text + admin_client.get(trace).text
    assert AuditEntry.objects.get(subject="model scripted").changes["strategy"] == ["", "staged"]
    sotto.chat()
    assert len(upstream.seen) == 7
    Model.objects.update(strategy="prompted")
    assert "in the meantime" in admin_client.post(f"{AT}/model/use-staged/", form, follow=True).text
    assert Model.objects.get().strategy == "prompted"


def test_tool_calls_and_replies_with_thinking_off_are_no_evidence(sotto, upstream, admin_client):
    page = f"{AT}/model/{Model.objects.create(name='m').pk}/change/"
    upstream.script = lambda body: Say(tool_calls=[call("look")]) if "tools" in body else Say("4")
    for _ in range(5):
        sotto.chat(model="m", thinking={"effort": "none"})
        sotto.chat(model="m", tools=[{"type": "function", "function": {"name": "look"}}])
    assert NOTICE not in admin_client.get(page).text
