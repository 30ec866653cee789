"""Conversations that look alike never get each other's tool results."""

import asyncio
import itertools
import random
import re
from dataclasses import dataclass, field

import pytest

from sotto_app.core.plan import RunRequest
from sotto_app.models import Run, Team
from sotto_app.services.access.keys import Caller
from sotto_app.services.operations import retention
from sotto_app.services.runs import background
from sotto_app.services.runs.planning import plan_run
from tests.support.client import user
from tests.support.responses import respond
from tests.support.runs import reaches
from tests.support.tools import add_tool, results
from tests.support.upstream import Raw, Say, call

TICKET = {"server_tools": ["ticket"]}
DONE = {"role": "assistant", "content": "Done."}


@pytest.fixture(autouse=True)
def tickets(sotto, upstream, new_upstream):
    """The model opens a new ticket in each turn, and always answers alike."""
    numbers, desk = itertools.count(1), new_upstream()
    desk.script = lambda body: Raw(f"T{next(numbers)}".encode())
    add_tool(sotto, desk, "ticket", read_only=True)

    def reply(body):
        if body["messages"][-1]["role"] == "tool":
            return Say("Done.", reasoning_content=f"I saw {' '.join(results(body))}")
        return Say(tool_calls=[call("ticket", f"call_{len(body['messages'])}")])

    upstream.script = reply


def restored(upstream):
    """Return the earlier tickets that the last request's first model call was sent."""
    return results(upstream.bodies[-2])


def conversation(reply):
    return str(Run.objects.get(id=reply.run_id).conversation)


def test_an_id_restores_exactly_its_own_chain(sotto, upstream, stream):
    firsts = [respond(sotto, "Open one", **TICKET) for _ in range(3)]
    latest, seen = list(firsts), [["T1"], ["T2"], ["T3"]]
    for number, at in enumerate([0, 1, 2, 1, 0, 2], 4):
        fields = {"previous_response_id": latest[at].id, "instructions": f"Turn {number}."}
        latest[at] = respond(sotto, "Again", stream=stream, **fields, **TICKET)
        assert restored(upstream) == seen[at]
        assert conversation(latest[at]) == firsts[at].run_id
        seen[at].append(f"T{number}")


def test_the_ids_of_output_items_tell_twins_apart(sotto, upstream):
    first, _ = (respond(sotto, "Open one", **TICKET) for _ in range(2))
    for output in (first.output, [{"id": item["id"]} for item in first.output]):
        respond(sotto, [user("Open one"), *output, user("Again")], **TICKET)
        assert restored(upstream) == ["T1"]


def test_a_worker_and_a_fork_restore_what_the_request_named(sotto, upstream, worker):
    first, _ = (respond(sotto, "Open one", **TICKET) for _ in range(2))
    begun = respond(sotto, "Again", previous_response_id=first.id, background=True, **TICKET)
    reaches(begun.run_id, "completed")
    assert restored(upstream) == ["T1"]
    forked = sotto.post(f"/api/runs/{begun.run_id}/fork/", json={"position": 0})
    reaches(forked.json()["id"], "completed")
    assert restored(upstream) == ["T1"]


def test_chat_twins_restore_nothing_and_are_not_merged(sotto, upstream):
    twins = [sotto.chat("Open one", **TICKET) for _ in range(2)]
    next_turn = sotto.chat([user("Open one"), DONE, user("Again")], **TICKET)
    assert restored(upstream) == []
    assert len(set(map(conversation, [*twins, next_turn]))) == 3


def test_a_lone_chat_keeps_its_results_when_a_twin_of_its_start_appears(sotto, upstream):
    first, history = sotto.chat("Open one", **TICKET), [user("Open one"), DONE, user("Again")]
    sotto.chat(history, **TICKET)
    sotto.chat("Open one", **TICKET)
    third = sotto.chat([*history, DONE, user("More")], **TICKET)
    assert restored(upstream) == ["T1", "T2"]
    assert conversation(third) == first.run_id


def test_a_fork_is_no_twin_of_its_original(sotto, upstream, worker):
    first = sotto.chat("Open one", **TICKET)
    forked = sotto.post(f"/api/runs/{first.run_id}/fork/", json={"position": 0})
    reaches(forked.json()["id"], "completed")
    sotto.chat([user("Open one"), DONE, user("Again")], **TICKET)
    assert restored(upstream) == ["T1"]


def test_a_run_is_not_taken_for_its_deleted_twin(sotto, upstream):
    pruned, _ = (sotto.chat("Open one", **TICKET) for _ in range(2))
    retention.delete_runs(Run.objects.filter(id=pruned.run_id))
    sotto.chat([user("Open one"), DONE, user("Again")], **TICKET)
    assert restored(upstream) == []


@pytest.mark.parametrize(("asker", "expected"), [("Red", ["T1"]), ("Blue", []), (None, [])])
def test_runs_without_a_key_restore_only_their_own_teams(upstream, worker, asker, expected):
    teams = {name: Team.objects.create(name=name).pk for name in ("Red", "Blue")}

    def ask(team, *messages):
        request = RunRequest("fork", "scripted", list(messages), server_tools=["ticket"])
        run = asyncio.run(plan_run(request, Caller(team_id=teams.get(team))))
        background.enqueue(run)
        reaches(run.id, "completed")
        return run

    ask("Red", user("Open one"))
    run = ask(asker, user("Open one"), DONE, user("Again"))
    assert restored(upstream) == expected
    assert bool(run.plan.earlier) == bool(expected)


@dataclass
class Talk:
    client: object
    end_user: str
    way: str
    history: list = field(default_factory=list)
    tickets: list = field(default_factory=list)
    runs: list = field(default_factory=list)
    last_id: str | None = None

    def say(self, text, stream):
        fields = {"user": self.end_user or None, "stream": stream, **TICKET}
        self.history.append(user(text))
        if self.way == "chat":
            reply = self.client.chat(self.history, **fields)
            self.history.append(reply.message)
        elif self.way == "items":
            reply = respond(self.client, self.history, store=False, **fields)
            self.history += reply.output
        else:
            reply = respond(self.client, text, previous_response_id=self.last_id, **fields)
            self.last_id = reply.id
        self.runs.append(reply.run_id)
        return reply


@pytest.mark.parametrize("seed", range(3))
def test_interleaved_keys_end_users_and_conversations_share_nothing(new_client, upstream, seed):
    chance = random.Random(seed)
    clients = [new_client(is_admin=True), new_client(is_admin=True, keep_no_text=True)]
    talks = [
        Talk(client, end_user, way)
        for client in clients
        for end_user in ("", "ann")
        for way in ("chat", "chat", "items", "id" if client is clients[0] else "items")
    ]
    talks += [Talk(clients[0], "bob", "chat"), Talk(new_client(is_admin=True), "ann", "chat")]
    alone, turns = talks[-2:], chance.sample(talks * 3, len(talks) * 3)
    for number, talk in enumerate(turns, 1):
        reply = talk.say(chance.choice(["Open one"] * 3 + ["Again"]), chance.random() < 0.5)
        if talk.way != "chat" or any(talk is each for each in alone):
            assert restored(upstream) == talk.tickets
        talk.tickets.append(f"T{number}")
        passed = re.findall(r"\bT\d+\b", f"{upstream.bodies[-2:]} {reply.reasoning}")
        assert f"T{number}" in reply.reasoning
        assert set(passed) <= set(talk.tickets)
    for talk in talks:
        joined = Run.objects.filter(id__in=talk.runs).values_list("conversation", flat=True)
        assert set(map(str, joined)) <= set(talk.runs)
