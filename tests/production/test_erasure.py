"""Erased words are in none of the database's files, and an erasure troubles no other request."""

import itertools
import random
import re
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest
from django.contrib.admin.models import ADDITION, LogEntry
from django.core.management import call_command
from django.db import connection, connections
from django.db.backends.utils import CursorWrapper
from django.test import Client as Browser
from django.test.utils import CaptureQueriesContext

from sotto_app.models import Case, Evaluation, Rating, Run, SearchEntry, Setup, StoredStep
from sotto_app.services.access.keys import Caller
from sotto_app.services.evaluations.cases import save_run
from sotto_app.services.operations import retention
from sotto_app.services.platform import database
from sotto_app.services.review import indexing
from sotto_app.services.traces import batches
from tests.support.client import user
from tests.support.responses import respond, retrieve
from tests.support.runs import queue, reaches
from tests.support.tools import add_tool
from tests.support.upstream import Raw, Say, call

# The index stores a word without the letters that it shares with the word before it.
SECRET, TRACE = "zqxjkvquagg", "xjkvquagg"
COUNT = """import glob, sys
files = glob.glob(sys.argv[1] + "*")
print(sum(open(file, "rb").read().count(sys.argv[2].encode()) for file in files))"""


def is_stored():
    """Tell whether the secret is in SQLite's files, or in PostgreSQL's rows."""
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            tables = connection.introspection.table_names()
            return any(TRACE in str(cursor.execute(f"TABLE {t}").fetchall()) for t in tables)
    # In another process, since closing a file drops this process's locks on it.
    command = [sys.executable, "-c", COUNT, connection.settings_dict["NAME"], TRACE]
    return int(subprocess.check_output(command)) > 0


def forget(client, end_user="ann"):
    return client.post("/api/runs/forget/", json={"end_user": end_user}).raise_for_status().json()


def search(client, word):
    return [run["id"] for run in client.get(f"/api/runs/?search={word}").json()["results"]]


@pytest.fixture(autouse=True)
def echo(server, upstream):
    """The model repeats the last message, and no earlier test's secret is left in the files."""
    upstream.script = lambda body: Say(f"You said {body['messages'][-1]['content']}")
    if connection.vendor == "sqlite":
        connection.cursor().execute(
            "INSERT INTO sotto_app_search (sotto_app_search) VALUES ('delete-all')"
        )
    call_command("runs", "vacuum")


@pytest.fixture(params=["small", "large"])
def database_size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(retention, "MAX_VACUUM_BYTES", 0)


def test_an_erased_end_users_words_are_in_no_file(sotto, database_size, admin_user):
    others = []
    for number in range(3):
        theirs = sotto.chat(f"The {SECRET} {number}", user="ann").run_id
        others.insert(0, sotto.chat(f"An okapi {number}", user="bob").run_id)
        indexing.catch_up()
    sotto.post(f"/api/runs/{others[0]}/feedback/", json={"note": SECRET, "end_user": "ann"})
    LogEntry.objects.log_actions(admin_user.pk, [save_run(Run.objects.get(id=theirs))], ADDITION)
    assert is_stored()
    assert forget(sotto)["deleted"] == 3
    assert not is_stored()
    assert search(sotto, "okapi") == others


def test_erasing_leaves_no_copy_of_a_row_that_had_moved(sotto):
    """Rows that grow are moved between pages, which `secure_delete` does not clean up after."""
    chance, run_ids = random.Random(1), []
    for number in range(120):
        word, end_user = chance.choice([(SECRET, "ann"), ("okapi", "bob")])
        text = f"{word} " * chance.choice([2, 10, 30]) + str(number)
        run_ids.append(queue(sotto, text, end_user=end_user))
    for run_id in chance.sample(run_ids, 100):
        Run.objects.filter(id=run_id).update(status="failed", error="x" * chance.randrange(500))
    forget(sotto)
    assert not is_stored()


def test_erasing_reaches_the_words_of_runs_that_were_pruned(sotto):
    sotto.chat(SECRET, user="ann")
    indexing.catch_up()
    retention.prune(0)
    assert forget(sotto)["deleted"] == 0
    assert not is_stored()


def test_a_key_that_keeps_no_text_never_has_any_in_a_file(
    sotto, new_client, upstream, new_upstream, new_worker, settings, admin_client
):
    (tool := new_upstream()).script = Raw
    add_tool(sotto, tool, needs_approval=True)
    upstream.will(Say(tool_calls=[call("look", animal=SECRET)]), Say(f"A {SECRET}."))
    private = new_client(is_admin=True, keep_no_text=True)
    paused = respond(private, f"Asked of a {SECRET}", stop=SECRET * 2, server_tools=["look"]).run_id
    queued = respond(private, SECRET, instructions=SECRET, background=True)
    assert retrieve(private, queued.id).body["instructions"] == SECRET
    assert f"Asked of a {SECRET}" in admin_client.get(f"/admin/sotto_app/run/{paused}/").text
    sotto.post(f"/api/runs/{paused}/approve/", json={"note": SECRET}).raise_for_status()
    assert not is_stored()

    settings.SECRET_KEY_FALLBACKS, settings.SECRET_KEY = [settings.SECRET_KEY], "a new key"
    call_command("reencrypt")
    settings.SECRET_KEY_FALLBACKS = []
    new_worker()
    for run_id in (paused, queued.run_id):
        reaches(run_id, "completed")
    assert tool.bodies == [{"animal": SECRET}]
    assert all(SECRET in body["messages"][1]["content"] for body in upstream.bodies)
    assert not is_stored()
    assert not StoredStep.objects.exclude(sealed_body=None).exists()
    assert not Setup.objects.exclude(sealed_plan=None).exists()


def test_a_sealed_run_fails_if_its_key_is_lost(new_client, upstream, new_worker, settings):
    private = new_client(keep_no_text=True)
    run_id = queue(private)
    settings.SECRET_KEY = "another key"
    assert private.get(f"/api/runs/{run_id}/").status_code == 200
    new_worker()
    reaches(run_id, "failed")
    assert upstream.seen == []


def test_the_log_is_emptied_later_if_a_reader_is_in_the_way(sotto, monkeypatch):
    if connection.vendor != "sqlite":
        pytest.skip("PostgreSQL's log is its own.")
    monkeypatch.setattr(retention, "LOG_WAIT_SECONDS", 0)
    sotto.chat(SECRET, user="ann")
    with closing(sqlite3.connect(connection.settings_dict["NAME"])) as backup:
        backup.executescript("BEGIN; SELECT count(*) FROM sotto_app_run")
        forget(sotto)
        assert is_stored()
        assert sotto.chat().status == 200
    retention.delete_expired()
    assert not is_stored()


def test_the_index_survives_a_thousand_erasures(sotto, monkeypatch):
    kept = sotto.chat(" ".join(f"w{number * 7919}" for number in range(3000))).run_id
    indexing.catch_up()
    monkeypatch.setattr(database, "REST_SECONDS", 0)
    for _ in range(1100 if connection.vendor == "sqlite" else 0):
        connection.cursor().execute("INSERT INTO sotto_app_search (rowid, words) VALUES (0, 'x')")
        indexing.drop_forgotten_words()
    assert search(sotto, "w7919") == [kept]


@pytest.mark.parametrize("is_indexed", [False, True])
def test_deleting_a_response_removes_its_text_and_keeps_its_usage(
    sotto, stream, database_size, is_indexed, admin_client
):
    tools = [{"type": "function", "name": "own", "description": SECRET}]
    other = respond(sotto, "An okapi")
    got = respond(sotto, SECRET, instructions=SECRET, tools=tools, stream=stream)
    sotto.post(f"/api/runs/{got.run_id}/fork/", json={"position": 0}).raise_for_status()
    before = sotto.get(f"/api/runs/{got.run_id}/").json()
    if is_indexed:
        indexing.catch_up()
    sotto.sdk().responses.delete(got.id)
    indexing.catch_up()
    assert not is_stored()
    after = sotto.get(f"/api/runs/{got.run_id}/").json()
    assert (after["status"], after["usage"]) == ("completed", before["usage"])
    assert "deleted it" in admin_client.get(f"/admin/sotto_app/run/{got.run_id}/").text
    assert retrieve(sotto, other.id).text == other.text


def test_deleting_a_response_spares_those_that_share_its_rows(sotto):
    first, twin = respond(sotto, "One"), respond(sotto, "One")
    second = respond(sotto, "Two", previous_response_id=first.id)
    sotto.sdk().responses.delete(first.id)
    for kept, count in (twin, 1), (second, 3):
        assert retrieve(sotto, kept.id).text == kept.text
        assert len(sotto.sdk().responses.input_items.list(kept.id).data) == count


def test_a_deleted_response_is_not_given_again_for_its_idempotency_key(new_client, upstream):
    for client, fields in (new_client(), {}), (new_client(keep_no_text=True), {"background": True}):
        client.headers["Idempotency-Key"] = "once"
        client.sdk().responses.delete(respond(client, SECRET, **fields).id)
        assert respond(client, SECRET, **fields).status in (404, 410)
    assert len(upstream.seen) == 1


def test_a_run_is_not_pruned_while_erasure_needs_it_to_find_a_copy(sotto, new_client, worker):
    shop = new_client()
    forked, evaluated, _ = (shop.chat(f"{SECRET} {n}", user="ann").run_id for n in range(3))
    copy = forked
    for _ in range(2):
        copy = sotto.post(f"/api/runs/{copy}/fork/", json={"position": 0}).json()["id"]
        reaches(copy, "completed")
    Rating.objects.create(run_id=copy, score=5)
    case = {"messages": [{"role": "user", "content": SECRET}], "source_run_id": evaluated}
    Evaluation.objects.create(
        name="Of a deleted case", status="completed", cases=[case], variants=[]
    )
    assert not Case.objects.exists()
    assert (retention.prune(0, dry_run=True), retention.prune(0)) == (1, 1)
    forget(shop)
    assert not is_stored()


def test_large_runs_are_indexed_and_erased_in_transactions_of_their_own(sotto, monkeypatch):
    def count_transactions(work, table):
        with CaptureQueriesContext(connection) as queries:
            work()
        return sum(query["sql"].startswith(f'DELETE FROM "sotto_app_{table}"') for query in queries)

    monkeypatch.setattr(batches, "MAX_TRANSACTION_BYTES", 30_000)
    for size in (10, 10, 10, 20_000, 20_000, 20_000):
        sotto.chat("x" * size, user="ann")
    assert count_transactions(indexing.catch_up, "unindexedrun") == 4
    assert SearchEntry.objects.count() == 6
    assert count_transactions(lambda: retention.erase_end_user("ann", Caller()), "run") == 4
    assert not Run.objects.exists()


def test_runs_that_begin_alike_are_each_found_and_are_erased_together(sotto, monkeypatch):
    monkeypatch.setattr(batches, "MAX_TRANSACTION_BYTES", 40_000)
    examples = [user(f"{SECRET} {'x ' * 10_000}"), {"role": "assistant", "content": "Noted."}]
    ids = [sotto.chat([*examples, user(word)], user="ann").run_id for word in ("pear", "fig")]
    assert len(list(batches.split_by_size(list(Run.objects.values_list("id", flat=True))))) == 1
    assert search(sotto, SECRET) == ids[::-1]
    assert search(sotto, f"{SECRET} pear") == search(sotto, f'"{SECRET} x" pear') == ids[:1]
    # This run ends at a shared message, after the others have been indexed past it.
    sotto.chat(examples[:1], user="ann")
    forget(sotto)
    assert not is_stored()


REQUESTS = {
    "GET /v1/responses/{id}": None,
    "GET /v1/responses/{id}/input_items": None,
    "DELETE /v1/responses/{id}": None,
    "POST /v1/responses continued": {"input": "And?", "previous_response_id": "{id}"},
    "POST /v1/responses repeated": {"input": "Hello", "instructions": "Be brief.", "user": "ann"},
    "GET /api/runs/": None,
    "GET /api/runs/{run}/": None,
    "POST /api/runs/{run}/feedback/": {"score": 5},
    "POST /api/runs/{run}/fork/": {"position": 0},
    "POST /api/runs/{run}/cancel/": None,
    "POST /api/runs/forget/": {"end_user": "ann"},
    "GET /admin/sotto_app/run/": None,
    "GET /admin/sotto_app/run/export/?format=jsonl": None,
    "GET /admin/sotto_app/run/{run}/": None,
    "GET /admin/sotto_app/run/{run}/messages/": None,
    "GET /admin/sotto_app/run/{run}/steps/0/request/": None,
    "GET /admin/sotto_app/run/{run}/fork/": None,
    "GET /admin/sotto_app/run/{run}/compare/?with={run}": None,
    "POST /admin/sotto_app/run/{run}/rate/": {"score": 5},
}


@pytest.mark.parametrize("line", REQUESTS)
def test_a_request_does_not_fail_wherever_an_erasure_cuts_in(sotto, admin_user, monkeypatch, line):
    """The request is sent again and again, and its run is deleted before each query in turn."""
    execute, countdown = CursorWrapper._execute, [0]

    def delete_run():
        retention.delete_runs(Run.objects.filter(end_user="ann"))
        connections.close_all()

    def execute_after_erasure(cursor, sql, *others):
        is_about_run = re.search(r"sotto_app_(run|step|message|setup|reply|rating)\b", sql)
        may_cut_in = sql == "BEGIN IMMEDIATE" or (is_about_run and not cursor.db.in_atomic_block)
        if may_cut_in and 'lease_expires_at" <' not in sql and countdown[0]:
            countdown[0] -= 1
            if not countdown[0]:
                (eraser := threading.Thread(target=delete_run)).start()
                eraser.join()
        return execute(cursor, sql, *others)

    monkeypatch.setattr(CursorWrapper, "_execute", execute_after_erasure)
    (browser := Browser()).force_login(admin_user)
    sotto.cookies = {cookie.key: cookie.value for cookie in browser.cookies.values()}
    for place in itertools.count(1):
        sotto.headers["Idempotency-Key"] = str(place)
        got = respond(sotto, **REQUESTS["POST /v1/responses repeated"])
        if "repeated" not in line:
            del sotto.headers["Idempotency-Key"]
        method, path, *_ = line.format(id=got.id, run=got.run_id).split()
        body = {k: got.id if v == "{id}" else v for k, v in (REQUESTS[line] or {}).items()}
        body |= {"model": "scripted"} if path == "/v1/responses" else {}
        countdown[0] = place
        if line.startswith("POST /admin/"):
            reply = browser.post(path, body)
        else:
            reply = sotto.request(method, path, json=body or None)
        was_uncut, countdown[0] = countdown[0], 0
        assert reply.status_code < (400 if was_uncut else 500), place
        if was_uncut:
            break
        assert not Run.objects.filter(origin="fork").exists() or reply.status_code == 201
    assert place > 1
