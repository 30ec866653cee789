"""Matching by meaning in the server, with the scripted upstream as the embedding model."""

import threading
import zlib
from uuid import uuid4

import pytest

from sotto_app.models import SkillVector
from sotto_app.services.skills import index, selection
from sotto_app.services.skills.trials import matcher_status
from tests.support.client import user
from tests.support.environment import eventually
from tests.support.upstream import Raw, Say, refuse

COOKING = {"name": "cooking", "description": "Recipes dinner", "body": "SEASON WELL"}
SYNONYMS = {"supper": "dinner", "dishes": "recipes"}


class Model:
    def __init__(self):
        self.texts, self.hold, self.is_down = [], None, False

    def __call__(self, body):
        if "input" not in body:
            return Say("Done.")
        if self.is_down:
            return refuse("No such model.", 404)
        self.texts += body["input"]
        return Raw({"data": [{"embedding": self.vector(t)} for t in body["input"]]}, hold=self.hold)

    def vector(self, text):
        places = [zlib.crc32(SYNONYMS.get(w, w).encode()) % 256 for w in text.lower().split()]
        return [places.count(place) for place in range(256)]


@pytest.fixture
def model(sotto, upstream, configure):
    upstream.script = Model()
    configure(SOTTO_EMBEDDING_MODEL=f"upstream:{uuid4()}")
    sotto.post("/api/skills/", json=COOKING)
    return upstream.script


@pytest.fixture
def fires(sotto, upstream):
    def ask(messages):
        assert sotto.chat(messages).status == 200
        return "SEASON WELL" in str([body for body in upstream.bodies if "messages" in body][-1])

    return ask


def is_hybrid():
    return matcher_status().kind == "hybrid"


def test_words_serve_until_the_model_answers(model, fires, monkeypatch):
    monkeypatch.setattr(selection, "PATIENCE_SECONDS", 0)
    model.hold = threading.Event()
    assert fires("dinner recipes")
    assert not fires("supper dishes")
    assert matcher_status().is_degraded
    model.hold.set()
    eventually(is_hybrid)
    assert fires("supper dishes")


def test_a_request_does_not_wait_for_a_download(model, fires, configure, monkeypatch):
    monkeypatch.setattr(selection, "PATIENCE_SECONDS", 600)
    stalled = threading.Event()

    def download(*arguments):
        stalled.wait()
        raise OSError("The network is down.")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    configure(SOTTO_EMBEDDING_MODEL=f"nobody/{uuid4()}")
    assert fires("dinner recipes")
    assert "being fetched" in matcher_status().message
    stalled.set()
    eventually(lambda: "The network is down" in matcher_status().message)


def test_a_message_is_embedded_once(model, fires):
    eventually(is_hybrid)
    assert fires("supper dishes")
    assert fires([user("supper dishes"), {"role": "assistant", "content": "Ok."}, user("Go on")])
    assert model.texts.count("supper dishes") == 1


def test_a_new_process_embeds_nothing_and_an_edit_only_what_it_changed(model, sotto):
    eventually(is_hybrid)
    index._index_for.cache_clear()
    model.texts.clear()
    eventually(is_hybrid)
    assert model.texts == []
    stored = SkillVector.objects.count()
    sotto.patch("/api/skills/cooking/", json={"description": "Baking bread"})
    eventually(is_hybrid)
    assert model.texts
    assert set(model.texts) <= {"cooking", "Baking bread", "cooking: Baking bread"}
    assert SkillVector.objects.count() == stored


def test_a_model_that_fails_costs_no_request_and_is_tried_again(model, fires, monkeypatch):
    monkeypatch.setattr(index, "RETRY_SECONDS", 0)
    eventually(is_hybrid)
    model.is_down = True
    assert fires("dinner recipes")
    assert "No such model" in matcher_status(patience=15).message
    model.is_down = False
    eventually(is_hybrid)
