"""Mixed traffic whose clients record each reply, to be compared with the stored traces."""

import itertools
import json
import threading
import time
from dataclasses import dataclass

import httpx2

from tests.support.client import Client, user
from tests.support.environment import eventually
from tests.support.responses import events_in, text_in
from tests.support.servers import KEY
from tests.support.upstream import Raw, Say, call

KINDS = ("whole", "streamed", "tool", "responses", "background")
LEAVING_KINDS = ("abandoned", "abandoned stream", "cancelled")  # Their questions say "Slow".
LEAVE_SECONDS = 0.4
UNFINISHED = ("queued", "running", "awaiting_approval")
HOSTILE = "\0 \ud83d"


def echo(body, **timing):
    """Reply as a model that calls its tool, if it has one, and then repeats the question."""
    if not body:
        return Raw(b"found \0")  # It was called as the tool.
    asked = next(each for each in reversed(body["messages"]) if each["role"] == "user")
    if body.get("tools") and body["messages"][-1] is asked:
        return Say(tool_calls=[call("look")], **timing)
    return Say(f"<thinking>Hm.</thinking>Re: {asked['content']}", **timing)


@dataclass
class Record:
    kind: str
    question: str
    status: int = 0  # 0: the connection failed
    run_id: str | None = None
    answer: str | None = None  # None unless the whole answer arrived


class Traffic:
    """While open, each client sends one request after another, to each of `urls` in turn."""

    def __init__(self, urls, clients=4, pause=0.05, kinds=KINDS):
        self.records = []
        self._urls, self._pause, self._kinds = urls, pause, kinds
        self._numbers, self._stopping = itertools.count(), threading.Event()
        self._threads = [threading.Thread(target=self._send, daemon=True) for _ in range(clients)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *error):
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def flows(self, seconds=60):
        """Wait until requests of every kind succeed, from now on."""
        start = len(self.records)
        eventually(
            lambda: {r.kind for r in self.records[start:] if _has_succeeded(r)} == {*KINDS}, seconds
        )

    def _send(self):
        clients = [Client(url, KEY) for url in self._urls]
        while not self._stopping.wait(self._pause):
            number = next(self._numbers)
            turn, place = divmod(number, len(self._kinds))
            record = Record(self._kinds[place], f"Question {HOSTILE} {number}")
            ask = _ask if record.kind in KINDS else _ask_and_leave
            try:
                ask(clients[turn % len(clients)], record)
            except httpx2.TransportError:
                record.status = 0
            self.records.append(record)
        for client in clients:
            client.close()

    def discrepancies(self, client, seconds=60):
        """Wait until every run has ended, and list the traces that differ from the replies."""
        eventually(lambda: not unfinished(client), seconds)
        faults = ((record, _find_fault(client, record)) for record in self.records)
        return [f"{record}: {fault}" for record, fault in faults if fault]


def unfinished(client):
    responses = [client.get("/api/runs/", params={"status": status}) for status in UNFINISHED]
    return any(not each.is_success or each.json()["results"] for each in responses)


def _has_succeeded(record):
    return record.answer is not None or (record.kind == "background" and record.status == 200)


def _ask(client, record):
    body = {"model": "scripted", "skills": [], "stream": record.kind in ("streamed", "responses")}
    if record.kind in ("tool", "background"):
        body["server_tools"] = ["look"]
    if record.kind in ("responses", "background"):
        path = "/v1/responses"
        body |= {"input": record.question, "background": record.kind == "background"}
    else:
        path = "/v1/chat/completions"
        body["messages"] = [user(record.question)]
    with client.stream("POST", path, content=json.dumps(body)) as response:
        record.status, record.run_id = response.status_code, response.headers.get("X-Sotto-Run-Id")
        content = response.read()
    if record.status == 200 and record.kind != "background":
        record.answer = _parse_answer(record.kind, content)


def _ask_and_leave(client, record):
    record.question = f"Slow. {record.question}"
    body = {"model": "scripted", "skills": [], "input": record.question}
    body |= {"background": record.kind == "cancelled", "stream": record.kind == "abandoned stream"}
    timeout = LEAVE_SECONDS if record.kind == "abandoned" else 60
    content = json.dumps(body)
    with client.stream("POST", "/v1/responses", content=content, timeout=timeout) as response:
        record.status, record.run_id = response.status_code, response.headers.get("X-Sotto-Run-Id")
        time.sleep(LEAVE_SECONDS)
    if record.kind == "cancelled" and record.status == 200:
        record.status = client.post(f"/api/runs/{record.run_id}/cancel/").status_code


def _parse_answer(kind, content):
    if kind in ("whole", "tool"):
        return json.loads(content)["choices"][0]["message"]["content"]
    if not content.endswith(b"data: [DONE]\n\n"):
        return None
    if kind == "responses":
        last = events_in(content)[-1]
        is_whole = last["type"] == "response.completed"
        return text_in(last["response"]["output"][-1]) if is_whole else None
    chunks = [json.loads(line[6:]) for line in content.split(b"\n") if line.startswith(b"data: {")]
    return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)


def _find_fault(client, record):
    if record.status == 500:
        return "got a 500"
    if not _has_succeeded(record):
        return None
    response = client.get(f"/api/runs/{record.run_id}/")
    if response.status_code != 200:
        return "has no trace"
    run = response.json()
    if record.kind == "background" and run["status"] == "failed":
        errors = [step["data"] for step in run["steps"] if step["type"] == "error"]
        return None if errors[-1].get("upstream") else f"failed: {run['error']}"
    stored = "".join(step["text"] for step in run["steps"] if step["type"] == "answer")
    if run["status"] != "completed" or stored != f"Re: {record.question}":
        return f"is {run['status']}, with the answer {stored!r}"
    return None if record.answer in (None, stored) else f"has the answer {stored!r}"
