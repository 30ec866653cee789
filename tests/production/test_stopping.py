import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event

from tests.support.client import user
from tests.support.environment import eventually
from tests.support.servers import KEY
from tests.support.upstream import Raw, Say, chunk

LARGE = "word " * 3_000_000  # more than the sockets' buffers hold


def send_request(server, stream, missing_bytes=0):
    """Return the socket of a chat request, whose reply nobody reads."""
    body = json.dumps({"model": "scripted", "messages": [user("Large.")], "stream": stream})
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
        f"Content-Length: {len(body) + missing_bytes}\r\n\r\n"
    )
    client = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])))
    client.sendall((head + body).encode())
    return client


def test_sigterm_drops_stalled_clients_and_lets_a_slower_healthy_request_finish(site, upstream):
    def reply(body):
        if "Large." not in str(body["messages"]):
            return Say("The whole answer.", hold=healthy_may_end)
        if body.get("stream"):
            return Raw(events=[chunk({"content": LARGE[:100_000]})] * 150, hold=Event())
        return Raw({"choices": [{"message": {"content": LARGE}, "finish_reason": "stop"}]})

    upstream.script, healthy_may_end = reply, Event()
    server = site.serve("--no-worker", UPSTREAM_BASE_URL=upstream.url)
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        stack.enter_context(send_request(server, stream=False, missing_bytes=1))
        for stream in (False, True):
            stack.enter_context(send_request(server, stream)).recv(1)
        healthy = pool.submit(server.client.chat)
        try:
            eventually(lambda: len(upstream.seen) == 3, 60)
            server.popen.terminate()
            eventually(lambda: server.output.count("client has stalled") == 3, 30)
        finally:
            healthy_may_end.set()
        assert healthy.result().content == "The whole answer."
        assert server.popen.wait(30) == 0
    assert "Traceback" not in server.output
