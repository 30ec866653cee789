"""Approving a call sends what is on screen, and only when it can take effect."""

import json

import pytest
from django.contrib.auth.models import User

from sotto_app.models import ApiKey, Model, Run, Tool, Upstream
from sotto_app.services.access.keys import revoke
from tests.support.client import user
from tests.support.runs import reaches
from tests.support.tools import add_tool
from tests.support.upstream import Raw, Say, call

SCHEMA = {"type": "object", "properties": {"amount": {"type": "number"}}, "required": ["amount"]}


@pytest.fixture(autouse=True)
def tool(sotto, upstream, new_upstream):
    server = new_upstream()
    server.will(Raw(b"refunded"))
    add_tool(sotto, server, "refund", needs_approval=True, parameters=SCHEMA)
    upstream.will(Say(tool_calls=[call("refund", amount=900)]), Say("Done."))
    return server


def approve(person, run_id, **form):
    address = f"/admin/sotto_app/run/{run_id}/decide/"
    return person.post(address, {"position": 1, "decision": "approve"} | form, follow=True).text


def is_waiting():
    return Run.objects.get().status == "awaiting_approval"


def test_a_mistyped_edit_stays_on_screen_until_it_is_right(admin_page, server, sotto, tool, worker):
    run_id, page = sotto.chat(server_tools=["refund"]).run_id, admin_page
    page.goto(f"{server}/admin/sotto_app/run/{run_id}/")
    page.fill("[name=arguments]", '{"amount": 90,}')
    for _ in range(2):
        with page.expect_navigation():
            page.get_by_role("button", name="Approve").click()
        assert page.input_value("[name=arguments]") == '{"amount": 90,}'
        assert "not valid JSON" in page.inner_text("#decision-1")
    page.fill("[name=arguments]", '{"amount": 90}')
    page.get_by_role("button", name="Approve").click()
    reaches(run_id, "completed")
    assert tool.bodies == [{"amount": 90}]


def test_arguments_that_the_tool_would_refuse_spend_no_approval(sotto, reviewer):
    run_id = sotto.chat(server_tools=["refund"]).run_id
    for text in ("", " ", "{}", "[90]", '{"amount": "ninety"}', '{"amount": NaN}'):
        assert "Not approved" in approve(reviewer, run_id, arguments=text)
    reply = sotto.post(f"/api/runs/{run_id}/approve/", json={"arguments": {"amount": "ninety"}})
    assert reply.status_code == 400 and is_waiting()


@pytest.mark.parametrize("cause", ["revoked", "monthly budget"])
def test_a_run_that_cannot_go_on_says_so_and_is_not_approved(new_client, reviewer, cause):
    run_id = new_client("shop").chat(server_tools=["refund"]).run_id
    key = ApiKey.objects.get(name="shop")
    if cause == "revoked":
        revoke(key)
    else:
        key.monthly_budget = 0
        key.save()
    assert cause in reviewer.get(f"/admin/sotto_app/run/{run_id}/").text
    assert cause in approve(reviewer, run_id) and is_waiting()


def test_renames_break_no_waiting_run_and_no_key(sotto, new_client, upstream, tool, worker):
    own = Upstream.objects.create(name="own", base_url=upstream.url)
    Model.objects.create(name="chat").routes.create(upstream=own)
    client = new_client(allowed_models=["chat"], allowed_tools=["ref*"])
    run_id = client.chat(model="chat", server_tools=["refund"]).run_id
    for row in (own, Model.objects.get(), Tool.objects.get(name="refund")):
        row.name = "renamed"
        row.save()
    Tool.objects.create(name="refund", url=f"{tool.origin}/another")
    sotto.post(f"/api/runs/{run_id}/approve/", json={})
    reaches(run_id, "completed")
    assert [seen.path for seen in tool.seen] == ["/refund"]
    assert client.chat(model="renamed", server_tools=["renamed"]).status == 200


def test_nobody_approves_their_own_call_once_another_may(member, new_client):
    ann = member("Reviewer", "Approver")
    turn = {"model": "scripted", "tools": "refund", "messages": json.dumps([user("Refund it.")])}
    with pytest.warns(Warning, match="asynchronous iterators"):
        list(ann.post("/admin/playground/turn/", turn))
    run_id = Run.objects.get().id
    member("Approver")
    assert "someone else must approve" in approve(ann, run_id) and is_waiting()
    her_key = new_client(is_admin=True, owner=ann.user)
    assert her_key.post(f"/api/runs/{run_id}/approve/", json={}).status_code == 409
    User.objects.filter(username="Approver").update(is_active=False)
    assert "The call is approved" in approve(ann, run_id)


def test_a_call_of_ones_own_key_is_ones_own(member, new_client):
    ann, bob = member("Approver", name="ann"), member("Approver", name="bob")
    run_id = new_client(owner=ann.user).chat(server_tools=["refund"]).run_id
    assert "someone else must approve" in approve(ann, run_id) and is_waiting()
    assert "The call is approved" in approve(bob, run_id)
