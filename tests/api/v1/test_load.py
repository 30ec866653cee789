"""What open requests cost the process, in counts that do not move with the machine's speed."""

import json
import socket
import threading
from contextlib import ExitStack
from urllib.parse import urlsplit

from django.db.backends.signals import connection_created

from sotto_app.models import Run
from tests.support.client import user
from tests.support.environment import eventually
from tests.support.upstream import Raw, Say, chunk


def open_stream(client):
    """A connection that has asked for a stream, and reads nothing until it is told to."""
    body = json.dumps({"model": "m", "messages": [user("Go.")], "stream": True})
    head = f"Host: localhost\r\nAuthorization: Bearer {client.key}\r\nConnection: close"
    request = f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\nContent-Length: {len(body)}"
    connection = socket.create_connection(("127.0.0.1", urlsplit(client.url).port))
    connection.sendall(f"{request}\r\n\r\n{body}".encode())
    return connection


def rest_of(connection):
    return b"".join(iter(lambda: connection.recv(2**20), b""))


def test_threads_and_database_connections_do_not_grow_with_open_streams(sotto, upstream):
    sotto.chat(stream=True)
    upstream.will(Say("One two three four.", hold=(release := threading.Event())))
    threads, opened = threading.active_count(), []

    def count(connection, **details):
        opened.append(connection)

    connection_created.connect(count)
    with ExitStack() as stack:
        streams = [stack.enter_context(open_stream(sotto)) for _ in range(150)]
        eventually(lambda: upstream.open == Run.objects.filter(status="running").count() == 150)
        assert threading.active_count() - threads < 6
        assert len(set(opened)) < 6
        release.set()
        assert all(b"data: [DONE]" in rest_of(stream) for stream in streams)
    assert Run.objects.filter(status="completed").count() == 151


def test_a_client_that_does_not_read_holds_the_upstream_back(sotto, upstream):
    sent = []

    class Counted(list):
        def __iter__(self):
            return (sent.append(1) or event for event in super().__iter__())

    event = json.dumps(chunk({"content": "word " * 20_000}))
    upstream.will(Raw(events=Counted([event] * 1000)))  # 100 MB, far more than sockets hold
    with open_stream(sotto):
        seen = []
        eventually(lambda: sent)
        eventually(lambda: seen.append(len(sent)) or seen[-40:] == seen[-1:] * 40, 60)
        assert len(sent) < 500
    eventually(lambda: upstream.abandoned)


def test_past_its_limit_of_open_runs_a_process_refuses_more(sotto, upstream, configure):
    configure(SOTTO_MAX_OPEN_RUNS=1)
    upstream.will(Say("Slowly.", hold=threading.Event()))
    with open_stream(sotto):
        eventually(lambda: upstream.open)
        refused = sotto.chat()
    assert (refused.status, len(upstream.seen)) == (503, 1)
    assert "SOTTO_MAX_OPEN_RUNS" in refused.error["message"]
