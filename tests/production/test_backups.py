"""The steps of docs/backups.md, run as they are written."""

import shlex
import shutil
import subprocess

import pytest
from django.core.management import CommandError, call_command

from sotto_app.models import ApiKey
from sotto_app.models.fields import decrypt_secret, encrypt_secret
from tests.support.browser import post_sign_in
from tests.support.client import Client
from tests.support.docs import example
from tests.support.environment import clean_environment, missing
from tests.support.upstream import Say

TEXT = "An okapi \0 \ud83d"


def follow(site, step):
    run_script(site, example("backups.md", step))


def run_script(site, commands):
    script = f'sotto() {{ {shlex.join(site.command)} "$@"; }}\n{commands}'
    options = {"cwd": site.folder, "env": clean_environment(**site.variables), "text": True}
    done = subprocess.run(["bash", "-ec", script], capture_output=True, umask=0o022, **options)
    assert done.returncode == 0, done.stderr


def test_data_survives_a_restore_a_move_to_postgres_and_a_restore_there(site, upstream, postgres):
    shutil.which("sqlite3") or missing("sqlite3")
    site.variables |= {"SOTTO_DATA_DIR": site.folder / ".sotto", "UPSTREAM_BASE_URL": upstream.url}
    upstream.will(Say(TEXT))
    server = site.serve("--no-worker")
    key = server.client.post("/api/keys/", json={"name": "shop"}).json()["key"]
    run_id = Client(server.url, key).chat(TEXT, skills=["debugging"]).run_id
    server.client.post(f"/api/runs/{run_id}/feedback/", json={"score": 5}).raise_for_status()
    server.client.get("/api/runs/?q=okapi")
    skills = server.client.get("/api/skills/").json()["results"]
    follow(site, '".backup')
    server.client.chat("Said after the backup")
    server.kill()

    follow(site, '".restore')
    follow(site, "dumpdata")
    site.variables["DATABASE_URL"] = postgres.new_database()
    follow(site, "loaddata")
    follow(site, "pg_dump")
    site.variables["DATABASE_URL"] = postgres.new_database()
    follow(site, "pg_restore")
    run_script(site, "sotto runs export runs.jsonl; sotto runs export > piped.jsonl")
    for name in ("backup.sqlite3", "sotto.jsonl", "sotto.dump", "runs.jsonl", "piped.jsonl"):
        assert (site.folder / name).stat().st_mode & 0o777 == 0o600, name

    server = site.serve("--no-worker", SOTTO_ADMIN_PASSWORD="")
    shop = Client(server.url, key)
    assert [run["id"] for run in server.client.get("/api/runs/").json()["results"]] == [run_id]
    assert shop.get(f"/api/runs/{run_id}/").json()["steps"][-1]["text"] == TEXT
    assert len(shop.get("/api/runs/?q=okapi").json()["results"]) == 1
    moved = server.client.get("/api/skills/").json()["results"]
    assert [(s["name"], s["body"]) for s in moved] == [(s["name"], s["body"]) for s in skills]
    assert shop.chat().status == 200
    assert server.client.post("/api/keys/", json={"name": "next"}).status_code == 201
    assert post_sign_in(server.client).status_code == 302


def test_after_reencrypting_the_earlier_key_can_be_dropped(db, settings):
    key = ApiKey.objects.create(name="shop", sealed_webhook_secret=encrypt_secret("a secret"))
    earlier, settings.SECRET_KEY = settings.SECRET_KEY, "a new key"
    with pytest.raises(CommandError, match=f"No key opens the secret of API key {key.pk}"):
        call_command("reencrypt")
    settings.SECRET_KEY_FALLBACKS = [earlier]
    call_command("reencrypt")
    settings.SECRET_KEY_FALLBACKS = []
    assert decrypt_secret(ApiKey.objects.get().sealed_webhook_secret) == "a secret"
