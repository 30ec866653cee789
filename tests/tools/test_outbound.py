import gzip
import itertools
import json
import time

import pytest

from sotto_app.core.plan import ToolSpec
from sotto_app.tools.addresses import AddressPolicy
from sotto_app.tools.outbound import HttpTool
from sotto_app.tools.tool import MAX_RESULT_BYTES

LOOPBACK = AddressPolicy(loopback=True)
TOKEN = "s3cret/token+1"


def tool(url, policy=LOOPBACK, **fields):
    return HttpTool(ToolSpec("order"), url, policy=policy, **fields)


def test_arguments_are_posted_with_the_key_and_the_secret_headers(run, server):
    headers = {"X-Key": TOKEN, "idempotency-key": "fixed"}
    assert run(tool(server.url, headers=headers), {"item": "té"}).text == "done"
    [request] = server.requests
    assert json.loads(request.body) == {"item": "té"}
    assert request.headers.get_all("Idempotency-Key") == ["key-1"]
    assert request.headers["X-Key"] == TOKEN


def test_a_failing_status_is_an_error_with_the_body(run, server):
    server.answer = lambda request: (503, {}, [b"out of stock"])
    result = run(tool(server.url))
    assert result.failed
    assert json.loads(result.text) == {"error": "The tool answered HTTP 503: out of stock"}


@pytest.mark.parametrize(("charset", "written_in"), [("latin-1", "latin-1"), ("wrong", "utf-8")])
def test_the_body_is_read_in_its_charset(run, server, charset, written_in):
    headers = {"Content-Type": f"text/plain; charset={charset}"}
    server.answer = lambda request: (200, headers, ["café".encode(written_in)])
    assert run(tool(server.url)).text == "café"


def test_a_byte_order_mark_is_dropped_and_a_character_may_span_chunks(run, server):
    server.answer = lambda request: (200, {}, [bytes([byte]) for byte in "\ufeffcafé".encode()])
    assert run(tool(server.url)).text == "café"


def test_a_redirect_is_not_followed(run, server):
    server.answer = lambda request: (307, {"Location": f"{server.url}/other"}, [])
    assert "redirect" in run(tool(server.url)).text
    assert len(server.requests) == 1


def test_cookies_and_proxy_variables_are_ignored(run, server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", "")
    server.answer = lambda request: (200, {"Set-Cookie": "user=1"}, [])
    order = tool(f"{server.url}/order")
    run(order)
    run(order)
    assert [(r.path, r.headers["Cookie"]) for r in server.requests] == [("/order", None)] * 2


@pytest.mark.parametrize(
    ("headers", "chunks"),
    [
        ({}, itertools.repeat("é".encode() * 30_000)),
        ({"Content-Encoding": "gzip"}, [gzip.compress(b"a" * 20_000_000, 1)]),
    ],
    ids=["endless", "compressed"],
)
def test_a_huge_body_is_cut_with_a_notice(run, server, headers, chunks):
    server.answer = lambda request: (200, headers, chunks)
    result = run(tool(server.url))
    assert MAX_RESULT_BYTES - 10 < len(result.text.encode()) <= MAX_RESULT_BYTES
    assert result.text.endswith("over the limit of 1,048,576 bytes.]")


def test_a_slow_tool_times_out_and_its_effect_is_in_doubt(run, server):
    server.answer = lambda request: (time.sleep(0.2), (200, {}, []))[1]
    assert "0.05 seconds. It may still have" in run(tool(server.url, timeout=0.05)).text


@pytest.mark.parametrize("status", [200, 500])
def test_an_echoed_header_is_masked(run, server, status):
    echoed = f"bad token {TOKEN} s3cret\\/token+1 s3cret%2Ftoken%2B1"
    server.answer = lambda request: (status, {}, [echoed.encode()])
    result = run(tool(server.url, headers={"Authorization": f"Bearer {TOKEN}"}))
    assert "bad token [redacted] [redacted] [redacted]" in result.text


def test_echoed_url_credentials_are_masked(run, server):
    server.answer = lambda r: (200, {}, [f"{r.headers['Authorization']} {r.path}".encode()])
    url = server.url.replace("//", "//dana:hunter22@") + "/?format=compact&api_key=abcdef12"
    assert run(tool(url)).text == "Basic [redacted] /?format=compact&api_key=[redacted]"


def test_the_size_limit_leaves_no_half_of_a_secret(run, server):
    server.answer = lambda request: (200, {}, [TOKEN.encode() * 100])
    for limit in range(200, 200 + len(TOKEN)):
        assert "s3" not in run(tool(server.url, headers={"X-Key": TOKEN}, max_bytes=limit)).text


def test_a_connection_error_names_only_the_host(run, fake_dns):
    result = run(tool("http://dana:hunter22@missing.test/hooks/T0KEN"))
    assert "Cannot connect to missing.test" in result.text
    assert "hunter22" not in result.text and "T0KEN" not in result.text


@pytest.mark.parametrize("host", ["127.0.0.1", "[::ffff:127.0.0.1]", "tool.test"])
def test_the_policy_applies_to_the_address_connected_to(run, server, fake_dns, host):
    fake_dns["tool.test"] = ["127.0.0.1"]
    result = run(tool(f"http://{host}:{server.server_port}", AddressPolicy()))
    assert "loopback address" in result.text
    assert server.requests == []


def test_each_dns_answer_is_judged_on_its_own(run, server, fake_dns):
    order = tool(f"http://tool.test:{server.server_port}", AddressPolicy.allowing(["127.0.0.1"]))
    fake_dns["tool.test"] = ["127.0.0.2", "127.0.0.1"]
    assert run(order).text == "done"
    fake_dns["tool.test"] = ["127.0.0.2"]
    assert "loopback address" in run(order).text


def test_a_listed_host_is_reached(run, server, fake_dns):
    fake_dns["tool.test"] = ["127.0.0.1"]
    policy = AddressPolicy.allowing(["tool.test"])
    assert run(tool(f"http://tool.test:{server.server_port}", policy)).text == "done"


@pytest.mark.parametrize("url", ["", "ftp://127.0.0.1/", "http://[", "tool.test/order"])
def test_a_url_that_is_not_http_is_an_error(run, fake_dns, url):
    assert "must start with http" in run(tool(url)).text
