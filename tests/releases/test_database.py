"""What a release stored opens whole, and the work that it left unfinished goes on.

These tests use only HTTP and commands. Never edit a recording to make one of them pass.
"""

import gzip
import html
import json
import re
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import openai
import pytest
from django.core.management import call_command

from sotto_app import __version__
from tests.releases import database
from tests.releases.checkout import HERE
from tests.releases.database import ANSWER
from tests.support.browser import post_sign_in
from tests.support.client import Client
from tests.support.environment import eventually
from tests.support.upstream import Upstream

RECORDINGS = sorted(
    f"{file.parent.name}-{file.name.partition('.')[0]}" for file in HERE.glob("*/*.json.gz")
)


def test_the_migrations_match_the_models(db):
    call_command("makemigrations", "--check", "--dry-run")


@pytest.fixture(scope="module", params=RECORDINGS)
def opened(request, tmp_path_factory):
    """Serve a recorded database, and read all of it before any test can change it."""
    version, vendor = request.param.split("-")
    postgres = request.getfixturevalue("postgres") if vendor == "postgresql" else None
    upstream = Upstream()
    request.addfinalizer(upstream.stop)
    database.script_upstream(upstream)
    recorded = database.read_file(version, f"{vendor}.json").decode()
    known = json.loads(recorded.replace(database.ORIGIN, upstream.origin))
    with closing(database.make_site(tmp_path_factory.mktemp(vendor), upstream)) as site:
        database.load_database(version, site, upstream.origin, postgres)
        empty_tables = database.list_empty_tables(site)
        server = database.serve_recovered(site)
        clients = {name: Client(server.url, key["key"]) for name, key in known["keys"].items()}
        clients["admin"] = server.client
        yield SimpleNamespace(
            version=version,
            empty_tables=empty_tables,
            site=site,
            upstream=upstream,
            known=known,
            clients=clients,
            admin=server.client,
            counters=database.read_counters(server.client),
            replies=[database.read_reply(clients, each) for each in known["requests"]],
            exports={name: database.export_runs(site, name) for name in known["exports"]},
            model_calls=[body for body in upstream.bodies if "messages" in body],
        )
        for client in clients.values():
            client.close()


def test_every_table_has_a_row(opened):
    assert opened.empty_tables == []


def test_this_version_is_recorded_on_both_databases():
    assert {f"{__version__}-sqlite", f"{__version__}-postgresql"} <= set(RECORDINGS)


@pytest.mark.parametrize("file", sorted(HERE.glob("*/*.gz")), ids=lambda file: file.name)
def test_a_recording_holds_no_path_of_the_machine_that_made_it(file):
    paths = rb"/(?:tmp|home|root|Users|var/folders)/[\w./-]*"
    assert re.findall(paths, gzip.decompress(file.read_bytes())) == []


def list_losses(then, now, where):
    """Describe each value that the release gave and that is now missing or different."""
    if isinstance(then, dict) and isinstance(now, dict):
        for name, value in then.items():
            if name == "allowed_tools" and value == [] and where.startswith("0.1.0"):
                value = ["*"]  # An empty list granted all tools, and the key still has them.
            if name == "message" and where.endswith(".body .error") and now.get(name):
                continue  # Programs read an error's status, type and code. Its wording may change.
            if name == "spent_this_month" and now.get(name, -1) >= value:
                continue  # The model calls that were lost in the recorded crash are charged too.
            yield from list_losses(value, now.get(name, "(missing)"), f"{where} .{name}")
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for index, pair in enumerate(zip(then, now, strict=True)):
            yield from list_losses(*pair, f"{where} [{index}]")
    elif then != now:
        yield f"{where}: was {then!r:.300}, is {now!r:.300}"


def test_every_reply_holds_what_the_release_gave(opened):
    losses = []
    for request, reply in zip(opened.known["requests"], opened.replies, strict=True):
        where = f"{opened.version} {request['path']} {request.get('content', '')[:120]}"
        losses += list_losses(request["reply"], reply, where)
    assert not losses, "\n".join(losses[:30])
    assert opened.model_calls == []


def test_exports_hold_what_the_release_gave(opened):
    losses = list(list_losses(opened.known["exports"], opened.exports, "export"))
    if opened.version != "0.1.0":
        assert not losses, "\n".join(losses[:30])
        return
    # 0.1.0 exported one approved call with the model's arguments, not those that it ran with.
    corrected = """.tool_calls [0] .function .arguments: was '{}', is '{"amount": 9}'"""
    assert [loss.endswith(corrected) for loss in losses] == [True], "\n".join(losses[:30])


def test_counters_go_on_from_their_values(opened):
    counters = opened.known["counters"]
    assert [name for name in counters if opened.counters.get(name, -1) < counters[name]] == []


def test_every_admin_page_opens_and_shows_what_was_stored(opened):
    post_sign_in(opened.admin)
    waiting, pages, opened_alike = ["/admin/"], {}, Counter()
    for run in opened.admin.get("/api/runs/", params={"page_size": 500}).json()["results"]:
        if "improvement" not in run["metadata"]:  # Those are many, and alike.
            waiting.append(f"/admin/sotto_app/run/{run['id']}/")
    while waiting:
        path = waiting.pop()
        if path in pages or re.search("logout|password|/(add|delete|export|fork)/", path):
            continue
        if alike := re.search(r"/(neighbour/\w+|compare|skill/try)/", path):
            opened_alike[alike[1]] += 1
            if opened_alike[alike[1]] > 10:  # Every run links to these, and a few are enough.
                continue
        pages[path] = opened.admin.get(path)
        waiting += re.findall(
            r'href="(/admin/[^"?#]*(?:\?(?:path|name)=[^"&]*)?)', pages[path].text
        )
    assert {p: page.status_code for p, page in pages.items() if page.status_code >= 400} == {}
    shown = html.unescape("".join(page.text for page in pages.values()))
    shown = re.sub("</?(ins|del)>", "", shown)
    stored = ["Be brief.", "Be a draft.", "retired", "Thirty days.", "Too curt."]
    stored += ["Saved runs", "Answer slowly.", "cases.csv", "math_add", "/memory"]
    stored += ["2/4"]  # Two cases passed, one failed, and one had an error.
    stored += opened.known.get("shown", [])
    assert [text for text in stored if text not in shown] == []


def test_stored_conversations_are_listed_as_sessions(opened):
    post_sign_in(opened.admin)
    runs = opened.admin.get("/api/runs/", params={"page_size": 500}).json()["results"]
    sessions = {run["id"]: run["session"] or run["conversation"] for run in runs}
    lengths = Counter(sessions.values())
    page = opened.admin.get("/admin/sessions/").text
    listed = re.findall(r'([0-9a-f-]{36})/" data-row', page)
    assert listed
    assert {sessions[id] for id in listed} == {id for id in lengths if lengths[id] > 1}


def test_a_member_of_staff_keeps_their_password_and_group(opened):
    with Client(opened.admin.url, "none") as browser:
        assert post_sign_in(browser, "reviewer", database.STAFF_PASSWORD).status_code == 302
        assert browser.get("/admin/sotto_app/run/").status_code == 200
        assert browser.get("/admin/auth/user/").status_code == 403
        paused = browser.get(f"/admin/sotto_app/run/{opened.known['unfinished']['paused']}/")
        assert 'value="approve">' in paused.text  # A reviewer could approve, and still can.


@pytest.mark.parametrize("key", ["shop", "private"])
def test_a_conversation_gets_its_reasoning_and_tool_round_back(opened, key):
    turn = opened.known["conversations"][key]
    answer = opened.clients[key].chat(turn["messages"], model="support", **turn["fields"])
    sent = opened.upstream.seen[-1]
    assert answer.content == ANSWER
    assert sent.headers["Authorization"] == "Bearer an-upstream-secret"
    assert all(text in sent.raw.decode() for text in ("I need look.", "I need ask.", "on Monday"))
    assert opened.admin.get(f"/api/runs/{answer.run_id}/").json()["conversation"] == turn["run"]


def test_a_response_is_continued(opened):
    reply = (
        opened.clients["shop"]
        .sdk()
        .responses.create(
            model="support", input="And now?", previous_response_id=opened.known["response"]
        )
    )
    assert reply.output_text == ANSWER
    assert all(text in opened.upstream.seen[-1].raw.decode() for text in ("Hello.", "on Monday"))


def test_an_old_version_and_a_draft_of_a_skill_can_be_named(opened):
    for version, text in [(1, "Be brief."), (3, "Be a draft.")]:
        assert opened.admin.chat(skills=[f"orders@{version}"]).content == ANSWER
        assert text in opened.upstream.seen[-1].raw.decode()


def test_unfinished_work_goes_on(opened):
    admin, known, runs = opened.admin, opened.known, opened.known["unfinished"]

    def read_run(name):
        return admin.get(f"/api/runs/{runs[name]}/").json()

    def list_calls(path):
        return [seen for seen in opened.upstream.seen if seen.path == path]

    for name in ("paused", "paused_private", "paused_chat"):
        assert read_run(name)["status"] == "awaiting_approval"
        admin.post(f"/api/runs/{runs[name]}/approve/", json={}).raise_for_status()
    finished = known["conversations"]["shop"]["run"]
    runs["new_fork"] = admin.post(f"/api/runs/{finished}/fork/", json={"position": 4}).json()["id"]
    opened.site.start("worker")
    ended = ("completed", "failed", "cancelled")
    eventually(lambda: all(read_run(name)["status"] in ended for name in runs), 120)

    statuses = {name: read_run(name)["status"] for name in runs}
    assert statuses == dict.fromkeys(runs, "completed") | {"foreground": "failed"}
    for name in set(runs) - {"foreground", "paused_private", "new_fork"}:
        assert [s["text"] for s in read_run(name)["steps"] if s["type"] == "answer"] == [ANSWER]
    assert "Pay me" not in json.dumps(read_run("paused_private"))
    assert len(list_calls("/tools/refund")) == 3
    assert [seen.headers["X-Key"] for seen in list_calls("/tools/look")] == ["a-tool-secret"]
    (repeated,) = list_calls("/tools/slow_safe")
    assert repeated.headers["Idempotency-Key"] == known["tool_idempotency_key"]
    assert list_calls("/tools/slow_unsafe") == []
    assert "outcome unknown" in json.dumps(read_run("in_unsafe_tool"))

    hook = eventually(lambda: list_calls("/hooks/flaky"), 60)[0]
    secret = known["keys"]["flaky"]["webhook_secret"]
    event = openai.OpenAI(api_key="none").webhooks.unwrap(hook.raw, hook.headers, secret=secret)
    assert event.data.run_id == known["undelivered"]

    post_sign_in(admin)
    for number in (2, 3):  # One evaluation was half done, and one queued.
        page = f"/admin/sotto_app/evaluation/{number}/change/"
        eventually(lambda page=page: "2/2" in admin.get(page).text, 90)

    if opened.version == "0.1.0":
        return  # It had no judges, improvements or alerts.
    unscored = f"/api/runs/{known['unscored']}/"
    eventually(lambda: [s["score"] for s in admin.get(unscored).json()["judge_scores"]] == [2], 60)
    eventually(lambda: database.RULE in admin.get(known["queued_improvement"]).text, 90)
    eventually(lambda: any(known["alert"] in c.raw.decode() for c in list_calls("/hooks/alerts")))


def test_every_secret_can_be_encrypted_again(opened):
    ran = opened.site.run("reencrypt")
    assert ran.returncode == 0, ran.stderr
