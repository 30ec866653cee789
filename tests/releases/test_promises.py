"""What a release offered goes on working, and what it stored goes on opening."""

import gzip
import json

import pytest
from django.core.management import call_command

from tests.releases.names import SNAPSHOT, public_names
from tests.releases.record import HERE, SECRET_KEY, script
from tests.support.browser import post_sign_in
from tests.support.client import Client
from tests.support.environment import eventually


def test_no_public_name_is_lost_and_none_appears_unnoticed():
    recorded, offered = set(SNAPSHOT.read_text().splitlines()), set(public_names())
    assert not recorded - offered, "Programs may depend on these."
    assert not offered - recorded, "If these are meant, run `python -m tests.releases.record`."


def test_the_migrations_match_the_models(db):
    call_command("makemigrations", "--check", "--dry-run")


def as_recorded(now, then):
    """What is said now, less the fields that have been added since."""
    if isinstance(then, dict) and isinstance(now, dict):
        return {name: as_recorded(now.get(name), then[name]) for name in then}
    if isinstance(then, list) and isinstance(now, list) and len(now) == len(then):
        return list(map(as_recorded, now, then))
    return now


@pytest.mark.parametrize("version", sorted(file.stem for file in HERE.glob("*.json")))
def test_a_releases_database_opens_whole_and_its_work_goes_on(site, upstream, version):
    known = json.loads((HERE / f"{version}.json").read_text())
    for folder in ("data", "skills"):
        (site.folder / folder).mkdir()
    database = gzip.decompress((HERE / f"{version}.sqlite3.gz").read_bytes())
    (site.folder / "data" / "sotto.sqlite3").write_bytes(database)
    site.variables |= {"SECRET_KEY": SECRET_KEY, "UPSTREAM_BASE_URL": upstream.url}
    upstream.script = script
    server = site.serve()
    admin, shop = server.client, Client(server.url, known["key"])

    for key in known["said"]["keys"]:
        del key["spent_this_month"]
    for name, then in known["said"].items():
        assert as_recorded(admin.get(f"/api/{name}/").json()["results"], then) == then
    response = shop.get(f"/v1/responses/{known['response']['id']}").json()
    assert response["output"] == known["response"]["output"]
    assert len(admin.get("/api/runs/?search=teapot").json()["results"]) == 1
    post_sign_in(admin)
    pages = ["evaluation/1/change", *(f"run/{run['id']}" for run in known["said"]["runs"])]
    assert {admin.get(f"/admin/sotto_app/{page}/").status_code for page in pages} == {200}
    assert site.run("reencrypt").returncode == 0

    admin.post(f"/api/runs/{known['paused']}/reject/", json={}).raise_for_status()
    eventually(
        lambda: shop.get(f"/api/runs/{known['paused']}/").json()["status"] == "completed", 60
    )
