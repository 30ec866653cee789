"""One log of who changed what, without secrets."""

from io import StringIO

from django.contrib.auth.models import Group, User
from django.core.management import call_command

from sotto_app.models import AuditEntry

SECRET = "a-secret-0123456789"


def find_latest(sotto):
    entry = sotto.get("/api/audit/").json()["results"][0]
    return entry["source"], entry["action"], entry["subject"], entry["changes"], entry["actor"]


def test_the_admin_the_api_and_commands_write_to_one_log(sotto, admin_client):
    admin_client.post("/admin/sotto_app/team/add/", {"name": "Shop"})
    assert find_latest(sotto) == ("admin", "added", "team Shop", {"name": ["", "Shop"]}, "admin")
    for _ in range(2):  # The second changes nothing.
        sotto.patch("/api/teams/Shop/", json={"monthly_budget": 5})
    *entry, actor = find_latest(sotto)
    assert entry == ["api", "changed", "team Shop", {"monthly_budget": [None, 5]}]
    assert "(administrator)" in actor
    call_command("keys", "create", "app", "--team", "Shop", stdout=StringIO(), stderr=StringIO())
    source, action, subject, changes, _ = find_latest(sotto)
    assert (source, action, subject) == ("command", "added", "API key app")
    assert changes["team"] == [None, "Shop"]
    assert "monthly_budget: none → 5" in admin_client.get("/admin/sotto_app/auditentry/").text


def test_roles_deletions_and_published_skills_are_logged(sotto):
    User.objects.create_user("ann").groups.add(Group.objects.get(name="Approver"))
    assert find_latest(sotto)[2:4] == ("user ann", {"groups": [None, ["Approver"]]})
    sotto.post("/api/skills/", json={"name": "tidy", "description": "Tidying.", "body": "Neat."})
    sotto.patch("/api/skills/tidy/", json={"body": "Neater."})
    assert find_latest(sotto)[3] == {"live": ["tidy@1", "tidy@2"]}
    sotto.post("/api/teams/", json={"name": "Shop"}), sotto.delete("/api/teams/Shop/")
    assert find_latest(sotto)[1:3] == ("deleted", "team Shop")


def test_no_secret_is_logged(sotto, upstream):
    url = f"{upstream.origin}/{SECRET}?token={SECRET}"
    made = [
        sotto.post(
            "/api/upstreams/", json={"name": "u", "base_url": upstream.url, "api_key": SECRET}
        ),
        sotto.post("/api/tools/", json={"name": "t", "url": url, "headers": {"X-Key": SECRET}}),
        sotto.post("/api/keys/", json={"name": "k", "webhook_url": url}),
    ]
    assert [reply.status_code for reply in made] == [201] * 3
    User.objects.create_user("ann", password=SECRET)
    log = str(list(AuditEntry.objects.values()))
    assert all(field in log for field in ("sealed_api_key", "sealed_headers", "digest", "password"))
    assert not any(
        text in log for text in (SECRET, "sk-sotto", "whsec_", "gAAAA", "md5$", "pbkdf2")
    )


def test_an_edit_of_a_skill_source_is_logged(sotto):
    source = {"name": "ours", "url": "https://127.0.0.1:1/skills.git", "interval_minutes": 0}
    sotto.post("/api/skill-sources/", json=source).raise_for_status()
    sotto.patch("/api/skill-sources/ours/", json={"publish": True})
    assert find_latest(sotto)[1:4] == ("changed", "skill source ours", {"publish": [False, True]})
