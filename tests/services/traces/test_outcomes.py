"""A completed run stores its outcome, and a migration gives one to each run of 0.1.0."""

import sys

import pytest
from django.apps import apps
from django.db import connection
from django.db.migrations.loader import MigrationLoader

from sotto_app.core import outcome
from sotto_app.models import Run
from tests.support.responses import respond, retrieve
from tests.support.tools import add_tool
from tests.support.upstream import Raw, Say, call

OWN_TOOL = {"type": "function", "function": {"name": "own"}}
LOOK = Say("Looking.", tool_calls=[call("look")])


@pytest.fixture
def with_look(sotto, new_upstream):
    tool = new_upstream()
    tool.will(Raw(b"Sunny."))
    add_tool(sotto, tool)


def test_a_reply_stays_as_it_was_given_when_the_rules_change(
    sotto, upstream, with_look, monkeypatch
):
    upstream.will(LOOK, Say(""))
    given = respond(sotto, "Q", server_tools=["look"], max_tool_calls=1)
    assert given.text == outcome.NO_ANSWER
    monkeypatch.setattr(outcome, "NO_ANSWER", "Other words.")
    assert retrieve(sotto, given.id).output == given.output


def test_the_migration_works_out_each_outcome_and_resumes(
    sotto, new_client, upstream, with_look, monkeypatch
):
    look = {"server_tools": ["look"]}
    for client in (sotto, new_client(is_admin=True, keep_no_text=True)):
        for replies, fields in [
            ([Say("<thinking>Hm.</thinking>Four.")], {}),
            ([Say("One."), Say("Two.")], {"n": 2}),
            ([LOOK, Say("Sunny.")], look | {"stream": True}),
            ([LOOK, Say("")], look | {"thinking": {"max_tool_iterations": 1}}),
            ([Say(tool_calls=[call("look"), call("own")])], look | {"tools": [OWN_TOOL]}),
            ([LOOK, Say("A"), Say("B")], look | {"thinking": {"samples": 3}}),
            ([Say("A"), Say("B"), Say("2")], {"thinking": {"samples": 2}}),
            ([Say("So it goes")], {"thinking": {"mode": "staged"}, "max_completion_tokens": 1}),
        ]:
            upstream.will(*replies)
            assert client.chat(**fields).status == 200
    stored = list(Run.objects.values_list("plan", "outcome"))
    assert all(outcome for _, outcome in stored)
    for run in Run.objects.all():
        del run.plan["version"]
        Run.objects.filter(id=run.id).update(plan=run.plan, outcome=None)

    (upgrade,) = (
        operation.code
        for migration in MigrationLoader(connection).disk_migrations.values()
        for operation in migration.operations
        if hasattr(operation, "code") and getattr(operation.code, "__name__", "") == "upgrade_runs"
    )
    monkeypatch.setattr(sys.modules[upgrade.__module__], "BATCH", 5)
    newest = Run.objects.first()
    Run.objects.filter(id=newest.id).update(plan={})
    with pytest.raises(KeyError):
        upgrade(apps, None)
    assert Run.objects.exclude(outcome=None).count() == 15
    newest.save()
    upgrade(apps, None)
    assert list(Run.objects.values_list("plan", "outcome")) == stored
