import asyncio
import csv
import io
import json

import pytest
from django.core.management import CommandError, call_command

from sotto_app.services.review import exports
from tests.support.client import user
from tests.support.tools import add_tool
from tests.support.upstream import Raw, Say, call, refuse

EXPORT = "/admin/sotto_app/run/export/"


@pytest.fixture
def exported(tmp_path):
    def export(name, *options):
        call_command("runs", "export", str(tmp_path / name), *options)
        text = (tmp_path / name).read_bytes().decode("utf-8-sig")
        if name.endswith(".csv"):
            return list(csv.DictReader(io.StringIO(text, newline="")))
        return [json.loads(line) for line in text.split("\n")[:-1]]

    return export


def test_a_trace_holds_the_whole_run(sotto, exported):
    first = sotto.chat("Odd \0 \ud83d")
    history = [user("Odd \0 \ud83d"), first.message, user("More")]
    second = sotto.chat(history).run_id
    sotto.post(f"/api/runs/{second}/feedback/", json={"score": 4})
    newer, older = exported("runs.jsonl")
    assert (newer["id"], older["id"], newer["messages"]) == (second, first.run_id, history)
    assert newer["steps"] == sotto.get(f"/api/runs/{second}/").json()["steps"]
    assert newer["ratings"][0]["score"] == 4
    assert [run["id"] for run in exported("some.jsonl", "--score", "high")] == [second]


def test_the_chat_format_has_reasoning_and_tool_rounds(sotto, upstream, new_upstream, exported):
    add_tool(sotto, tool := new_upstream())
    tool.will(Raw(b"Found"))
    thoughts = (Say("First."), Say(tool_calls=[call("look")]), Say("Second."), Say("Done."))
    upstream.will(*thoughts, refuse("No."))
    sotto.chat("Go", server_tools=["look"], thinking={"mode": "staged"})
    assert sotto.chat().status == 400
    (example,) = exported("chats.jsonl", "--format", "chat")
    looks = {"content": None, "reasoning_content": "First.", "tool_calls": [call("look")]}
    assert example["messages"] == [
        user("Go"),
        {"role": "assistant", **looks},
        {"role": "tool", "tool_call_id": "call_look", "content": "Found"},
        {"role": "assistant", "content": "Done.", "reasoning_content": "Second."},
    ]
    assert example["tools"][0]["function"]["name"] == "look"


def test_a_cell_that_looks_like_a_formula_stays_text(sotto, upstream, exported):
    texts = ["=1+1", "+1", "-1", "@SUM(A1)", " \t=1", '=1,"2"\r\n=3']
    upstream.will(Say("<thinking>=2+2</thinking>=3+3"))
    for text in texts:
        sotto.chat(text, user="=4+4", model="=5+5")
    rows = exported("runs.csv")[::-1]
    assert [row["request"] for row in rows] == [f"'{text}" for text in texts]
    others = [rows[0][name] for name in ("thinking", "answer", "end_user", "model")]
    assert others == ["'=2+2", "'=3+3", "'=4+4", "'=5+5"]


def test_the_list_streams_what_its_filter_finds(sotto, reviewer, monkeypatch):
    async def read(response):
        return [chunk async for chunk in response.streaming_content if chunk]

    monkeypatch.setattr(exports, "BATCH", 2)
    monkeypatch.setattr(exports, "CHUNK_BYTES", 1)
    ids = [sotto.chat(text).run_id for text in ("red", "red", "blue", "red")]
    chunks = asyncio.run(read(reviewer.get(EXPORT, {"q": "red", "format": "jsonl"})))
    assert [json.loads(chunk)["id"] for chunk in chunks] == [ids[3], ids[1], ids[0]]


def test_a_bad_export_is_refused_with_its_cause(reviewer, exported):
    assert "jsonl, chat, csv" in reviewer.get(EXPORT, {"format": "xml"}).text
    with pytest.raises(CommandError, match="since"):
        exported("runs.csv", "--since", "soon")
    with pytest.raises(CommandError, match="Cannot write"):
        exported("absent/runs.csv")
