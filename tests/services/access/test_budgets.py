"""Every model call is reserved before it starts, and charged however it ends."""

import threading
from concurrent.futures import ThreadPoolExecutor
from io import StringIO

import httpx2
import pytest
from django.core.management import CommandError, call_command

from sotto_app.models import (
    ApiKey,
    DailyUsage,
    Evaluation,
    KeyUsage,
    Model,
    Reservation,
    Run,
    Team,
    TestSet,
)
from sotto_app.services.access import budgets
from sotto_app.services.access.limits import load_refusals
from tests.support.client import Client, user
from tests.support.environment import eventually
from tests.support.tools import add_tool
from tests.support.upstream import PROMPT_TOKENS, Raw, Say, call, chunk, refuse

TEN_CENTS_A_CALL = 0.1 * 1e6 / PROMPT_TOKENS
QUESTION = {"model": "scripted", "messages": [user("Go on. " * 50)]}
BACKGROUND = {"model": "scripted", "input": "Go on. " * 50, "background": True}


@pytest.fixture
def priced(server):
    Model.objects.create(name="scripted", input_price=TEN_CENTS_A_CALL, output_price=0)


def spent():
    return sum(KeyUsage.objects.values_list("cost", flat=True))


def burst(clients, **fields):
    with ThreadPoolExecutor(len(clients)) as pool:
        return sorted(pool.map(lambda client: client.chat(**fields).status, clients))


def test_a_burst_overshoots_by_one_call_at_most(new_client, upstream, priced, stream):
    upstream.will(Say("Yes.", delay=0.05))
    statuses = burst([new_client(monthly_budget=0.25)] * 30, stream=stream)
    assert statuses == [200] * 3 + [429] * 27
    assert len(upstream.seen) == 3 and spent() == pytest.approx(0.3)
    eventually(lambda: not Reservation.objects.exists())


def test_an_ample_budget_queues_nothing_and_keeps_nothing_reserved(new_client, upstream, priced):
    client = new_client(monthly_budget=1000)
    upstream.will(Say("Yes.", hold=(hold := threading.Event())))
    with ThreadPoolExecutor(1) as pool:
        statuses = pool.submit(burst, [client] * 30)
        try:
            eventually(lambda: upstream.open == 30)
            assert Reservation.objects.exists()
        finally:
            hold.set()
    assert statuses.result() == [200] * 30 and spent() == pytest.approx(3)
    eventually(lambda: not Reservation.objects.exists())


def test_calls_on_an_ample_budget_share_their_queries(new_client, priced, monkeypatch):
    claims, claim = [], budgets._claim
    monkeypatch.setattr(budgets, "SYNC_SECONDS", 2)
    monkeypatch.setattr(budgets, "_claim", lambda *given: claims.append(given) or claim(*given))
    client = new_client(monthly_budget=10_000)
    assert [client.chat().status for _ in range(10)] == [200] * 10
    assert len(claims) < 5
    eventually(lambda: not Reservation.objects.exists())


def test_calls_draw_on_the_credit_while_it_is_being_renewed(new_client, priced, monkeypatch):
    claim, is_renewing, may_renew = budgets._claim, threading.Event(), threading.Event()

    def claim_slowly(holder, payer, held, waiting, share, kept):
        if not waiting:
            is_renewing.set()
            may_renew.wait(30)
        return claim(holder, payer, held, waiting, share, kept)

    monkeypatch.setattr(budgets, "SYNC_SECONDS", 2)
    monkeypatch.setattr(budgets, "_claim", claim_slowly)
    client = new_client(monthly_budget=10_000)
    try:
        assert [client.chat().status for _ in range(2)] == [200] * 2
        assert is_renewing.wait(15)
        assert client.post("/v1/chat/completions", json=QUESTION, timeout=10).is_success
    finally:
        may_renew.set()
    eventually(lambda: not Reservation.objects.exists())


def test_a_credit_that_is_in_use_stays_reserved_when_the_budget_runs_low(new_client):
    new_client(monthly_budget=8)
    payer = budgets.Payer(ApiKey.objects.get(monthly_budget=8).pk)
    grant = budgets._claim("holder", payer, 0, [], share=1 / 8, kept=3)
    assert (grant.credit, Reservation.objects.get().amount) == (1, 3)


def test_each_refused_request_of_a_burst_is_counted(new_client, priced):
    client = new_client(monthly_budget=0.1)
    assert client.chat().status == 200
    assert burst([client] * 30) == [429] * 30
    assert load_refusals()[ApiKey.objects.get(monthly_budget=0.1).pk]["monthly_budget"] == 30


def test_the_calls_of_one_run_take_turns_at_a_small_budget(new_client, upstream, priced):
    assert new_client(monthly_budget=0.5).chat(n=3).status == 200
    assert new_client(monthly_budget=0.2).chat(n=5).status == 429
    assert len(upstream.seen) == 5 and spent() == pytest.approx(0.5)


def test_a_retry_does_not_wait_for_its_own_reservation(new_client, upstream, priced):
    upstream.will(refuse("Busy.", 503), Say("Yes."))
    assert new_client(monthly_budget=0.1).chat().status == 200
    assert spent() == pytest.approx(0.1)


def test_a_request_that_leaves_while_it_waits_costs_nothing(new_client, upstream, priced):
    client = new_client(monthly_budget=0.2)
    upstream.will(Say("Yes.", hold=(hold := threading.Event())))
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(client.chat)
        eventually(lambda: upstream.open)
        with pytest.raises(httpx2.ReadTimeout):
            client.post("/v1/chat/completions", json=QUESTION, timeout=0.5)
        eventually(Run.objects.filter(status="cancelled").exists)
        hold.set()
    assert first.result().status == client.chat().status == 200
    assert len(upstream.seen) == 2 and spent() == pytest.approx(0.2)


def test_background_runs_reserve_too(new_client, upstream, priced, new_worker):
    client = new_client(monthly_budget=0.2)
    upstream.will(Say("Yes.", delay=0.05))
    for _ in range(8):
        client.post("/v1/responses", json=BACKGROUND).raise_for_status()
    new_worker(), new_worker()
    eventually(lambda: not Run.objects.filter(status__in=Run.UNFINISHED).exists(), 30)
    assert len(upstream.seen) == 2 and Run.objects.filter(error__contains="budget").count() == 6


def test_a_budget_holds_across_processes_and_a_crash_leaves_nothing_reserved(site, upstream):
    site.variables |= {"UPSTREAM_BASE_URL": upstream.url, "SOTTO_LEASE_SECONDS": "3"}
    first, second = site.serve("--no-worker"), site.serve("--no-worker")
    first.client.post("/api/models/", json={"name": "scripted", "input_price": TEN_CENTS_A_CALL})
    made = first.client.post("/api/keys/", json={"name": "k", "monthly_budget": 0.25}).json()
    with Client(first.url, made["key"]) as one, Client(second.url, made["key"]) as other:
        eventually(lambda: other.get("/api/runs/").is_success)
        upstream.will(Say("Yes.", delay=0.05))
        assert burst([one, other] * 15) == [200] * 3 + [429] * 27

        first.client.patch(f"/api/keys/{made['id']}/", json={"monthly_budget": 2})
        upstream.will(Say("Never sent.", hold=threading.Event()), Say("Yes."))
        with ThreadPoolExecutor(1) as pool:
            pool.submit(one.chat)
            eventually(lambda: upstream.open)
            first.kill()
        eventually(lambda: other.chat().status == 200, 30)


def test_an_abandoned_request_is_charged(new_client, upstream, priced, stream):
    client = new_client(monthly_budget=100)
    upstream.will(Say("Too late.", delay=60))
    with pytest.raises(httpx2.ReadTimeout):
        client.post("/v1/chat/completions", json=QUESTION | {"stream": stream}, timeout=1)
    run = eventually(Run.objects.filter(status="cancelled").first)
    assert run.prompt_tokens > 50 and spent() == pytest.approx(run.cost) and run.cost > 0
    [step] = client.get(f"/api/runs/{run.id}/").json()["steps"][:1]
    assert step["type"] == "model_call" and step["data"]["estimated"]
    eventually(lambda: not Reservation.objects.exists())


def test_a_stream_cut_by_stop_is_charged_for_its_whole_prompt(new_client, upstream, priced):
    upstream.will(Raw(events=[chunk({"content": "One. END"}), *[chunk({"content": " more"})] * 9]))
    fields = {"stream": True, "stop": "END", "thinking": {"mode": "prompted"}}
    run = Run.objects.get(pk=new_client(monthly_budget=100).chat("Go on. " * 50, **fields).run_id)
    assert run.status == "completed" and run.prompt_tokens > 50
    assert spent() == pytest.approx(run.prompt_tokens * TEN_CENTS_A_CALL / 1e6)


@pytest.mark.parametrize("erased", [False, True])
def test_a_cancelled_background_run_is_charged_once(new_client, upstream, priced, worker, erased):
    client = new_client(monthly_budget=100)
    upstream.will(Say("Too late.", delay=60))
    response = client.post("/v1/responses", json=BACKGROUND | {"user": "ann"}).json()
    eventually(lambda: upstream.open)
    if erased:
        client.post("/api/runs/forget/", json={"end_user": "ann"}).raise_for_status()
    else:
        client.post(f"/v1/responses/{response['id']}/cancel").raise_for_status()
    eventually(spent)
    eventually(lambda: not Reservation.objects.exists())
    if not erased:
        run = Run.objects.get()
        assert run.status == "cancelled" and spent() == pytest.approx(run.cost)
        assert client.get(f"/v1/responses/{response['id']}").json()["status"] == "cancelled"


def test_a_key_with_a_budget_is_refused_a_model_with_no_price(new_client, upstream, admin_client):
    client = new_client("shop", monthly_budget=5)
    model = Model.objects.create(name="scripted")
    for path, body in [
        ("/v1/chat/completions", QUESTION),
        ("/v1/responses", BACKGROUND),
        ("/v1/embeddings", {"model": "scripted", "input": "Hi."}),
    ]:
        refusal = client.post(path, json=body)
        assert refusal.status_code == 403 and "set a price" in refusal.json()["error"]["message"]
    assert not upstream.seen
    page = f"/admin/sotto_app/apikey/{ApiKey.objects.get(name='shop').pk}/change/"
    assert "refused scripted" in admin_client.get(page).text
    assert "No price" in admin_client.get("/admin/sotto_app/model/").text

    model.input_price = 0
    model.save()
    assert client.chat().status == 200 and "refused scripted" not in admin_client.get(page).text


def test_the_demo_model_is_free(new_client, configure):
    configure(UPSTREAM_BASE_URL="")
    assert new_client(monthly_budget=1).chat(model="demo").status == 200


def test_evaluations_share_the_admins_budget(priced, upstream, configure, tmp_path):
    configure(SKILLS_DIR=tmp_path, SOTTO_ADMIN_MONTHLY_BUDGET=0.3)
    cases = TestSet.objects.create(name="sums").cases
    for _ in range(8):
        cases.create(messages=[user("Sum?")], expected="four")
    with pytest.raises(CommandError):
        call_command("eval", "sums", "--model", "scripted")
    assert len(upstream.seen) == 3 and budgets.load_spending(budgets.ADMIN) == pytest.approx(0.3)
    with pytest.raises(CommandError, match="SOTTO_ADMIN_MONTHLY_BUDGET"):
        call_command("eval", "sums", "--model", "scripted")


def test_a_large_evaluation_shows_its_likely_cost_first(server, reviewer, configure, tmp_path):
    configure(SKILLS_DIR=tmp_path)
    Model.objects.create(name="scripted", input_price=0, output_price=1000)
    sums = TestSet.objects.create(name="sums")
    for _ in range(3):
        sums.cases.create(messages=[user("Sum?")], expected="four")
    url = "/admin/sotto_app/evaluation/add/"
    form = {"test_set": sums.pk, "models": "scripted", "concurrency": 1}
    page = reviewer.post(url, form)
    assert "3 runs, and is likely to cost about $3.00. $100.00 is left" in page.text
    form["cost_seen"] = page.context["cost_seen"]
    assert "about $6.00" in reviewer.post(url, form | {"plain": "on"}).text
    assert not Evaluation.objects.exists()
    assert reviewer.post(url, form).status_code == 302

    call_command("eval", "sums", "--model", "scripted", stderr=(shown := StringIO()))
    assert "about $3.00" in shown.getvalue()


def test_a_teams_budget_binds_across_its_keys(new_client, sotto, upstream, priced):
    sotto.post("/api/teams/", json={"name": "Shop", "monthly_budget": 0.25})
    team = Team.objects.get()
    upstream.will(Say("Yes.", delay=0.05))
    clients = [new_client(team=team), new_client(team=team, monthly_budget=1000)]
    assert burst(clients * 10) == [200] * 3 + [429] * 17
    assert "team has spent" in clients[1].chat().error["message"]
    assert sotto.get("/api/teams/Shop/").json()["spent_this_month"] == pytest.approx(0.3)
    assert sum(DailyUsage.objects.values_list("cost", flat=True)) == pytest.approx(0.3)
    assert new_client().chat().status == 200
    eventually(lambda: not Reservation.objects.exists())


def test_a_run_that_began_without_a_price_finishes_under_a_new_budget(
    new_client, sotto, upstream, worker
):
    add_tool(sotto, upstream, "refund", needs_approval=True)
    upstream.will(Say(tool_calls=[call("refund")]), Raw({}), Say("Paid."))
    client = new_client("shop", allowed_tools=["refund"])
    run = client.chat(server_tools=["refund"]).run_id
    key = ApiKey.objects.get(name="shop")
    sotto.patch(f"/api/keys/{key.pk}/", json={"monthly_budget": 5}).raise_for_status()
    assert client.chat().error["code"] == "model_not_priced"
    sotto.post(f"/api/runs/{run}/approve/", json={}).raise_for_status()
    ended = eventually(Run.objects.filter(id=run).exclude(status__in=Run.UNFINISHED).first)
    assert (ended.status, ended.error) == ("completed", "")


def test_a_teams_key_keeps_its_own_budget_and_needs_a_price(new_client, priced):
    client = new_client(team=Team.objects.create(name="Shop", monthly_budget=9), monthly_budget=0.1)
    assert [client.chat().status for _ in range(2)] == [200, 429]
    assert new_client(team=Team.objects.get()).chat(model="x").error["code"] == "model_not_priced"
