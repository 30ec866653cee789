"""Matching by meaning in the server, with the scripted upstream as the embedding model."""

import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest

from sotto_app.models import SkillVector
from sotto_app.services.skills import selection
from sotto_app.services.skills.trials import get_matcher_status
from sotto_app.skills.matching.meaning import DEFAULT_MODEL, LocalEmbedder, ModelUnavailable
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
    return get_matcher_status().kind == "hybrid"


def test_words_serve_until_the_model_answers(model, fires, monkeypatch):
    monkeypatch.setattr(selection, "MAX_WAIT_SECONDS", 0)
    model.hold = threading.Event()
    assert fires("dinner recipes")
    assert not fires("supper dishes")
    assert get_matcher_status().is_degraded
    model.hold.set()
    eventually(is_hybrid)
    assert fires("supper dishes")


def test_a_request_does_not_wait_for_a_download(model, fires, configure, monkeypatch):
    monkeypatch.setattr(selection, "MAX_WAIT_SECONDS", 600)
    stalled = threading.Event()

    def download(*arguments):
        stalled.wait()
        raise OSError("The network is down.")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    configure(SOTTO_EMBEDDING_MODEL=f"nobody/{uuid4()}")
    assert fires("dinner recipes")
    assert "being fetched" in get_matcher_status().message
    stalled.set()
    eventually(lambda: "The network is down" in get_matcher_status().message)


def test_a_message_is_embedded_once(model, fires):
    eventually(is_hybrid)
    assert fires("supper dishes")
    assert fires([user("supper dishes"), {"role": "assistant", "content": "Ok."}, user("Go on")])
    assert model.texts.count("supper dishes") == 1


def test_a_new_process_embeds_nothing_and_an_edit_only_what_it_changed(model, sotto):
    eventually(is_hybrid)
    selection._cached_index.cache_clear()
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
    monkeypatch.setattr(selection, "RETRY_SECONDS", 0)
    eventually(is_hybrid)
    model.is_down = True
    assert fires("dinner recipes")
    assert "No such model" in get_matcher_status(max_wait=15).message
    model.is_down = False
    eventually(is_hybrid)


def test_a_run_says_when_it_was_matched_without_the_model(model, sotto, admin_client):
    def read_warning(text):
        run_id = sotto.chat(text).run_id
        warning = sotto.get(f"/api/runs/{run_id}/").json().get("skill_warning", "")
        assert warning in admin_client.get(f"/admin/sotto_app/run/{run_id}/").text
        return warning

    eventually(is_hybrid)
    assert read_warning("supper dishes") == ""
    model.is_down = True
    assert "by words only" in read_warning("other supper dishes")


@pytest.fixture
def multilingual(model, configure, monkeypatch):
    """The downloads that were asked of a multilingual model, which knows three German words."""
    loads, english = [], {"abendessen": "dinner", "rezepte": "recipes", "kochen": "cooking"}

    def embed(texts):
        words = ([english.get(w, w) for w in text.lower().split()] for text in texts)
        return [model.vector(" ".join(text)) for text in words]

    def load(name, download):
        loads.append(download)
        if name == "absent":
            raise ModelUnavailable("The network is down.")
        return embed

    embed.is_multilingual = True
    monkeypatch.setattr("sotto_app.skills.matching.multilingual.MultilingualEmbedder", load)
    configure(SOTTO_MULTILINGUAL_MODEL=str(uuid4()))
    eventually(is_hybrid)
    return loads


def test_the_first_request_in_another_language_loads_the_model_for_it(multilingual, fires, sotto):
    assert fires("supper dishes") and multilingual == []
    assert fires("Rezepte zum Abendessen bitte")
    assert not fires("Wie spät ist es?")
    assert multilingual == [False]
    tried = sotto.post("/api/skills/match/", json={"text": "Rezepte für ein Abendessen"}).json()
    assert tried["results"][0]["fired"]


def test_without_the_multilingual_model_words_serve_and_the_run_says_so(
    multilingual, fires, sotto, configure
):
    configure(SOTTO_MULTILINGUAL_MODEL="absent")
    assert fires("Bitte ein paar dinner recipes")
    run_id = sotto.chat("Rezepte zum Abendessen bitte").run_id
    assert "by words only" in sotto.get(f"/api/runs/{run_id}/").json()["skill_warning"]
    assert fires("supper dishes")


def test_keys_take_turns_at_the_matching_thread(sotto, new_client, configure, monkeypatch):
    notes, short = [], "Hello there"

    def embed(texts):
        if texts[0].startswith("note") or texts == [short]:
            notes.extend(texts)
            if short not in notes:
                time.sleep(0.02)
        return [Model().vector(text) for text in texts]

    monkeypatch.setattr(selection, "LocalEmbedder", lambda *_, **__: embed)
    configure(SOTTO_EMBEDDING_MODEL=str(uuid4()))
    sotto.post("/api/skills/", json=COOKING)
    eventually(is_hybrid)
    other = new_client("other")
    histories = [[user(f"note {first} {n}") for n in range(7)] for first in range(28)]
    with ThreadPoolExecutor(len(histories)) as threads:
        answers = threads.map(sotto.chat, histories)
        eventually(lambda: notes)
        assert other.chat(short).status == 200
        assert {answer.status for answer in answers} == {200}
    assert notes.index(short) < 100 < len(notes)


@pytest.mark.shared
@pytest.mark.parametrize("delay", [0.3, 1.5])
def test_sigterm_while_skills_are_first_embedded_exits_cleanly(site, delay):
    LocalEmbedder()
    for number in range(400):
        (folder := site.folder / f"skills/s{number}").mkdir(parents=True)
        text = f"---\ndescription: Answer questions on subject {number}, at length.\n---\nDo."
        (folder / "SKILL.md").write_text(text)
    variables = {"SOTTO_EMBEDDING_MODEL": DEFAULT_MODEL, "SKILLS_DIR": site.folder / "skills"}
    server = site.serve("--no-worker", **variables)
    time.sleep(delay)
    server.popen.terminate()
    assert server.popen.wait(30) == 0, server.output
