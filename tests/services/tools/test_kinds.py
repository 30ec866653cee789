"""A new tool kind is one module, such as the top of this file, and one entry in TOOL_KINDS."""

import re

import pytest
from django.core.management import call_command

from sotto_app.core.plan import ToolSpec
from sotto_app.models import Tool
from sotto_app.services.tools.registration import check_tools, register_declared
from sotto_app.services.tools.registry import TOOL_KINDS
from sotto_app.tools.python import PythonTool
from sotto_app.tools.tool import ToolKind, ToolListing
from tests.support.docs import example
from tests.support.tools import offered, results
from tests.support.upstream import Say, call

SHOUT = ToolSpec("shout", "Shout.", {"type": "object", "properties": {"text": {"type": "string"}}})


class ShoutKind(ToolKind):
    label = "Shouting"

    def __init__(self):
        self.specs = {"shout": SHOUT}

    def list_tools(self, policy):
        return [ToolListing(self.specs)]

    def bind(self, spec, context):
        return PythonTool(spec, lambda text: f"{text.upper()} in {context.run_id}")

    def build_health_checks(self, policy):
        async def check():
            return "It is loud."

        return {"Shouting": check()}


@pytest.fixture
def kind(sotto, monkeypatch):
    monkeypatch.setitem(TOOL_KINDS, "shout", ShoutKind())
    register_declared()
    return TOOL_KINDS["shout"]


def test_a_new_kind_is_offered_and_called_in_a_run(kind, sotto, upstream):
    upstream.will(Say(tool_calls=[call("shout", text="hello")]), Say("Done."))
    reply = sotto.chat(server_tools=["shout"])
    assert offered(upstream.bodies[0]) == ["shout"]
    assert results(upstream.bodies[1]) == [f"HELLO in {reply.run_id}"]


def test_a_new_kind_obeys_the_limit_on_results(kind, sotto, upstream, configure):
    configure(SOTTO_MAX_TOOL_RESULT_BYTES=100)
    upstream.will(Say(tool_calls=[call("shout", text="a" * 200)]), Say("Done."))
    sotto.chat(server_tools=["shout"])
    assert "over the limit of 100 bytes" in results(upstream.bodies[1])[0]


def test_a_new_kind_is_in_the_admin_the_api_and_the_health_checks(
    kind, sotto, service, admin_client
):
    page = admin_client.get("/admin/sotto_app/tool/?kind__exact=shout")
    assert [tool.name for tool in page.context["cl"].result_list] == ["shout"]
    assert "Shouting" in page.text
    assert sotto.get("/api/tools/shout/").json()["kind"] == "shout"
    assert ("Shouting", "It is loud.") in [(check.subject, check.detail) for check in check_tools()]


def test_a_new_kind_needs_no_migration(kind):
    Tool.objects.get(kind="shout").clean_fields(exclude=["url", "server"])
    call_command("makemigrations", "--check", "--dry-run")


def test_a_tool_that_its_kind_stops_listing_is_refused(kind, sotto):
    kind.specs = {}
    register_declared()
    assert "no longer defines it" in sotto.chat(server_tools=["shout"]).error["message"]


def test_a_tool_of_an_unknown_kind_is_refused_and_still_listed(sotto, admin_client):
    tool = Tool.objects.create(name="shout", kind="gone")
    assert "no tool kind 'gone'" in sotto.chat(server_tools=["shout"]).error["message"]
    assert "shout" in admin_client.get("/admin/sotto_app/tool/").text
    tried = admin_client.post(f"/admin/sotto_app/tool/{tool.pk}/try/", {"arguments": "{}"})
    assert "no tool kind 'gone'" in tried.context["result"]["text"]


def test_the_manuals_kind_answers_a_call(sotto, upstream, monkeypatch):
    module = {}
    exec(example("extending.md", "class ClockKind"), module)
    monkeypatch.setitem(TOOL_KINDS, "clock", module["ClockKind"]())
    register_declared()
    upstream.will(Say(tool_calls=[call("today")]), Say("Done."))
    sotto.chat(server_tools=["today"])
    assert re.fullmatch(r"\d{4}-\d\d-\d\d", results(upstream.bodies[1])[0])
