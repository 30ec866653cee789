from datetime import timedelta

import pytest
from django.core import serializers
from django.utils import timezone

from sotto_app.models import ApiKey
from sotto_app.services.access import keys
from tests.support.client import Client


@pytest.fixture
def made(sotto):
    """An ordinary key's description, with its `url` and a `client` that sends it."""
    key = sotto.post("/api/keys/", json={"name": "shop"}).json()
    with Client(sotto.url, key["key"]) as client:
        yield key | {"client": client, "url": f"/api/keys/{key['id']}/"}


def test_a_new_key_works_and_is_neither_stored_nor_shown_again(sotto, made):
    assert made["client"].chat().status == 200
    shown = sotto.get("/api/keys/").text + sotto.get(made["url"]).text
    assert made["prefix"] in shown
    assert made["key"] not in shown + serializers.serialize("json", ApiKey.objects.all())


def test_an_ordinary_key_manages_nothing(made):
    for path in ("/api/keys/", "/api/upstreams/", "/api/models/"):
        assert made["client"].get(path).status_code == 403
        assert made["client"].post(path, json={"name": "mine"}).status_code == 403


def test_deleting_a_key_revokes_it_at_once_and_keeps_its_runs(sotto, made):
    run_id = made["client"].chat().run_id
    assert sotto.delete(made["url"]).status_code == 204
    assert made["client"].chat().status == made["client"].get("/api/runs/").status_code == 401
    assert sotto.get(made["url"]).json()["status"] == "revoked"
    assert sotto.get(f"/api/runs/{run_id}/").status_code == 200


def test_an_edit_begun_before_a_revocation_does_not_undo_it(sotto, made):
    stale = ApiKey.objects.get(pk=made["id"])
    sotto.delete(made["url"])
    keys.save_changes(stale)
    assert made["client"].chat().status == 401


def test_a_key_stops_when_it_expires(sotto, made):
    for minutes, status in ((5, 200), (-5, 401)):
        moment = timezone.now() + timedelta(minutes=minutes)
        sotto.patch(made["url"], json={"expires_at": moment.isoformat()})
        assert (answer := made["client"].chat()).status == status
    assert "expired" in answer.error["message"]


def test_a_key_reaches_only_its_models(sotto, made, upstream):
    sotto.patch(made["url"], json={"allowed_models": ["small-*"]})
    assert [made["client"].chat(model=name).status for name in ("small-1", "big")] == [200, 403]
    assert len(upstream.seen) == 1


def test_a_webhooks_secret_is_shown_when_it_is_made_and_only_then(sotto, made, upstream):
    changes = [{"webhook_url": upstream.url}, {"name": "x"}, {"renew_webhook_secret": True}]
    first, none, second = (
        sotto.patch(made["url"], json=c).json()["webhook_secret"] for c in changes
    )
    assert first.startswith("whsec_") and second.startswith("whsec_") and first != second
    assert none is sotto.get(made["url"]).json()["webhook_secret"] is None


def test_a_wrong_field_is_refused_by_name(sotto):
    wrong = [
        *({"name": name} for name in ("", "a\nb", "x" * 101, None)),
        *({"requests_per_minute": count} for count in (0, -1, 2**40, "many")),
        *({"monthly_budget": amount} for amount in (-1, "NaN", "inf")),
        *({"allowed_models": names} for names in ("gpt", [["a"]], [""], ["a\0"], None)),
        {"expires_at": "soon"},
        {"webhook_url": "nowhere"},
        {"request_per_minute": 5},
    ]
    for fields in wrong:
        reply = sotto.post("/api/keys/", json={"name": "k"} | fields)
        assert (reply.status_code, reply.json().keys()) == (400, fields.keys()), fields


def test_every_field_that_can_be_set_is_in_the_api(made):
    assert {field.name for field in ApiKey._meta.concrete_fields if field.editable} <= made.keys()
