"""Teams and owners of keys, through the API and the command."""

import pytest
from django.contrib.auth.models import User
from django.core.management import CommandError, call_command

from tests.support.client import Client


@pytest.fixture
def owned(sotto, server):
    """Yield a client whose key belongs to ann, in the team Shop."""
    User.objects.create_user("ann")
    sotto.post("/api/teams/", json={"name": "Shop", "members": ["ann"]})
    made = sotto.post("/api/keys/", json={"name": "k", "team": "Shop", "owner": "ann"}).json()
    assert (made["team"], made["owner"]) == ("Shop", "ann")
    with Client(server, made["key"]) as client:
        assert client.chat().status == 200
        yield client


def test_a_key_works_only_while_its_owner_is_active(sotto, owned):
    ann = User.objects.get()
    for ann.is_active, status, word in ((False, 401, "suspended"), (True, 200, "active")):
        ann.save()
        assert owned.chat().status == status
        assert sotto.get("/api/keys/").json()["results"][1]["status"] == word


def test_a_key_stops_when_its_owner_leaves_its_team(sotto, owned):
    sotto.patch("/api/teams/Shop/", json={"members": []})
    assert owned.chat().status == 401
    reply = sotto.post("/api/keys/", json={"name": "k", "team": "Shop", "owner": "ann"})
    assert reply.json() == {"owner": ["ann is not a member of Shop."]}


def test_a_team_limits_its_keys_models_and_keeps_them_when_renamed(sotto, owned):
    sotto.patch("/api/teams/Shop/", json={"name": "Store", "allowed_models": ["small*"]})
    assert (owned.chat().status, owned.chat(model="small-1").status) == (403, 200)
    refused = sotto.delete("/api/teams/Store/")
    assert refused.status_code == 409 and "API keys" in refused.text


def test_an_unknown_team_is_named(sotto):
    assert "Shpo" in sotto.post("/api/keys/", json={"name": "k", "team": "Shpo"}).text
    with pytest.raises(CommandError, match="no team called 'Shpo'"):
        call_command("keys", "create", "--team", "Shpo")
