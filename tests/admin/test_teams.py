"""What a team's members can do with keys, skills, runs and test sets."""

import json
import re

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile

from sotto_app.models import ApiKey, Evaluation, Model, Run, Skill, Team, TestSet
from tests.support.client import Client, user
from tests.support.environment import eventually
from tests.support.upstream import PROMPT_TOKENS

AT = "/admin/sotto_app"


@pytest.fixture
def shop(server):
    return Team.objects.create(name="Shop")


@pytest.fixture
def bank(server):
    return Team.objects.create(name="Bank")


def add_skill(sotto, name, **fields):
    skill = {"name": name, "description": "Tea.", "body": f"Say {name}!", "keywords": ["tea"]}
    sotto.post("/api/skills/", json=skill | fields).raise_for_status()
    return Skill.objects.get(name=name)


def upload(person, name, **form):
    text = f"---\nname: {name}\ndescription: Imported.\n---\nNew text.\n"
    file = SimpleUploadedFile("SKILL.md", text.encode())
    preview = person.post(f"{AT}/skill/import/", {"file": file, "preview": "1"})
    file.seek(0)
    form = {"file": file, "state": preview.context["report"].state}
    return preview.text + person.post(f"{AT}/skill/import/", form, follow=True).text


def test_a_lone_user_sees_no_word_of_teams(admin_client):
    for page in ("apikey/", "apikey/add/", "skill/", "testset/add/", "../playground/"):
        text = admin_client.get(f"{AT}/{page}".replace("sotto_app/../", "")).text
        assert not re.search(r"(?i)\bteams?\b|\bowner\b|audit", text), page


def test_a_member_makes_and_revokes_keys_and_sees_their_spending(server, member, new_client, shop):
    Model.objects.create(name="scripted", input_price=1e6 / PROMPT_TOKENS, output_price=0)
    ann, bob = (member(name=name, teams=[shop]) for name in ("ann", "bob"))
    made = ann.post("/admin/team/", {"name": "laptop", "is_admin": "on", "allowed_tools": "*"})
    key = ApiKey.objects.get(owner=ann.user, team=shop, is_admin=False, allowed_tools=[])
    with Client(server, made.context["key"].secret) as client:
        client.chat(), new_client("app", team=shop).chat()
        page = ann.get("/admin/team/").context
        assert (page["total"]["spent"], page["total"]["own"]) == pytest.approx((2, 1))
        assert {row["label"] for row in page["tables"]["Key"]} == {"laptop", "app"}
        revoke = f"/admin/team/{shop.pk}/keys/{key.pk}/revoke/"
        assert (bob.post(revoke).status_code, client.chat().status) == (404, 200)
        assert (ann.post(revoke).status_code, client.chat().status) == (302, 401)


def test_an_operator_in_a_team_makes_keys_only_for_it(member, shop, bank):
    ann = member("Operator", teams=[shop])
    for team in ("", bank.pk, shop.pk):
        ann.post(f"{AT}/apikey/add/", {"name": "k", "team": team})
    assert ApiKey.objects.get().team == shop


def test_a_teams_skill_reaches_only_its_keys(sotto, new_client, upstream, shop, bank):
    add_skill(sotto, "ours", team="Shop"), add_skill(sotto, "shared")

    def fired(client):
        client.chat("Some tea?")
        return set(re.findall(r"Say (\w+)!", str(upstream.bodies[-1])))

    inside, outside = new_client(team=shop), new_client(team=bank)
    assert (fired(inside), fired(outside), fired(new_client())) == (
        {"ours", "shared"},
        {"shared"},
        {"shared"},
    )
    sotto.patch("/api/skills/ours/", json={"body": "Say ours! Twice."})
    assert [outside.chat(skills=[name]).status for name in ("ours", "ours@1")] == [400, 400]
    assert sotto.patch("/api/skills/ours/", json={"team": "Bank"}).json()["team"] == "Bank"
    assert (fired(inside), fired(outside)) == ({"shared"}, {"ours", "shared"})


def test_an_author_changes_only_their_teams_skills(sotto, member, shop, bank):
    shared, _ = add_skill(sotto, "shared"), add_skill(sotto, "theirs", team="Bank")
    ann, at = member("Skill author", teams=[shop]), f"{AT}/skill/{shared.pk}"
    assert ann.get(f"{at}/change/").status_code == 200
    for action in ("change", "delete", "move", "discard"):
        assert ann.post(f"{at}/{action}/").status_code == 403
    for name in ("shared", "theirs"):
        page = upload(ann, name)
        assert "Choose another" in page and f"Say {name}" not in page
    upload(ann, "mine")
    assert Skill.objects.get(live__body="New text.").team == shop


def test_saving_a_model_keeps_the_skills_of_other_teams(sotto, member, shop, bank):
    model = Model.objects.create(name="m")
    model.skills.add(add_skill(sotto, "theirs", team="Bank"))
    form = {"name": "renamed", "routes-TOTAL_FORMS": 0, "routes-INITIAL_FORMS": 0}
    member("Operator", teams=[shop]).post(f"{AT}/model/{model.pk}/change/", form)
    assert Model.objects.get(name="renamed").skills.exists()


@pytest.mark.filterwarnings("ignore:StreamingHttpResponse")
def test_what_a_member_starts_in_the_admin_belongs_to_the_team(member, shop, bank, worker):
    ann, bob = member("Reviewer", teams=[shop]), member("Reader", teams=[bank])
    turn = {"model": "scripted", "messages": json.dumps([user("Hello")])}
    list(ann.post("/admin/playground/turn/", turn))
    run = Run.objects.get()
    ann.post(f"{AT}/run/{run.id}/fork/", {"model": "scripted", "position": 0})
    ann.post(f"{AT}/case/from-runs/", {"runs": run.id, "name": "Greetings", "trust_unrated": "on"})
    ann.post(f"{AT}/case/from-run/{run.id}/")
    form = {"test_set": TestSet.objects.first().pk, "models": "scripted", "concurrency": 1}
    ann.post(f"{AT}/evaluation/add/", form)
    eventually(lambda: Evaluation.objects.get(team=shop).status == "completed")
    assert set(TestSet.objects.values_list("team", flat=True)) == {shop.pk}
    assert [len(each.get(f"{AT}/run/").context["rows"]) for each in (ann, bob)] == [3, 0]
    everywhere = member("Reader", "All teams", name="auditor", teams=[bank])
    assert len(everywhere.get(f"{AT}/run/").context["rows"]) == 3


def test_a_second_person_publishes_where_the_team_requires_it(sotto, member, shop):
    skill = add_skill(sotto, "ours", team="Shop")
    sotto.patch("/api/teams/Shop/", json={"second_person_publishes": True})
    ann, bob = (member("Skill author", name=name, teams=[shop]) for name in ("ann", "bob"))
    assert sotto.patch("/api/skills/ours/", json={"body": "At once."}).status_code == 409
    upload(ann, "ours"), upload(ann, "new")
    assert Skill.objects.get(name="new").live is None
    assert "superuser" in ann.post(f"{AT}/skill/{skill.pk}/move/", {"team": shop.pk}).text
    skill.refresh_from_db()
    page, form = f"{AT}/skill/versions/{skill.draft_id}/publish/", {"state": skill.state}
    assert 'name="publish"' not in ann.get(page).text
    for person, body in ((ann, "Say ours!"), (bob, "New text.")):
        person.post(page, form)
        assert Skill.objects.get(name="ours").live.body == body
