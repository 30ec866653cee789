"""Loading a release's recorded database, and reading what an installation says of its data.

A release's folder has a SQLite file, a PostgreSQL dump, and a JSON file for each. The JSON holds
the keys and ids that a test needs, and what the release replied when it served that database.
"""

import gzip
import io
import json
import re
import sqlite3
import zipfile
from contextlib import closing
from datetime import UTC, datetime

import psycopg

from tests.releases.checkout import HERE, Checkout
from tests.support.claude import Claude, text, think
from tests.support.environment import eventually
from tests.support.upstream import Raw, Say, call, refuse

SECRET_KEY = "the-key-of-the-recorded-databases-which-guards-nothing"
STAFF_PASSWORD = "a-recorded-password-5208"
ORIGIN = "http://scripted.invalid"  # A recording has this in place of the scripted server's origin.
ANSWER = "It has shipped."
RULE = "State the 30-day limit."
PYTHON_TOOL = '''def price(item: str = "teapot") -> dict:
    """The price of an item."""
    return {"item": item, "euros": 3}
'''
TOOL_ARGUMENTS = {"run_skill_script": {"skill": "returns", "script": "label.sh"}}
# These make a recording as good as minutes old, whatever today's date is. They run on the
# release's own tables, before any migration.
PAST, FUTURE = "'2020-01-01 00:00:00'", "'2999-01-01 00:00:00'"
EXPIRE_LEASE = f"lease_expires_at = {PAST} WHERE lease_expires_at IS NOT NULL"
SET_TIMES = {
    "run": EXPIRE_LEASE,
    "evaluation": EXPIRE_LEASE,
    "improvement": EXPIRE_LEASE,
    "judgescore": EXPIRE_LEASE,
    "worker": f"alive_until = {PAST}",
    "reservation": f"expires_at = {PAST}",
    "webhookdelivery": f"due_at = {PAST} WHERE due_at IS NOT NULL",
    "alert": f"due_at = {PAST} WHERE due_at IS NOT NULL",
    "replay": f"expires_at = {FUTURE}",
    "keyusage": "month = '{month}'",
    "teamusage": "month = '{month}'",
    "adminusage": "month = '{month}'",
    "judgeusage": "month = '{month}'",
}


def script_upstream(upstream, hold=None):
    """Script a model, its tools and a webhook. With `hold`, whatever is "slow" waits for it.

    The model calls the tools that the last user message lists in brackets, one in each turn.
    """

    def reply(body):
        path = upstream.seen[-1].path
        if path.endswith("/embeddings"):
            texts = enumerate(body["input"])
            rows = [{"index": i, "embedding": [len(t), sum(t.encode()) % 97, 1]} for i, t in texts]
            return Raw({"data": rows})
        if path.startswith("/tools/"):
            return Raw(b"Left Troms\xc3\xb8 on Monday \0", hold=hold if "slow" in path else None)
        if path in ("/hooks/flaky", "/hooks/alerts") and hold:
            return Raw({}, status=500)
        if path.startswith("/down/"):
            return refuse("Out of order.", 503)
        if "messages" not in body:
            return Raw({})
        if path.startswith("/claude/"):
            return Claude(think("Now I know."), text(ANSWER)).wire(body)
        if body["model"] in ("clerk", "grader"):
            return _reply_about_refunds(body)
        return _reply_as_model(body, hold)

    upstream.script = reply


def _reply_as_model(body, hold):
    messages = body["messages"]
    last = max(i for i, message in enumerate(messages) if message["role"] == "user")
    asked = json.dumps(messages[last]["content"])
    tools = re.findall(r"\[(\w+)\]", asked)
    done = sum(message["role"] == "tool" for message in messages[last:])
    if "impossible" in asked:
        return refuse("That cannot be done.")
    if "PASS" in json.dumps(messages):
        return Say("PASS")
    if body.get("tools") and done < len(tools):
        arguments = TOOL_ARGUMENTS.get(tools[done], {})
        calls = [call(tools[done], f"call_{last}_{done}", **arguments)]
        return Say(reasoning_content=f"I need {tools[done]}.", tool_calls=calls)
    if "slowly" not in asked:
        hold = None
    if body["model"] == "scripted":
        return Say(f"<thinking>Now I know.</thinking>{ANSWER}", hold=hold)
    return Say(ANSWER, reasoning_content="Now I know.", hold=hold)


def _reply_about_refunds(body):
    """Answer well only under RULE. As the grader, score an answer or propose that rule."""
    sent = json.dumps(body["messages"])
    wanted = body.get("response_format", {}).get("json_schema", {}).get("name")
    if body["model"] == "clerk":
        return Say("Yes, within a month." if RULE in sent else "Yes.")
    if wanted == "causes":
        return Say(json.dumps({"causes": [{"cause": "No limit is given.", "cases": [1]}]}))
    if wanted == "edit":
        return Say(json.dumps({"reason": "Users need the limit.", "rule": RULE, "replaces": ""}))
    if "Score: N" in sent:
        return Say("It gives no date.\nScore: 2")
    return Say("PASS" if "within a month" in sent else "FAIL")


def make_site(folder, upstream):
    """Return an installation with the settings under which the databases were recorded."""
    (folder / "shop.py").write_text(PYTHON_TOOL)
    variables = {
        "UPSTREAM_BASE_URL": upstream.url,
        "SOTTO_PYTHON_TOOLS": "shop.price",
        "SOTTO_ALLOWED_NETWORKS": "127.0.0.1",
        "SOTTO_ALERT_WEBHOOK_URL": f"{upstream.origin}/hooks/alerts",
    }
    return Checkout().make_site(folder, SECRET_KEY=SECRET_KEY, **variables)


def replace_in_sqlite(database, old, new):
    """Replace a text in every column of every table."""
    columns = database.execute(
        "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c"
        " WHERE t.type = 'table' AND t.name NOT GLOB 'sotto_app_search*'"
    )
    for table, column in columns.fetchall():
        database.execute(
            f'UPDATE {table} SET "{column}" = replace("{column}", :old, :new)'
            f""" WHERE typeof("{column}") = 'text' AND instr("{column}", :old)""",
            {"old": old, "new": new},
        )
    database.commit()


def read_file(version, name):
    return gzip.decompress((HERE / version / f"{name}.gz").read_bytes())


def load_database(version, site, origin, postgres=None):
    """Give a site the release's database, in which every URL leads to `origin`."""
    if postgres:
        dump = read_file(version, "postgresql.sql").decode().replace(ORIGIN, origin)
        site.variables["DATABASE_URL"] = postgres.new_database()
        with psycopg.connect(site.variables["DATABASE_URL"]) as database:
            database.execute(f"{dump}\nSET search_path = public;")
            _make_recent(database)
        return
    file = site.folder / "data/sotto.sqlite3"
    file.parent.mkdir()
    file.write_bytes(read_file(version, "sqlite.db"))
    with closing(sqlite3.connect(file)) as database:
        replace_in_sqlite(database, ORIGIN, origin)
        _make_recent(database)


def _make_recent(database):
    month, tables = datetime.now(UTC).date().replace(day=1), list_tables(database)
    for name, change in SET_TIMES.items():
        if f"sotto_app_{name}" in tables:
            database.execute(f"UPDATE sotto_app_{name} SET {change.format(month=month)}")
    # Otherwise Sotto takes the copy for a restored backup, and its runs ask for approval again.
    database.execute("DELETE FROM sotto_app_revision WHERE topic = 'identity'")
    database.commit()


def list_tables(database):
    """Return the names of Sotto's tables, given a connection to SQLite or PostgreSQL."""
    query = "SELECT tablename FROM pg_tables"
    if isinstance(database, sqlite3.Connection):
        query = "SELECT name FROM pragma_table_list WHERE type = 'table'"  # Not the search index.
    return [name for (name,) in database.execute(query) if name.startswith("sotto_app_")]


def list_empty_tables(site):
    """Return the names of Sotto's tables that have no row in a site's database."""
    if url := site.variables.get("DATABASE_URL"):
        database = psycopg.connect(url)
    else:
        database = sqlite3.connect(site.folder / "data/sotto.sqlite3")
    with closing(database):
        tables = list_tables(database)
        return [name for name in tables if not database.execute(f"SELECT 1 FROM {name}").fetchone()]


def serve_recovered(site):
    """Serve with no worker, and wait until the runs of the recorded crash have been charged."""
    server = site.serve("--no-worker")
    eventually(lambda: not server.client.get("/api/runs/?status=running").json()["results"], 60)
    return server


def read_reply(clients, request):
    """Send a request with the key that it names, and return the status and the parsed body."""
    method = "POST" if "content" in request else "GET"
    options = {name: request[name] for name in ("content", "headers") if name in request}
    reply = clients[request["key"]].request(method, request["path"], **options)
    return {"status": reply.status_code, "body": _parse_body(reply)}


def _parse_body(reply):
    kind = reply.headers["content-type"]
    if "event-stream" in kind:
        lines = reply.content.split(b"\n")
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    if "zip" in kind:
        with zipfile.ZipFile(io.BytesIO(reply.content)) as archive:
            return {name: archive.read(name).decode("latin-1") for name in archive.namelist()}
    if "json" in kind:
        return reply.json()
    return reply.text


def export_runs(site, format):
    """Return the lines that `sotto runs export` writes for the completed runs."""
    ran = site.run("runs", "export", "--format", format, "--status", "completed")
    assert ran.returncode == 0, ran.stderr
    return [json.loads(line) for line in ran.stdout.split("\n") if line]


def read_counters(admin):
    """Return the value of each series of the counters in /metrics."""
    lines = admin.get("/metrics").raise_for_status().text.splitlines()
    series = (line.rpartition(" ") for line in lines if line.startswith("sotto_"))
    return {name: float(value) for name, _, value in series if "_total" in name}
