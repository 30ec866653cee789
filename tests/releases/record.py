"""Record a release, for the tests of later ones: `python -m tests.releases.record`.

It rewrites names.txt, and writes this version's small database with what the API said of it.
"""

import gzip
import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import django

import sotto_app
from tests.support.client import Client, user
from tests.support.servers import Site
from tests.support.tools import add_tool
from tests.support.upstream import Raw, Say, Upstream, call

HERE = Path(__file__).parent
SECRET_KEY = "the-key-of-the-recorded-databases-which-guards-nothing"
LISTS = ("runs", "skills", "tools", "upstreams", "models", "keys")


def script(body):
    if not body:
        return Raw(b"Shipped on Monday \0")
    if body.get("tools") and body["messages"][-1]["role"] == "user":
        name = body["tools"][0]["function"]["name"]
        return Say(reasoning_content="I need the tool.", tool_calls=[call(name)])
    return Say("It has shipped.", reasoning_content="Now I know.")


def fill(site, server, upstream):
    """Something of every kind that users store. Returns what a later test must know."""

    def post(path, **fields):
        return server.client.post(f"/api/{path}/", json=fields).raise_for_status().json()

    post("skills", name="orders", description="Questions on orders", body="Be brief.")
    server.client.patch("/api/skills/orders/", json={"body": "Be kind."}).raise_for_status()
    post("upstreams", name="hosted", base_url="https://models.example/v1", api_key="a-stored-key")
    post("models", name="support", routes=[{"upstream": "hosted"}], input_price=1, output_price=2)
    add_tool(server.client, upstream, "look", read_only=True)
    add_tool(server.client, upstream, "refund", needs_approval=True)
    key = post("keys", name="shop")["key"]
    shop, messages = Client(server.url, key), [user("Where is my teapot?")]
    first = shop.chat(messages, skills=["orders"], server_tools=["look"])
    post(f"runs/{first.run_id}/feedback", score=5, note="Quick.")
    messages += [first.message, user("Thank you.")]
    shop.chat(messages, stream=True, metadata={"plan": "pro"})
    paused = shop.chat("Refund it.", server_tools=["refund"])
    response = shop.post("/v1/responses", json={"model": "scripted", "input": "Hello"}).json()
    (site.folder / "cases.csv").write_text("input,expected\nHas it shipped?,shipped\n")
    site.run("eval", "cases.csv", "--model", "scripted", "--effort", "low").check_returncode()
    said = {name: server.client.get(f"/api/{name}/").json()["results"] for name in LISTS}
    return {"key": key, "paused": paused.run_id, "response": response, "said": said}


def record_database(folder):
    site, upstream = Site(folder), Upstream()
    (folder / "skills").mkdir()
    site.variables |= {"SECRET_KEY": SECRET_KEY, "UPSTREAM_BASE_URL": upstream.url}
    upstream.script = script
    with closing(site):
        known = fill(site, site.serve("--no-worker"), upstream)
    with closing(sqlite3.connect(folder / "data" / "sotto.sqlite3")) as database:
        database.execute("VACUUM INTO ?", [str(folder / "copy")])
    version = sotto_app.__version__
    (HERE / f"{version}.sqlite3.gz").write_bytes(gzip.compress((folder / "copy").read_bytes()))
    (HERE / f"{version}.json").write_text(json.dumps(known, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    django.setup()
    from tests.releases.names import SNAPSHOT, public_names

    SNAPSHOT.write_text("\n".join(public_names()) + "\n")
    if not (HERE / f"{sotto_app.__version__}.json").exists():  # A release's record never changes.
        with TemporaryDirectory() as scratch:
            record_database(Path(scratch))
