"""Syncing from a real git repository."""

import hmac
import io
import os
import shutil
import ssl
import subprocess
import threading
from base64 import b64encode
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from django.contrib.auth.models import Permission, User
from django.core.management import CommandError, call_command
from django.utils import timezone

from sotto_app.models import AuditEntry, Skill, SkillSource, SkillVersion
from tests.support.environment import eventually

BODY = "First.\n\nSecond.\n\nThird."


class Repository:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        self.git("init", "--initial-branch=main")

    def git(self, *arguments, **options):
        command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *arguments]
        return subprocess.check_output(command, cwd=self.folder, **options).decode().strip()

    def write(self, name, body=BODY, description=None):
        file = self.folder / "skills" / name / "SKILL.md"
        file.parent.mkdir(parents=True, exist_ok=True)
        head = f"# A comment.\nname: {name}\ndescription: {description or f'Does {name}.'}"
        file.write_text(f"---\n{head}\n---\n\n{body}\n")
        return file

    def commit(self, *options):
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message=Change", *options)
        return self.git("rev-parse", "HEAD")


@pytest.fixture
def repository(tmp_path, sotto):
    made = Repository(tmp_path / "repository")
    made.write("haiku")
    made.write("other", "Other.")
    made.commit()
    source = {"name": "team", "url": made.folder.as_uri(), "ref": "main", "path": "skills/"}
    assert sotto.post("/api/skill-sources/", json=source | {"publish": True}).status_code == 201
    return made


@pytest.fixture
def sync(sotto, repository):
    def commit_and_sync(*options):
        repository.commit(*options)
        response = sotto.post("/api/skill-sources/team/sync/")
        assert response.status_code == 200, response.text
        return response.json()

    return commit_and_sync


def change_source(sotto, **fields):
    response = sotto.patch("/api/skill-sources/team/", json=fields)
    assert response.status_code == 200, response.text


def read(sotto, name="haiku", **query):
    return sotto.get(f"/api/skills/{name}/", params=query).json()


def test_skills_arrive_with_their_files_and_commit(sotto, repository, sync):
    folder = repository.write("haiku").parent
    (folder / "run.sh").write_text("echo hi")
    (folder / "link").symlink_to("run.sh")
    report = sync()
    assert report["added"] == ["haiku", "other"]
    assert [problem["path"] for problem in report["problems"]] == ["skills/haiku/link"]
    skill = read(sotto)
    assert (skill["files"], skill["draft"], skill["scripts_enabled"]) == (["run.sh"], False, False)
    assert skill["commit"] == repository.git("rev-parse", "HEAD")
    assert sync()["changed"] == [] and SkillVersion.objects.count() == 2


def test_changes_wait_as_one_draft_until_they_are_published(sotto, repository, sync):
    change_source(sotto, publish=False)
    sync()
    assert read(sotto)["draft"]
    sotto.patch("/api/skills/haiku/", json={"version": 1})
    repository.write("haiku", BODY.replace("First", "1"))
    sync()
    sotto.patch("/api/skills/haiku/", json={"description": "Edited here."})
    repository.write("haiku", "1.\n\nSecond.\n\n3.")
    commit = sync()["commit"]
    assert read(sotto)["body"] == BODY
    draft = read(sotto, draft=True)
    assert (draft["body"], draft["commit"]) == ("1.\n\nSecond.\n\n3.", commit)
    assert draft["description"] == "Edited here."
    change_source(sotto, publish=True)
    sync()
    assert not read(sotto, "other")["draft"]


def test_edits_on_both_sides_merge_and_the_patch_applies(sotto, repository, sync, admin_client):
    sync()
    sotto.patch("/api/skills/haiku/", json={"body": BODY.replace("First", "Here")})
    file = repository.write("haiku", BODY.replace("Third", "There"))
    assert sync()["changed"] == ["haiku"]
    assert read(sotto)["body"] == "Here.\n\nSecond.\n\nThere."

    page = f"/admin/sotto_app/skill/{Skill.objects.get(name='haiku').pk}/"
    assert "as a patch" in admin_client.get(f"{page}change/").text
    repository.git("apply", input=admin_client.get(f"{page}patch/").content)
    assert "# A comment." in file.read_text() and "Here.\n\nSecond.\n\nThere." in file.read_text()
    sotto.patch("/api/skills/haiku/", json={"description": "Edited here."})
    sync()
    repository.git("apply", input=admin_client.get(f"{page}patch/").content)
    sync()
    assert "same as the file" in admin_client.get(f"{page}change/").text


@pytest.mark.parametrize("publish", [True, False])
def test_a_clash_keeps_both_texts(sotto, repository, sync, publish):
    sync()
    change_source(sotto, publish=publish)
    sotto.patch("/api/skills/haiku/", json={"body": "Mine."})
    repository.write("haiku", "Theirs.")
    assert sync()["clashing"] == ["haiku"]
    assert read(sotto, draft=True)["body"] == "Mine."
    assert Skill.objects.get(name="haiku").file_version.body == "Theirs."


def test_a_rename_a_deletion_and_a_force_push_lose_nothing(sotto, repository, sync):
    sync()
    sotto.patch("/api/skills/haiku/", json={"keywords": ["verse"]})
    shutil.rmtree(repository.folder / "skills/haiku")
    repository.write("poems")
    assert sync()["changed"] == ["poems"]
    assert read(sotto, "poems")["keywords"] == ["verse"] and Skill.objects.count() == 2

    shutil.rmtree(repository.folder / "skills/poems")
    assert sync()["switched_off"] == ["poems"]
    assert not read(sotto, "poems")["enabled"]

    repository.git("reset", "--hard", "HEAD~1")
    repository.write("poems", "Rewritten.")
    sync("--amend")
    skill = read(sotto, "poems")
    assert (skill["enabled"], skill["body"], skill["keywords"]) == (True, "Rewritten.", ["verse"])
    assert SkillVersion.objects.filter(name="haiku", body=BODY).exists()
    sotto.delete("/api/skill-sources/team/")
    assert read(sotto, "poems") == skill


def test_a_skill_written_here_is_not_replaced_by_its_namesake(sotto, repository, sync):
    sotto.post("/api/skills/", json={"name": "haiku", "description": "Mine.", "body": "Mine."})
    assert sync()["clashing"] == ["haiku"]
    shutil.rmtree(repository.folder / "skills/haiku")
    sync()
    assert (read(sotto)["body"], read(sotto)["enabled"]) == ("Mine.", True)


def test_a_repository_that_cannot_be_read_changes_nothing(sotto, repository, sync, configure):
    sync()
    repository.write("haiku").write_text("No frontmatter.")
    assert "frontmatter" in sync()["problems"][0]["message"]

    def fail(cause):
        assert cause in sotto.post("/api/skill-sources/team/sync/").json()["detail"]
        assert cause in sotto.get("/api/skill-sources/team/").json()["error"]

    change_source(sotto, path="moved")
    fail("no SKILL.md in moved")
    change_source(sotto, path="", ref="absent")
    fail("couldn't find remote ref")
    change_source(sotto, ref="")
    (repository.write("other", "New.").parent / "large").write_bytes(os.urandom(200_000))
    repository.commit()
    configure(SOTTO_MAX_IMPORT_BYTES=100_000)
    fail("SOTTO_MAX_IMPORT_BYTES")
    configure(SOTTO_MAX_IMPORT_BYTES=10**6, SOTTO_MAX_IMPORT_FILES=2)
    fail("2 files")
    shutil.rmtree(repository.folder)
    fail("git failed")
    with pytest.raises(CommandError):
        call_command("skills", "sync", stderr=io.StringIO())
    assert SkillVersion.objects.count() == 2 and read(sotto)["enabled"]


def test_no_hook_or_submodule_runs(sotto, repository, tmp_path, monkeypatch):
    commit = repository.commit()
    repository.git("update-index", "--add", "--cacheinfo", f"160000,{commit},skills/haiku/module")
    repository.git("commit", "--quiet", "--message=Add a submodule")
    hooks = repository.folder / ".git/hooks"
    for name in ("post-checkout", "reference-transaction"):
        (hooks / name).write_text(f"#!/bin/sh\ntouch {tmp_path}/ran")
        (hooks / name).chmod(0o755)
    monkeypatch.setenv("GIT_TEMPLATE_DIR", str(hooks.parent))
    call_command("skills", "sync", "team", stdout=io.StringIO(), stderr=(errors := io.StringIO()))
    assert "Submodules are not fetched" in errors.getvalue()
    assert read(sotto)["body"] == BODY and not (tmp_path / "ran").exists()


def test_a_worker_syncs_for_a_signed_webhook_a_timer_and_a_dead_worker(sotto, repository, worker):
    address, secret = "/api/skill-sources/team/webhook/", b"0123456789abcdef"

    def call_webhook(key):
        signature = "sha256=" + hmac.new(key, b"{}", "sha256").hexdigest()
        headers = {"X-Hub-Signature-256": signature, "Authorization": ""}
        return sotto.post(address, content=b"{}", headers=headers).status_code

    assert call_webhook(b"") == 403
    change_source(sotto, webhook_secret=secret.decode())
    assert (call_webhook(b"wrong"), call_webhook(secret)) == (403, 202)
    source, past = SkillSource.objects.all(), timezone.now() - timedelta(seconds=1)
    eventually(source.exclude(commit="").exists)
    for change in {"due_at": past}, {"status": "running", "lease_expires_at": past}:
        commit = repository.commit()
        source.update(**change)
        eventually(source.filter(commit=commit, due_at__gt=timezone.now()).exists)


@pytest.mark.parametrize(
    "fields",
    [
        *({"url": url} for url in ("http://127.0.0.1/a", "/srv/a", "-a", "ext::a", "ssh://-a/b")),
        {"url": "https://user:secret@127.0.0.1/a"},
        {"url": "git@127.0.0.1:a"},  # It needs a key.
        {"ref": "--all"},
        {"ref": "main:other"},
        {"path": "../up"},
    ],
)
def test_bad_settings_are_refused(sotto, fields):
    source = {"name": "team", "url": "https://127.0.0.1/a"} | fields
    response = sotto.post("/api/skill-sources/", json=source)
    assert response.status_code == 400 and "secret" not in response.text


def test_only_a_superuser_sets_up_a_local_repository(repository, reviewer, admin_client):
    User.objects.get(username="Reviewer").user_permissions.add(
        Permission.objects.get(codename="add_skillsource")
    )
    form = {"name": "local", "url": repository.folder.as_uri(), "interval_minutes": 0}
    assert "Only a superuser" in reviewer.post("/admin/sotto_app/skillsource/add/", form).text
    page = admin_client.post("/admin/sotto_app/skillsource/add/", form, follow=True)
    assert "2 added" in page.text


@pytest.fixture
def https_url(repository, tmp_path, monkeypatch):
    """Serve the repository by git's own backend, to the token `sesame`."""
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem"
    names = "-out cert.pem -subj /CN=localhost -addext subjectAltName=DNS:localhost"
    subprocess.run(f"{request} {names}".split(), cwd=tmp_path, check=True, capture_output=True)
    monkeypatch.setenv("GIT_SSL_CAINFO", str(tmp_path / "cert.pem"))

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            if (
                self.headers["Authorization"]
                != f"Basic {b64encode(b'x-access-token:sesame').decode()}"
            ):
                return self.send_error(401)
            path, _, query = self.path.partition("?")
            variables = {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": self.command}
            variables |= {"GIT_PROJECT_ROOT": str(tmp_path), "GIT_HTTP_EXPORT_ALL": "1"}
            variables["CONTENT_TYPE"] = self.headers.get("Content-Type", "")
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = subprocess.check_output(["git", "http-backend"], input=body, env=variables)
            length = len(reply.partition(b"\r\n\r\n")[2])
            return self.wfile.write(
                b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n%s" % (length, reply)
            )

        do_GET = do_POST

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    with HTTPServer(("127.0.0.1", 0), Handler) as host:
        host.socket = context.wrap_socket(host.socket, server_side=True)
        threading.Thread(target=host.serve_forever, args=[0.02], daemon=True).start()
        yield f"https://localhost:{host.server_port}/repository"
        host.shutdown()


def test_https_needs_an_allowed_address_and_its_token(sotto, https_url, sync, configure):
    change_source(sotto, url=https_url, token="wrong")
    assert "SOTTO_ALLOWED_NETWORKS" in sotto.post("/api/skill-sources/team/sync/").text
    configure(SOTTO_ALLOWED_NETWORKS=["127.0.0.1"])
    assert "refused the token" in sotto.post("/api/skill-sources/team/sync/").text
    change_source(sotto, token="sesame")
    assert sync()["added"] == ["haiku", "other"]
    logged = AuditEntry.objects.filter(subject="skill source team", action="changed").values()
    assert len(logged) == 2
    stored = [*SkillSource.objects.values(), *logged, sotto.get("/api/skill-sources/").text]
    assert "sesame" not in str(stored)
    assert sotto.patch("/api/skill-sources/team/", json={"url": f"{https_url}2"}).status_code == 400
