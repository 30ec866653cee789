import asyncio
import io
import json
import shutil
import subprocess
import zipfile
from hashlib import sha256

import httpx2
import pytest
from mcp import Client as McpClient

from sotto_app.models import ApiKey, Skill, SkillVersion, Team
from tests.support.client import user
from tests.support.environment import clean_environment, missing
from tests.support.scripts import import_skill

INDEX = "/.well-known/agent-skills/index.json"


@pytest.fixture
def shop(sotto, new_client):
    """Return an ordinary key's client, with skills of every kind stored."""
    client = new_client("shop", allowed_models=["gpt-5"])
    client.id, other = (ApiKey.objects.get(name=name).pk for name in ("shop", "administrator"))
    import_skill(sotto, {"references/guide.md": "The guide."})
    kinds = {
        "open": {"public": True},
        "own": {"only_keys": [client.id], "description": "Write haiku poems."},
        "for-gpt": {"only_models": ["gpt-*"]},
        "for-claude": {"only_models": ["claude-*"]},
        "foreign": {"only_keys": [other], "public": True, "description": "Write haiku poems."},
        "off": {"enabled": False, "public": True},
        "draft": {"draft": True, "public": True},
    }
    for name, fields in kinds.items():
        skill = {"name": name, "description": "Does a job.", "body": f"Text of {name}."}
        sotto.post("/api/skills/", json=skill | fields).raise_for_status()
    sotto.patch("/api/skills/open/", json={"draft": True, "body": "Unpublished."})
    return client


@pytest.fixture
def address(sotto, shop):
    return sotto.post(f"/api/keys/{shop.id}/catalog/").json()["url"]


def get(url, **options):
    return httpx2.get(url, trust_env=False, **options)


def list_names(response):
    return [skill["name"] for skill in response.json()["skills"]]


def test_each_caller_sees_only_the_published_skills_that_it_may_use(
    server, shop, address, new_client
):
    assert list_names(get(server + INDEX)) == ["open"]
    assert list_names(new_client(hide_reasoning=True).get(INDEX)) == ["open"]
    assert list_names(shop.get(INDEX)) == ["for-gpt", "kit", "open", "own"]
    assert get(address + INDEX).json() == shop.get(INDEX).json()
    assert get(server + INDEX, headers={"Authorization": "Bearer wrong"}).status_code == 401
    for base, name in (server, "kit"), (server, "draft"), (address, "foreign"), (address, "off"):
        assert get(f"{base}/.well-known/agent-skills/{name}.zip").status_code == 404


def test_a_teams_skill_is_listed_only_for_its_keys(shop, new_client):
    team = Team.objects.create(name="sales")
    skill = Skill.objects.get(name="kit")
    skill.team = team
    skill.save()
    assert "kit" in list_names(new_client(team=team).get(INDEX))
    assert "kit" not in list_names(shop.get(INDEX))


def test_an_archive_has_its_digest_and_no_draft_or_keys_name(address):
    texts = {}
    for skill in get(address + INDEX).json()["skills"]:
        data = get(f"{address}/.well-known/agent-skills/{skill['url']}").content
        assert skill["digest"] == f"sha256:{sha256(data).hexdigest()}"
        texts[skill["name"]] = zipfile.ZipFile(io.BytesIO(data)).read("SKILL.md").decode()
    assert "Text of open." in texts["open"] and "shop" not in texts["own"]


def test_restoring_a_version_does_not_make_a_skill_public_again(server, sotto, shop, admin_client):
    first = SkillVersion.objects.get(name="open", number=1)
    sotto.patch("/api/skills/open/", json={"public": False, "body": "Later."})
    first.skill.refresh_from_db()
    admin_client.post(
        f"/admin/sotto_app/skill/versions/{first.pk}/publish/", {"state": first.skill.state}
    )
    assert sotto.get("/api/skills/open/").json()["body"] == first.body
    assert list_names(get(server + INDEX)) == []


def test_a_private_address_is_no_key_is_not_logged_and_can_be_withdrawn(
    server, sotto, shop, address, admin_client, caplog, settings
):
    token = address.rpartition("/")[2]
    assert (
        get(f"{server}/v1/models", headers={"Authorization": f"Bearer {token}"}).status_code == 401
    )
    assert get(f"{address}/v1/models").status_code == 404
    formatter = settings.LOGGING["formatters"]["safe"]["()"](False, [])
    assert formatter.format(caplog.records[-1]) == "Not Found: /catalog/[secret]/v1/models"

    page = admin_client.post(f"/admin/sotto_app/apikey/{shop.id}/catalog/", {"issue": ""})
    second = server + "/catalog/" + page.text.split("/catalog/")[1][:48]
    assert [get(each + INDEX).status_code for each in (address, second)] == [404, 200]
    sotto.delete(f"/api/keys/{shop.id}/catalog/")
    assert get(second + INDEX).status_code == 404
    third = sotto.post(f"/api/keys/{shop.id}/catalog/").json()["url"]
    sotto.delete(f"/api/keys/{shop.id}/")
    assert get(third + INDEX).status_code == 404


def call_mcp(url, *calls, **options):
    async def call_all():
        async with McpClient(url, **options) as client:
            return [await client.call_tool(name, arguments) for name, arguments in calls]

    return asyncio.run(call_all())


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_the_mcp_client_finds_and_reads_a_skill(server, address, mode):
    found, read, file, foreign = call_mcp(
        f"{address}/mcp",
        ("find_skills", {"request": "Write haiku poems about rain"}),
        ("read_skill", {"name": "kit"}),
        ("read_skill_file", {"skill": "kit", "path": "references/guide.md"}),
        ("read_skill", {"name": "foreign"}),
        mode=mode,
    )
    skills = json.loads(found.content[0].text)["skills"]
    assert [skill["name"] for skill in skills if skill["fits"]] == ["own"]
    assert json.loads(read.content[0].text)["files"] == ["references/guide.md"]
    assert file.content[0].text == "The guide."
    assert foreign.is_error and "foreign" not in found.content[0].text
    listed, private = call_mcp(
        f"{server}/mcp", ("list_skills", {}), ("read_skill", {"name": "kit"})
    )
    assert json.loads(listed.content[0].text)["total"] == 1 and private.is_error


CLAUDE_CODE = (
    "The following skills are available for use with the Skill tool:\n\n- a: A.\n- {}: B.\n"
)
CODEX = (
    "## Skills\n### Available skills\n- a: A. (file: a/SKILL.md)\n- {}: B.\n### How to\n- own: x"
)
OPENCODE = "<available_skills>\n  <skill>\n    <name>{}</name>\n  </skill>\n</available_skills>"


@pytest.mark.parametrize(
    "listing", [CLAUDE_CODE, CODEX, OPENCODE], ids=["claude", "codex", "opencode"]
)
def test_an_agent_does_not_get_a_skill_that_it_lists(shop, upstream, listing):
    def is_given(*messages, **fields):
        shop.chat([*messages, user("Write haiku poems")], model="gpt-5", **fields)
        return "Text of own." in str(upstream.bodies[-1])

    system, tool = {"role": "system"}, {"name": "skill", "description": listing.format("own")}
    assert is_given(system | {"content": listing.format("own-style")})
    assert not is_given(system | {"content": listing.format("own")})
    assert not is_given(user(f"<system-reminder>{listing.format('own')}</system-reminder>"))
    assert not is_given(tools=[{"type": "function", "function": tool}])
    assert is_given(system | {"content": listing.format("own")}, skills=["own"])


@pytest.mark.installs
def test_the_skills_client_installs_a_skill_with_its_files(address, tmp_path):
    npx = shutil.which("npx") or missing("npx")
    command = [
        npx,
        "--yes",
        "skills@1.5.18",
        "add",
        address,
        "-y",
        "-a",
        "claude-code",
        "--skill",
        "*",
    ]
    quiet = clean_environment(DISABLE_TELEMETRY=1)
    done = subprocess.run(
        command, cwd=tmp_path, env=quiet, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    installed = tmp_path / ".claude/skills"
    assert sorted(path.name for path in installed.iterdir()) == ["for-gpt", "kit", "open", "own"]
    assert (installed / "kit/references/guide.md").read_text() == "The guide."
