from datetime import timedelta

import pytest
from django.db import connection
from django.utils import timezone

from sotto_app.models import ApiKey, Run, SearchEntry, UnindexedRun
from sotto_app.services.review import indexing, search
from tests.support.client import user
from tests.support.tools import add_tool
from tests.support.upstream import Say, call, refuse


def test_each_filter_finds_only_its_runs(sotto, new_client, upstream, new_upstream, found):
    plain = sotto.chat().run_id
    skill = {"name": "terse", "description": "Be terse.", "body": "Few words."}
    sotto.post("/api/skills/", json=skill)
    first = sotto.chat(skills=["terse"], user="ann", metadata={"plan": "pro", "to": "a,b"}).run_id
    sotto.patch("/api/skills/terse/", json={"body": "Fewer."})
    second = sotto.chat(skills=["terse"], model="other", metadata={"plan": "pro"}).run_id
    add_tool(sotto, new_upstream())
    upstream.will(
        Say(tool_calls=[call("look", "a"), call("look", "b")]), Say("Done."), refuse("No.")
    )
    tooled, failed = sotto.chat(server_tools=["look"]).run_id, new_client("app").chat().run_id
    Run.objects.filter(id=plain).update(duration_ms=90_000, cost=0.5)
    sotto.post(f"/api/runs/{first}/feedback/", json={"score": 1})
    today = timezone.now().date()

    assert found() == [failed, tooled, second, first, plain]
    assert found(status="failed") == found(key=ApiKey.objects.get(name="app").pk) == [failed]
    assert found(model="other") == found(skill="terse", version=2) == [second]
    assert found(skill="terse") == found(metadata="plan=pro") == [second, first]
    assert found(skill="terse@1") == found(end_user="ann") == found(score="low") == [first]
    assert found(metadata="to=a,b, plan=pro", skill="terse", q="four") == [first]
    assert found(tool="look") == [tooled]
    assert found(min_seconds=89) == found(min_cost=0.1, max_cost=0.5) == found(q=plain) == [plain]
    assert found(score="unrated", max_seconds=89) == [failed, tooled, second]
    assert found(since=str(today - timedelta(1)), until=str(today), tool="look") == [tooled]
    assert found(until=str(today - timedelta(2))) == found(since="9999-12-31") == []


def test_a_range_that_holds_many_runs_finds_the_same(sotto, found, monkeypatch):
    monkeypatch.setattr(search, "MAX_SORTED", 1)
    ids = [sotto.chat().run_id for _ in range(3)]
    Run.objects.filter(id=ids[1]).update(duration_ms=90_000)
    assert found(max_seconds=89) == [ids[2], ids[0]]


def test_search_covers_the_request_the_thinking_and_the_answer(sotto, upstream, found):
    sotto.chat()
    upstream.will(Say("<thinking>Refunds are not due.</thinking>Café 退款政策 हिन्दी"))
    run = sotto.chat("Where is order_1042?").run_id
    for words in ("WHERE order", "1042", "refund", "not", "cafe", "退款", "हिन्दी", "order café"):
        assert found(q=words) == [run], words
    assert found(q="order zebra") == found(q="款退") == []


def test_a_quoted_phrase_matches_only_its_words_in_order(sotto, upstream, found):
    upstream.will(Say("It was NOT\nrefunded: 退款政策."), Say("Refunded, not kept. 政策退款"))
    said, apart = sotto.chat("Café au lait?").run_id, sotto.chat("Is it not").run_id
    assert found(q="not refunded") == [apart, said]
    for text in (
        '"not refunded"',
        "“not refunded” lait",
        '"cafe au" "was not"',
        '"款政"',
        '"退款政策"',
    ):
        assert found(q=text) == [said], text
    assert found(q='"not refund"') == found(q='"not refunded" kept') == []


def test_a_rare_phrase_of_common_words_is_reached_by_paging(sotto, reviewer, monkeypatch):
    monkeypatch.setattr(search, "PHRASE_BATCH", 1)
    monkeypatch.setattr(search, "MAX_PHRASE_CANDIDATES", 2)
    oldest, *_ = [sotto.chat(text).run_id for text in ("red fox", "fox red", "fox red")]
    first = sotto.get("/api/runs/", params={"search": '"red fox"'}).json()
    assert first["results"] == []
    assert [run["id"] for run in sotto.get(first["next"]).json()["results"]] == [oldest]
    assert 'rel="next"' in reviewer.get("/admin/sotto_app/run/", {"q": '"red fox"'}).text


def test_any_search_text_is_only_words(sotto, found):
    run = sotto.chat("near and or\0 not \ud83d").run_id
    for text in ('"near', "NEAR(and or)", "and* OR", "near:* & !not", "\0near", "^near'; --"):
        assert found(q=text) == [run], text
    for text in ('"', "*", "\0", "\\", "%", "-", "words: x", "x " * 2000, "y" * 5000):
        assert found(q=text) == [], text


def test_a_turn_is_found_only_by_what_is_new_in_it(sotto, found):
    history = [user("apples"), {"role": "assistant", "content": "Yes."}, user("pears")]
    first = sotto.chat(history)
    second = sotto.chat([*history, first.message, user("plums")])
    assert found(q="apples pears") == [first.run_id]
    assert found(q="plums") == [second.run_id]


def test_a_huge_request_is_indexed_as_far_as_the_limit(sotto, found):
    run = sotto.chat(" ".join(f"w{number}x" for number in range(200_000)), skills=[]).run_id
    assert found(q="w40000x four") == [run]
    assert found(q="w199999x") == []


def test_a_forgotten_run_leaves_no_word_in_the_index(sotto):
    first = sotto.chat("quinces")
    second = sotto.chat([user("quinces"), first.message, user("medlars")])
    indexing.catch_up()
    for run in (first, second):
        indexing.forget([run.run_id])
        Run.objects.filter(id=run.run_id).delete()
    assert not SearchEntry.objects.exists()
    if connection.vendor == "sqlite":
        with connection.cursor() as cursor:
            cursor.execute("SELECT rowid FROM sotto_app_search('quinces OR medlars')")
            assert cursor.fetchall() == []


def test_a_request_indexes_nothing(sotto):
    sotto.chat()
    assert (UnindexedRun.objects.count(), SearchEntry.objects.count()) == (1, 0)


@pytest.mark.parametrize("filters", [{}, {"search": "four"}, {"metadata": "a=b"}])
def test_pages_lead_through_every_run_and_back(sotto, filters, monkeypatch):
    monkeypatch.setattr(search, "FIRST_WINDOW", 1)
    ids = [sotto.chat(metadata={"a": "b"}).run_id for _ in range(5)][::-1]
    pages = [sotto.get("/api/runs/", params=filters | {"page_size": 2}).json()]
    for way in ("next", "previous"):
        while pages[-1][way]:
            pages.append(sotto.get(pages[-1][way]).json())
    seen = [[run["id"] for run in page["results"]] for page in pages]
    assert seen == [ids[:2], ids[2:4], ids[4:], ids[2:4], ids[:2]]


def test_a_bad_filter_is_named(sotto, reviewer):
    bad = {"status": "odd", "key": "9" * 30, "since": "soon", "min_cost": "nan", "metadata": "x"}
    for name, value in (bad | {"version": "1", "conversation": "\0"}).items():
        response = sotto.get("/api/runs/", params={name: value})
        assert (response.status_code, list(response.json())) == (400, [name])
        assert 'role="alert"' in reviewer.get("/admin/sotto_app/run/", {name: value}).text
