"""A restored run asks before an unsafe tool, which it may have called after the backup."""

import shutil
import sqlite3
from contextlib import closing

import pytest
from django.core.management import call_command
from django.db import connection

from sotto_app.models import Run
from tests.production.test_backups import follow
from tests.support.environment import eventually, missing
from tests.support.runs import queue, reaches, steps
from tests.support.tools import add_tool, results
from tests.support.upstream import Raw, Say, call


@pytest.fixture
def tool(new_upstream):
    (server := new_upstream()).will(Raw(b"done"))
    return server


def look_then_charge(body):
    names = ["look", "charge"][len(results(body)) :]
    return Say(tool_calls=[call(names[0])]) if names else Say("Done.")


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_a_run_asks_after_the_documented_restore_but_not_after_a_restart(
    site, upstream, tool, request, database
):
    def finish():
        server = site.serve()

        def read_status():
            status = server.client.get(f"/api/runs/{run_id}/").json()["status"]
            return status not in ("queued", "running") and status

        status = eventually(read_status, 60)
        server.kill()
        return status, [seen.path.rpartition("/")[2] for seen in tool.seen]

    shutil.which("sqlite3") or missing("sqlite3")
    site.variables |= {"SOTTO_DATA_DIR": site.folder / ".sotto", "UPSTREAM_BASE_URL": upstream.url}
    back_up, restore = '".backup', '".restore'
    if database == "postgres":
        site.variables["DATABASE_URL"] = request.getfixturevalue("postgres").new_database()
        back_up, restore = "pg_dump", "pg_restore"
    upstream.script, first = look_then_charge, site.serve("--no-worker")
    add_tool(first.client, tool, "look", retry_safe=True)
    add_tool(first.client, tool, "charge")
    body = {"model": "m", "input": "Go.", "background": True, "server_tools": ["look", "charge"]}
    run_id = first.client.post("/v1/responses", json=body).headers["X-Sotto-Run-Id"]
    follow(site, back_up)
    first.kill()
    assert finish() == ("completed", ["look", "charge"])

    if database == "postgres":
        site.variables["DATABASE_URL"] = request.getfixturevalue("postgres").new_database()
    follow(site, restore)
    assert finish() == ("awaiting_approval", ["look", "charge", "look"])


def count_restores():
    """Do as each start does, and count the restores that the only run has been told of."""
    call_command("migrate", verbosity=0)
    return sum(notice.kind == "restored" for notice in steps(Run.objects.get().id, "notice"))


def test_sqlite_notices_a_restore_from_since_the_last_start(sotto, tmp_path):
    if connection.vendor != "sqlite":
        pytest.skip("This is about SQLite's files.")
    queue(sotto)
    assert count_restores() == 0
    call_command("runs", "vacuum")
    assert count_restores() == 0
    with (
        closing(sqlite3.connect(connection.settings_dict["NAME"])) as live,
        closing(sqlite3.connect(tmp_path / "backup")) as backup,
    ):
        live.backup(backup)
        backup.backup(live)
    assert (count_restores(), count_restores()) == (1, 1)


def test_an_approval_from_before_the_backup_is_asked_for_again(sotto, upstream, tool, new_worker):
    add_tool(sotto, tool, "charge", needs_approval=True)
    upstream.will(Say(tool_calls=[call("charge")]), Say("Done."))
    run_id, first = queue(sotto, server_tools=["charge"]), new_worker()
    reaches(run_id, "awaiting_approval")
    first.stop()
    sotto.post(f"/api/runs/{run_id}/approve/").raise_for_status()
    call_command("runs", "restored")
    new_worker()
    reaches(run_id, "awaiting_approval")
    assert tool.seen == []
    sotto.post(f"/api/runs/{run_id}/approve/").raise_for_status()
    reaches(run_id, "completed")
    assert len(tool.seen) == 1
