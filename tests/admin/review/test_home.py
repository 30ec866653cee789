import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from django.contrib import admin
from django.contrib.auth.models import Group
from django.core.management import call_command
from django.db import connection

from benchmarks.seeding import seed_runs
from sotto_app.admin.pages import build_sidebar
from sotto_app.models import Model, Run, SearchEntry, Tally
from sotto_app.services.review import indexing
from tests.support.environment import eventually
from tests.support.upstream import refuse


def test_with_nothing_stored_it_shows_a_first_call(sotto, reviewer):
    assert "curl http://localhost/v1/chat/completions" in reviewer.get("/admin/").text
    sotto.chat()
    assert "curl" not in reviewer.get("/admin/").text


@pytest.mark.parametrize("period", ["day", "month"])
def test_runs_that_just_ended_are_counted_by_model_and_skill(sotto, reviewer, upstream, period):
    Model.objects.create(name="priced", input_price=1000, output_price=0)
    sotto.post("/api/skills/", json={"name": "terse", "description": "Terse.", "body": "Brief."})
    sotto.chat(model="priced", skills=["terse"])
    reviewer.get("/admin/")
    upstream.will(refuse("No."))
    sotto.chat(model="priced")
    tables = reviewer.get("/admin/", {"period": period}).context["tables"]
    sums = {
        name: (s.runs, s.failures, s.tokens, s.cost) for rows in tables.values() for name, s in rows
    }
    assert sums == {"priced": (2, 1, 27, 0.02), "terse": (1, 0, 27, 0.02)}


def test_p50_and_p95_are_within_a_twentieth(reviewer):
    seed_runs(100, indexed=False)
    for number, id in enumerate(Run.objects.values_list("id", flat=True), 1):
        Run.objects.filter(id=id).update(duration_ms=number * 1000, status="completed", model="m")
    Run.objects.update(created_at=Run.objects.first().created_at)
    ((_, sums),) = reviewer.get("/admin/", {"period": "week"}).context["tables"]["model"]
    assert (sums.p50_seconds, sums.p95_seconds) == pytest.approx((50, 95), rel=0.05)


def test_indexers_side_by_side_count_each_run_once(transactional_db):
    def index(batch):
        indexing.catch_up(float("inf"), batch)
        connection.close()

    seed_runs(120, indexed=False)
    with ThreadPoolExecutor() as threads:
        list(threads.map(index, (10, 15, 20)))
    assert sum(tally.runs for tally in Tally.objects.filter(span="day", subject="model")) == 120


def test_a_worker_indexes_a_full_batch_unasked(worker):
    seed_runs(indexing.BATCH, indexed=False)
    eventually(lambda: SearchEntry.objects.count() == indexing.BATCH)


def test_skills_that_never_fire_are_listed(sotto, member):
    for name in ("used", "unused"):
        sotto.post("/api/skills/", json={"name": name, "description": "A skill.", "body": "Brief."})
    sotto.chat(skills=["used"])
    page = member("Skill author").get("/admin/").text
    assert re.findall(r'class="review-skill"[^>]*>(\w+)', page) == ["unused"]


ADMINISTERED = {
    "skillsource",
    "team",
    "auditentry",
    "providergroup",
}  # Only superusers have these.
TEST = {"Playground", "Test sets", "Evaluations"}
PAGES = {
    "Skill author": {"Skills", "Judges", *TEST},
    "Reviewer": {"Runs", "Sessions", "Judges", *TEST},
    "Approver": {"Runs", "Sessions"},
    "Operator": {"Upstreams", "Models", "API keys", "Tools", "MCP servers", "Memory"},
}


@pytest.mark.parametrize("group", PAGES)
def test_a_group_sees_only_its_own_pages(sotto, member, group, admin_user):
    client, run = member(group), sotto.chat("A private question").run_id
    home, everything = client.get("/admin/").text, build_sidebar(SimpleNamespace(user=admin_user))
    for page in (page for section in everything for page in section["items"]):
        title, url, is_own = page["title"], page["link"], page["title"] in PAGES[group]
        if url != "/admin/":
            assert (f'href="{url}"' in home) == is_own, title
            assert client.get(url, follow=True).status_code == (200 if is_own else 403), title
    for tail in (
        f"{run}/",
        f"{run}/live/",
        f"{run}/steps/0/request/",
        f"{run}/messages/",
        "export/",
    ):
        status = client.get(f"/admin/sotto_app/run/{tail}").status_code
        assert status == (200 if group in ("Reviewer", "Approver") else 403), tail
    assert client.get(f"/admin/sessions/{run}/").status_code == status
    for action in ("rate", "cancel", "decide"):
        status = client.post(f"/admin/sotto_app/run/{run}/{action}/").status_code
        assert status == (
            302 if group == ("Reviewer" if "rate" in action else "Approver") else 403
        ), action


def test_every_page_of_sottos_own_belongs_to_a_group(db):
    held = set(Group.objects.values_list("permissions__content_type__model", flat=True))
    registered = (model._meta for model in admin.site._registry)
    assert {
        meta.model_name for meta in registered if meta.app_label == "sotto_app"
    } <= held | ADMINISTERED


def test_a_changed_group_is_left_alone_by_an_upgrade(transactional_db):
    Group.objects.get(name="Reviewer").permissions.clear()
    call_command("migrate", verbosity=0)
    assert not Group.objects.get(name="Reviewer").permissions.exists()
