"""Which upstream gets a call, and what happens when it fails."""

import asyncio
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from time import monotonic, time

import pytest

from sotto_app.core.errors import Problem
from sotto_app.core.plan import Profile, Target
from sotto_app.models import Model, Route, Upstream
from sotto_app.runtime.endpoint import Endpoint
from sotto_app.runtime.loop import FailedAttempt
from sotto_app.runtime.upstream import UpstreamClient
from sotto_app.services.routing import upstreams
from sotto_app.services.routing.models import model_catalog
from tests.support.environment import eventually
from tests.support.tools import add_tool
from tests.support.upstream import UPSTREAM_KEY, Raw, Say, call, chunk, refuse

BUSY = refuse("Busy.", 503)


@pytest.fixture
def route(server, new_upstream, monkeypatch):
    """Puts one more upstream behind the model `scripted`. Each says its own name."""
    monkeypatch.setattr(upstreams, "_retries", upstreams.Retries())
    monkeypatch.setattr(upstreams, "FIRST_WAIT_SECONDS", 0.01)
    model = Model.objects.create(name="scripted")

    def add(name, *replies, weight=1, fallback=0, **fields):
        scripted = new_upstream()
        scripted.will(*replies or [Say(name)])
        upstream = Upstream.objects.create(name=name, base_url=scripted.url, **fields)
        Route.objects.create(model=model, upstream=upstream, weight=weight, fallback=fallback)
        return scripted

    return add


def attempts(sotto, answer):
    steps = sotto.get(f"/api/runs/{answer.run_id}/").json()["steps"]
    calls = [s["data"] for s in steps if s["type"] == "error" or s["data"].get("finish")]
    return [(data["upstream"], data.get("status", 200)) for data in calls]


def test_weights_share_the_traffic_and_a_fallback_gets_none(route):
    route("large", weight=3), route("small"), route("spare", weight=50, fallback=1)
    model = model_catalog.now().models["scripted"]
    random.seed(1)
    firsts = Counter(model.order_targets()[0].upstream for _ in range(4000))
    assert firsts == {"large": pytest.approx(3000, abs=150), "small": pytest.approx(1000, abs=150)}


def test_fallbacks_are_tried_in_order_and_each_attempt_is_in_the_trace(sotto, route, stream):
    route("last", fallback=2), route("first", BUSY), route("next", refuse("No.", 429), fallback=1)
    answer = sotto.chat(stream=stream)
    assert answer.content == "last"
    assert attempts(sotto, answer) == [("first", 503), ("next", 429), ("last", 200)]


@pytest.mark.parametrize(
    "failure",
    [
        refuse("Wrong key.", 401),
        refuse("No such model.", 404),
        Raw(b"<html>"),
        Raw({"error": {"message": "Inside a 200."}}),
        Raw(events=[chunk({"role": "assistant"})]),
    ],
)
def test_any_failure_before_the_first_word_goes_to_the_fallback(sotto, route, failure):
    route("first", failure), route("spare", fallback=1)
    assert sotto.chat(stream=True).content == "spare"


def test_a_bad_request_is_neither_retried_nor_sent_elsewhere(sotto, route):
    route("first", refuse("Bad temperature.")), route("spare", fallback=1)
    assert attempts(sotto, sotto.chat()) == [("first", 400)]


def test_there_is_no_second_try_once_the_client_has_had_a_word(sotto, route):
    first = route("first", Raw(events=[chunk({"content": "The answer is"})]))
    spare = route("spare", fallback=1)
    answer = sotto.chat(stream=True)
    assert answer.content == "The answer is" and answer.error
    assert (len(first.seen), len(spare.seen)) == (1, 0)


@pytest.mark.parametrize("allowed", [0, 2])
def test_retries_are_bounded(sotto, route, allowed):
    only = route("only", BUSY, retries=allowed)
    answer = sotto.chat()
    assert answer.status == 503 and len(only.seen) == len(attempts(sotto, answer)) == allowed + 1


def test_a_retry_waits_as_long_as_it_is_asked_to(sotto, route):
    route("only", refuse("Slow down.", 429, {"Retry-After": "0.4"}), Say("Now."))
    began = monotonic()
    assert sotto.chat().content == "Now." and monotonic() - began >= 0.4


@pytest.mark.parametrize("as_date", [False, True])
def test_a_long_wait_is_left_to_the_client(sotto, route, as_date):
    wait = formatdate(time() + 600, usegmt=True) if as_date else "600"
    only = route("only", refuse("Slow down.", 429, {"Retry-After": wait}))
    answer = sotto.chat()
    assert (answer.status, answer.headers["Retry-After"], len(only.seen)) == (429, wait, 1)


def test_waits_grow_and_are_never_the_same(monkeypatch):
    target, waits = Target("only", "m", Profile()), []

    async def sleep(seconds):
        waits.append(seconds)

    async def fail(times):
        failures = [FailedAttempt(target, Problem("Busy.", 503))] * times
        await upstreams.Retries().next_target([target], failures, lambda target: 10)

    monkeypatch.setattr(upstreams, "asyncio", type("Clock", (), {"sleep": sleep}))
    for times in (1, 1, 2, 3, 10):
        asyncio.run(fail(times))
    assert waits[0] != waits[1] and 0 < max(waits[:2]) <= waits[2] <= waits[3] <= waits[4] < 5


def test_a_silent_upstream_times_out_and_is_not_waited_for_twice(sotto, route, stream):
    only = route("only", Say("Late.", delay=60), timeout_seconds=0.3)
    answer = sotto.chat(stream=stream)
    assert (answer.status, answer.error["code"]) == (504, "upstream_timeout")
    assert attempts(sotto, answer) == [("only", 504)]
    eventually(lambda: not only.open)


def test_keep_alive_comments_do_not_put_off_the_timeout(sotto, route):
    route("first", Raw(events=[b": alive\n\n"] * 2000, pause=0.03), timeout_seconds=0.3)
    route("spare", fallback=1)
    assert attempts(sotto, sotto.chat(stream=True)) == [("first", 504), ("spare", 200)]


def test_a_failed_upstream_rests_and_then_gets_traffic_again(sotto, route, monkeypatch):
    route("first", BUSY, Say("first")), route("spare", fallback=1)
    assert [sotto.chat().content for _ in range(3)] == ["spare"] * 3
    monkeypatch.setattr(upstreams, "monotonic", lambda: monotonic() + upstreams.COOL_DOWN_SECONDS)
    assert sotto.chat().content == "first"


def test_a_resting_upstream_is_still_tried_when_the_others_fail(sotto, route):
    route("first", BUSY, Say("first")), route("spare", Say("spare"), BUSY, fallback=1)
    assert [sotto.chat().content for _ in range(2)] == ["spare", "first"]


def test_a_fallback_is_asked_in_its_own_providers_words(sotto, route):
    route("first", BUSY, provider="ollama")
    spare = route("spare", fallback=1, provider="deepseek")
    sotto.chat(reasoning_effort="low")
    assert spare.bodies[0]["thinking"] == {"type": "enabled"}
    assert "<thinking>" not in str(spare.bodies[0]["messages"])


def test_with_one_of_two_upstreams_killed_under_load_only_begun_streams_fail(sotto, route):
    never = threading.Event()
    doomed = route("doomed", weight=3)
    route("sound", Say("sound", delay=0.01))
    silent, halfway = Say("doomed", delay=60), Say("doomed to be cut off here", hold=never)
    doomed.script = lambda body: halfway if len(doomed.seen) % 2 else silent
    with ThreadPoolExecutor(16) as pool:
        asked = [pool.submit(sotto.chat, stream=bool(n % 2)) for n in range(80)]
        eventually(lambda: doomed.open >= 12)
        doomed.stop()
    answers = [each.result() for each in asked]
    assert all(answer.content == "sound" for answer in answers if not answer.error)
    assert all(answer.content.startswith("doom") for answer in answers if answer.error)
    assert sum(not answer.error for answer in answers) >= 80 - 16


@pytest.mark.parametrize(
    ("base", "path", "deployment"),
    [
        ("", "/openai/v1/chat/completions", "my model"),
        ("/openai/v1/", "/openai/v1/chat/completions", "my model"),
        ("/openai/deployments/prod", "/openai/v1/chat/completions", "prod"),
        (
            "/?api-version=2024-10-21",
            "/openai/deployments/my%20model/chat/completions?api-version=2024-10-21",
            "my model",
        ),
        (
            "/openai/deployments/prod?api-version=1",
            "/openai/deployments/prod/chat/completions?api-version=1",
            "prod",
        ),
    ],
)
def test_azure_gets_its_key_header_and_the_deployment(
    sotto, upstream, configure, base, path, deployment
):
    configure(UPSTREAM_PROVIDER="azure", UPSTREAM_BASE_URL=upstream.origin + base)
    sotto.chat(model="my model")
    [seen] = upstream.seen
    assert (seen.path, seen.body["model"]) == (path, deployment)
    assert seen.headers["api-key"] == UPSTREAM_KEY


def test_azures_responses_api_gets_the_deployment_in_the_body(sotto, upstream, configure):
    url = f"{upstream.origin}/openai/deployments/prod?api-version=1"
    configure(UPSTREAM_PROVIDER="azure", UPSTREAM_BASE_URL=url)
    upstream.will(Raw({"status": "completed", "output": []}))
    sotto.chat(model="gpt-5-pro")
    assert upstream.seen[0].path == "/openai/responses?api-version=1"
    assert upstream.bodies[0]["model"] == "prod"


@pytest.mark.parametrize("key", ["", UPSTREAM_KEY])
def test_nothing_from_openai_variables_reaches_an_upstream(upstream, monkeypatch, key):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "WEBHOOK_SECRET"):
        monkeypatch.setenv(f"OPENAI_{name}", "leaked")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{upstream.origin}/leaked")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer leaked\nX-Team: leaked")

    send_directly(upstream, key)
    assert "leaked" not in str(upstream.seen)
    headers = {name.lower(): value for name, value in upstream.seen[0].headers.items()}
    assert headers.pop("authorization", None) == (f"Bearer {key}" if key else None)
    assert headers.keys() == {
        *("host", "user-agent", "accept", "accept-encoding", "connection"),
        *("content-type", "content-length"),
    }


def test_extra_headers_are_sent_but_do_not_replace_the_key(upstream):
    send_directly(upstream, UPSTREAM_KEY, {"X-Beta": "caching", "authorization": "Bearer other"})
    assert upstream.seen[0].headers["X-Beta"] == "caching"
    assert UPSTREAM_KEY in str(upstream.seen[0].headers)
    assert "other" not in str(upstream.seen[0].headers)


def send_directly(upstream, key, headers=None):
    async def call():
        client, endpoint = UpstreamClient(), Endpoint("only", upstream.url, key)
        target, body = Target("only", "m", Profile()), {"model": "m"}
        [_ async for _ in client.send(endpoint, target, "/chat/completions", body, headers)]
        await client.close()

    asyncio.run(call())


def test_neither_the_clients_key_nor_its_headers_reach_an_upstream(sotto, route):
    only = route("keyless")
    sotto.headers.update({"api-key": sotto.key, "OpenAI-Organization": "mine", "Cookie": "a=mine"})
    sotto.chat()
    assert sotto.key not in str(only.seen) and "mine" not in str(only.seen[0].headers)


def test_a_redirect_is_not_followed_with_the_key(sotto, upstream, new_upstream):
    elsewhere = new_upstream()
    upstream.will(Raw({}, status=307, headers={"Location": f"{elsewhere.url}/chat/completions"}))
    assert "redirect" in sotto.chat().error["message"] and not elsewhere.seen


def test_a_run_still_falls_back_after_a_tool_round(sotto, route, new_upstream, stream):
    service = new_upstream()
    service.will(Raw({"seen": "a cat"}))
    add_tool(sotto, service)
    route("first", Say("<think>Look.</think>", tool_calls=[call("look")]), BUSY)
    route("second", fallback=1)
    assert sotto.chat(server_tools=["look"], stream=stream).content == "second"


@pytest.mark.parametrize("headers", [{}, {"X-Sotto-Session": "one"}])
def test_a_conversation_stays_on_the_route_that_has_its_cache(sotto, route, headers):
    for name in "abcd":
        route(name)
    sotto.headers.update(headers)
    history, answers = [], set()
    for number in range(8):
        history.append({"role": "user", "content": f"Question {number}"})
        history.append(sotto.chat(history).message)
        answers.add(history[-1]["content"])
    assert len(answers) == 1


def test_openai_gets_the_client_s_cache_key_or_one_of_the_key_s_own(
    sotto, new_client, upstream, configure
):
    configure(UPSTREAM_PROVIDER="openai")
    sotto.post("/v1/responses", json={"model": "gpt-4o", "input": "Hi", "prompt_cache_key": "mine"})
    for client in (sotto, sotto, new_client()):
        client.chat(model="gpt-4o")
    given, first, second, other = (body["prompt_cache_key"] for body in upstream.bodies)
    assert given == "mine" and first == second != other
