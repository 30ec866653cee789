import socket
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

START = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n"


@pytest.fixture
def connection(server):
    with socket.create_connection(("127.0.0.1", urlsplit(server).port), timeout=10) as opened:
        yield opened


def test_a_large_cookie_passes_again_and_again_on_one_connection(sotto):
    sotto.headers["Cookie"] = "a=" + "x" * 7000
    assert {sotto.get("/health").status_code for _ in range(12)} == {200}
    assert sotto.chat("word " * 40_000).status == 200


@pytest.mark.parametrize("path", ["/v1/models", "/api/runs/", "/admin/login/"])
@pytest.mark.parametrize(
    ("headers", "setting"),
    [
        ({"X-Large": "x" * 70_000}, "SOTTO_MAX_HEADER_BYTES"),
        ({"X-Large": "x" * 3_000_000}, "SOTTO_MAX_HEADER_BYTES"),
        ({f"X-{number}": "x" for number in range(101)}, "SOTTO_MAX_HEADERS"),
    ],
    ids=["large", "huge", "many"],
)
def test_headers_past_a_limit_are_refused_by_its_name(sotto, path, headers, setting):
    refused = sotto.post(path, headers=headers, content=b"{}")
    assert refused.status_code == 431
    assert f"({setting})" in refused.json()["error"]["message"]
    assert sotto.get("/health").status_code == 200


@pytest.mark.parametrize("start", [b"GET /", START + b"X-Endless: ", START + b"X-"])
def test_a_line_that_never_ends_is_refused_before_its_end(connection, start):
    connection.sendall(start + b"x" * 100_000)
    assert connection.recv(1000).startswith(b"HTTP/1.1 431 ")


def test_a_trailer_that_never_ends_closes_the_connection(sotto, connection):
    head = f"Authorization: Bearer {sotto.key}\r\nTransfer-Encoding: chunked\r\n\r\n"
    with suppress(ConnectionError):
        connection.sendall(START + head.encode() + b"1\r\n{\r\n0\r\nX-Endless: " + b"x" * 10**6)
        assert connection.recv(1000) == b""


@pytest.mark.parametrize("sent", [b"", START])
def test_headers_that_stop_arriving_time_out(server, configure, sent):
    configure(SOTTO_READ_SECONDS=0.1)
    with socket.create_connection(("127.0.0.1", urlsplit(server).port), timeout=10) as connection:
        connection.sendall(sent)
        reply = connection.recv(1000)
    assert reply.startswith(b"HTTP/1.1 408 ")
    assert b"SOTTO_READ_SECONDS" in reply
