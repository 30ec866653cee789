"""An improvement among crashes, colleagues, teams and erasure."""

import json
import sqlite3
import threading
from collections import Counter
from contextlib import closing
from datetime import timedelta
from io import StringIO

import pytest
from django.core.management import CommandError, call_command
from django.db import connection
from django.utils import timezone

from sotto_app.models import Improvement, Rating, Run, Skill, SkillVersion, Team
from sotto_app.services.improvements import jobs
from sotto_app.services.operations import retention
from sotto_app.services.skills import editing
from tests.support.browser import post_sign_in
from tests.support.environment import eventually
from tests.support.improving import (
    NOTE,
    RULE,
    SKILL,
    Models,
    begin,
    get_role,
    improve,
    list_requests,
    quote_and_fix,
    rate_runs,
    wait_for,
)
from tests.support.upstream import Say
from tests.support.workers import kill_worker


def hold_first(upstream, wanted):
    """Never answer the first call that `wanted` picks. Return the list that gets its body."""
    models, held = upstream.script, []

    def script(body):
        if not held and wanted(body):
            held.append(body)
            return Say("Never.", hold=threading.Event())
        return models(body)

    upstream.script = script
    return held


def list_repeats(bodies):
    return [json.loads(text) for text, n in Counter(map(json.dumps, bodies)).items() if n > 1]


def test_a_killed_worker_loses_nothing_and_repeats_no_finished_call(site, upstream):
    """The held call is the second of a staged run, whose first call must not be repeated either."""
    upstream.script, server = Models(), site.serve(UPSTREAM_BASE_URL=upstream.url)
    api = server.client
    api.post("/api/skills/", json=SKILL)
    for request in list_requests(3):
        run_id = api.chat(request, skills=["refunds"]).run_id
        api.post(
            f"/api/runs/{run_id}/feedback/", json={"score": 1, "note": NOTE}
        ).raise_for_status()
    api.post("/api/models/", json={"name": "staged", "strategy": "staged"}).raise_for_status()
    upstream.seen.clear()
    held = hold_first(upstream, lambda body: RULE in str(body) and "private notes" in str(body))
    post_sign_in(api)
    form = {"model": "staged", "proposer": "scripted", "rounds": 1}
    form["csrfmiddlewaretoken"] = api.cookies["csrftoken"]
    with closing(sqlite3.connect(site.folder / "data/sotto.sqlite3", 30)) as database:
        (pk,) = database.execute("SELECT id FROM sotto_app_skill WHERE name = 'refunds'").fetchone()
    assert api.post(f"/admin/sotto_app/skill/{pk}/improve/", data=form).is_redirect
    eventually(lambda: held, 120)
    kill_worker(site, server, "run", "improvement")
    eventually(lambda: RULE in api.get("/api/skills/refunds/?draft=true").json()["body"], 120)
    assert list_repeats(upstream.bodies) == held
    assert api.get("/api/skills/refunds/").json()["draft_version"] == 2
    assert "Traceback" not in server.output


def test_a_stopped_worker_hands_its_improvement_on(bad_runs, upstream, new_worker):
    held = hold_first(upstream, lambda body: get_role(body) == "edit")
    first, improvement = new_worker(), begin()
    eventually(lambda: held)
    first.stop()
    assert Improvement.objects.get().status == "queued"
    new_worker()
    assert wait_for(improvement).draft and list_repeats(upstream.bodies) == held


def test_cancelling_stops_the_calls_and_makes_no_draft(bad_runs, upstream, worker):
    held = hold_first(upstream, lambda body: get_role(body) == "edit")
    improvement = begin()
    eventually(lambda: held)
    jobs.cancel(improvement)
    eventually(lambda: upstream.abandoned == 1)
    worker.stop()
    assert (wait_for(improvement).status, upstream.bodies[-1]) == ("cancelled", held[0])
    assert not Run.objects.filter(status__in=Run.UNFINISHED).exists()
    assert SkillVersion.objects.count() == 1


def test_a_colleagues_draft_and_edit_are_kept(bad_runs, sotto, new_worker):
    improvement = begin()
    sotto.patch("/api/skills/refunds/", json={"description": "Money back."})
    sotto.patch("/api/skills/refunds/", json={"body": "Be slow.", "draft": True})
    new_worker()
    draft, skill = wait_for(improvement).draft, Skill.objects.get()
    assert (skill.live.body, skill.draft.body) == ("Be brief.", "Be slow.")
    skill = editing.publish(draft, editing.Author("bob", "admin"), state=skill.state)
    assert (skill.live.description, skill.live.body) == ("Money back.", f"Be brief.\n\n{RULE}")
    assert skill.draft.body == "Be slow."


def test_a_shared_skill_learns_from_one_team_and_never_quotes_it(
    skill, new_client, upstream, worker
):
    shop, lab = (Team.objects.create(name=name) for name in ("Shop", "Lab"))
    rate_runs(new_client("shop", team=shop), list_requests(3))
    rate_runs(new_client("lab", team=lab), ["A refund for the secret reactor?"])
    upstream.script = Models(quote_and_fix, RULE)
    upstream.seen.clear()
    done = improve(team_id=shop.pk)
    assert "reactor" not in str(upstream.bodies)
    assert done.edits[0]["outcome"].startswith("It quotes a user's words, and other teams")
    assert done.draft.body == f"Be brief.\n\n{RULE}"
    assert set(Run.objects.filter(origin="improvement").values_list("team", flat=True)) == {shop.pk}


def find_tables_with(word):
    def read(table):
        cursor.execute(f"SELECT * FROM {table}")
        return str(cursor.fetchall())

    with connection.cursor() as cursor:
        return [
            name for name in connection.introspection.django_table_names() if word in read(name)
        ]


@pytest.mark.parametrize("erased", ["zoe", "rater"])
def test_erasing_a_user_removes_their_words_from_it_and_its_draft(
    skill, sotto, upstream, worker, erased
):
    rate_runs(sotto, list_requests(2))
    run = Run.objects.get(pk=sotto.chat("A refund, please, for my pet quokka?", user="zoe").run_id)
    Rating.objects.record_feedback(run, 1, f"{NOTE} Wombat.", "rater")
    upstream.script = Models(quote_and_fix)
    word = {"zoe": "quokka", "rater": "Wombat"}[erased]
    assert improve().quotes and "sotto_app_improvementcase" in find_tables_with(word)
    sotto.post("/api/runs/forget/", json={"end_user": erased}).raise_for_status()
    assert find_tables_with(word) == []
    done = Improvement.objects.get()
    assert done.is_erased and "1 got better" in done.evidence
    assert done.draft.body.endswith(f"{RULE} For example: [erased]?")


def test_erasure_stops_an_improvement_that_is_under_way(bad_runs, sotto, upstream, worker):
    held = hold_first(upstream, lambda body: get_role(body) == "edit")
    begin()
    eventually(lambda: held)
    sotto.post("/api/runs/forget/", json={"end_user": "zoe"})
    eventually(lambda: upstream.abandoned)
    worker.stop()
    assert (Improvement.objects.get().status, find_tables_with("scarf")) == ("cancelled", [])


def test_retention_keeps_its_sources_until_it_expires_with_them(bad_runs, upstream, worker):
    upstream.script = Models(quote_and_fix)
    improve()
    Rating.objects.all().delete()
    long_ago = timezone.now() - timedelta(days=40)
    Run.objects.filter(id__in=bad_runs).update(created_at=long_ago)
    assert retention.prune(30) == 0
    Run.objects.update(created_at=long_ago)
    Improvement.objects.update(created_at=long_ago)
    retention.prune(30)
    assert (Run.objects.count(), find_tables_with("scarf")) == (0, [])
    assert RULE in Skill.objects.get().draft.body


def test_the_command_prints_the_evidence_without_a_worker(bad_runs, upstream):
    upstream.script, printed = Models(quote_and_fix), StringIO()
    arguments = ["skills", "improve", "refunds", "--spending-cap", "none"]
    call_command(*arguments, stdout=printed, stderr=StringIO())
    for words in ("too few cases to tell", "failed  passed", f"+{RULE}", "quotes a user's words"):
        assert words in printed.getvalue()
    assert Skill.objects.get(name="refunds").live.number == 1
    upstream.script = Models("Be kind.")
    for more, code, words in [([], 1, "No draft"), (["--team", "Shop"], 2, "no team called")]:
        with pytest.raises(CommandError, match=words) as raised:
            call_command(*arguments, *more, stdout=StringIO(), stderr=StringIO())
        assert raised.value.returncode == code
