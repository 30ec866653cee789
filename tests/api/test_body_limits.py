import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from django.test import override_settings
from hypothesis import given
from hypothesis import strategies as st

from sotto_app.api import bodies
from sotto_app.core.dialects.client.base import RequestLimits, check_arguments
from sotto_app.core.errors import RequestError
from tests.support.client import user
from tests.support.environment import eventually
from tests.support.responses import respond, result
from tests.support.upstream import Say

LARGE = "x" * 400_000


@pytest.fixture
def room_for_two(server, configure, monkeypatch):
    configure(SOTTO_MAX_OPEN_BYTES=1_000_000, SOTTO_MAX_BODY_BYTES=450_000)
    monkeypatch.setattr(bodies, "MAX_WAIT_SECONDS", 0.1)


@contextmanager
def large_requests_open(upstream, *clients):
    hold = threading.Event()
    upstream.will(*[Say("Held.", hold=hold)] * len(clients), Say("At once."))
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(client.chat, LARGE) for client in clients]
        try:
            eventually(lambda: upstream.open == len(clients))
            yield hold
        finally:
            hold.set()
    assert {reply.result().status for reply in replies} == {200}


def test_one_key_holds_at_most_half_of_the_allowance(room_for_two, new_client, upstream):
    greedy, other = new_client("greedy"), new_client("other")
    with large_requests_open(upstream, greedy):
        refused = greedy.chat(LARGE)
        assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
        assert "SOTTO_MAX_OPEN_BYTES" in refused.error["message"]
        assert greedy.chat("A small request never waits.").status == 200
        assert other.chat(LARGE).status == 200
    assert greedy.chat(LARGE).status == 200


def test_every_route_and_framing_shares_the_allowance(room_for_two, new_client, sotto, upstream):
    body = json.dumps({"model": "scripted", "messages": [user(LARGE)]}).encode()
    with large_requests_open(upstream, new_client("one"), new_client("two")):
        for path in ("/v1/chat/completions", "/v1/embeddings", "/api/skills/", "/admin/login/"):
            assert sotto.post(path, content=body).status_code == 503
            assert sotto.post(path, content=iter([body])).status_code == 503
    assert sotto.post("/v1/chat/completions", content=iter([body])).status_code == 200


def test_a_large_request_waits_for_room(room_for_two, sotto, upstream, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_WAIT_SECONDS", 30)
    with large_requests_open(upstream, sotto) as hold:
        threading.Timer(0.3, hold.set).start()
        assert sotto.chat(LARGE).content == "At once."
        assert hold.is_set()


def test_a_body_that_stalls_gives_its_room_back(room_for_two, sotto, configure):
    configure(SOTTO_READ_SECONDS=0.3)
    head = f"POST /v1/responses HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {sotto.key}"
    with socket.create_connection(("127.0.0.1", urlsplit(sotto.url).port), timeout=10) as stalled:
        stalled.sendall(f"{head}\r\nContent-Length: 400000\r\n\r\n{{".encode())
        assert stalled.recv(1000).startswith(b"HTTP/1.1 408 ")
        assert sotto.chat(LARGE).status == 200


def test_a_continued_history_counts_towards_the_allowance(room_for_two, sotto, upstream):
    earlier = respond(sotto, LARGE)
    with large_requests_open(upstream, sotto):
        assert respond(sotto, "Go on.", previous_response_id=earlier.id).status == 503
    assert respond(sotto, "Go on.", previous_response_id=earlier.id).status == 200


def test_many_small_values_count_for_more_than_their_size(room_for_two, sotto, upstream, configure):
    configure(SOTTO_MAX_OPEN_BYTES=2_000_000)
    with large_requests_open(upstream, sotto):
        assert sotto.chat(LARGE).status == 200
        assert sotto.chat(unknown=[[]] * 100_000).status == 503


def test_a_chain_of_responses_is_held_to_the_body_limit(sotto, upstream, configure):
    configure(SOTTO_MAX_BODY_BYTES=10_000)
    first = respond(sotto, "é" * 1000)
    second = respond(sotto, "x" * 5000, previous_response_id=first.id)
    third = respond(sotto, "y" * 5000, previous_response_id=second.id)
    assert (second.status, third.status) == (200, 413)
    assert "SOTTO_MAX_BODY_BYTES" in third.error["message"]
    assert len(upstream.seen) == 2


def test_a_key_at_its_limit_is_refused_before_a_history_is_looked_for(new_client):
    client = new_client(requests_per_minute=2)
    first = respond(client)
    client.headers["Idempotency-Key"] = "second"
    second = respond(client, previous_response_id=first.id)
    assert respond(client, previous_response_id=first.id).id == second.id
    del client.headers["Idempotency-Key"]
    assert respond(client, previous_response_id="resp_unknown").status == 429
    assert respond(client, [{"type": "item_reference", "id": "msg_unknown"}]).status == 429


def with_call(arguments):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
    answer = {"role": "tool", "tool_call_id": "c", "content": "Done."}
    return [user("Go."), {"role": "assistant", "tool_calls": [call]}, answer]


@pytest.mark.parametrize(
    ("arguments", "setting"),
    [
        ('{"a":' * 101 + "1" + "}" * 101, "SOTTO_MAX_JSON_DEPTH"),
        ("[" * 50_000, "SOTTO_MAX_JSON_DEPTH"),
        (json.dumps({"a": [[]] * 1000}), "SOTTO_MAX_JSON_VALUES"),
    ],
    ids=["deep", "unclosed", "wide"],
)
def test_json_inside_arguments_has_the_limits(sotto, upstream, configure, arguments, setting):
    configure(SOTTO_MAX_JSON_VALUES=1000)
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": arguments}
    for refused in (sotto.chat(with_call(arguments)), respond(sotto, [call, result("c", "Done.")])):
        assert refused.status == 400
        assert setting in refused.error["message"]
    assert not upstream.seen


def depth_of(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


TRICKY = st.text('[]{}",\\a\n', max_size=8)


@given(st.recursive(TRICKY, lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner)))
def test_brackets_inside_strings_are_not_nesting(value):
    messages, depth = with_call(json.dumps([value])), depth_of([value])
    check_arguments(messages, RequestLimits(9, 9, 9, depth, 10**6), "messages")
    with pytest.raises(RequestError, match="SOTTO_MAX_JSON_DEPTH"):
        check_arguments(messages, RequestLimits(9, 9, 9, depth - 1, 10**6), "messages")


@given(
    st.recursive(st.none() | TRICKY, lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner))
)
def test_a_body_may_be_exactly_as_deep_as_the_limit(value):
    data, depth = json.dumps([value]).encode(), depth_of([value])
    with override_settings(SOTTO_MAX_JSON_DEPTH=depth):
        assert bodies.parse_body(data) == [value]
    with (
        override_settings(SOTTO_MAX_JSON_DEPTH=depth - 1),
        pytest.raises(RequestError, match="SOTTO_MAX_JSON_DEPTH"),
    ):
        bodies.parse_body(data)
