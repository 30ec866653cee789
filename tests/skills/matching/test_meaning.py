from pathlib import Path

import numpy as np
import pytest

from benchmarks.matching import data, quality
from sotto_app.skills.matching import LocalEmbedder, Matcher
from sotto_app.skills.matching.meaning import DEFAULT_MODEL, MULTILINGUAL_MODEL, ModelUnavailable
from sotto_app.skills.matching.multilingual import MultilingualEmbedder
from tests.support.environment import SHARED


@pytest.fixture(scope="module")
def model():
    return LocalEmbedder()


@pytest.mark.parametrize("load", [LocalEmbedder, MultilingualEmbedder])
def test_a_folder_without_a_model_is_reported(tmp_path, load):
    with pytest.raises(ModelUnavailable, match=r"found no \w+\.json"):
        load(tmp_path)


def test_a_model_that_is_not_on_disk_is_unavailable_without_a_download():
    with pytest.raises(ModelUnavailable, match="example/absent"):
        LocalEmbedder("example/absent", download=False)


@pytest.mark.shared
def test_a_folder_gives_the_same_vectors_as_the_name(model):
    from huggingface_hub import try_to_load_from_cache

    folder = Path(try_to_load_from_cache(DEFAULT_MODEL, "tokenizer.json")).parent
    assert LocalEmbedder(folder)(["hello", "long " * 2000])[0] == model(["hello"])[0]


@pytest.mark.shared
def test_the_model_matches_a_request_that_shares_no_word(model, skills):
    best = Matcher(skills, model).rank("What meal could I make with eggs tonight?")[0]
    assert (best.skill.name, best.fired) == ("cooking", True)


@pytest.mark.shared
def test_the_multilingual_model_finds_an_english_skill_whatever_else_is_in_the_batch(skills):
    embedder, text = MultilingualEmbedder(MULTILINGUAL_MODEL), "今晩の夕食のレシピを教えて"
    assert np.allclose(embedder([text])[0], embedder(["Hello there", text, ""])[1], atol=1e-4)
    best = Matcher(skills, embedder).rank(text)[0]
    assert (best.skill.name, best.fired) == ("cooking", True)


def match_shared(name, model, beside=(), multilingual=None):
    labelled = data.read_data(SHARED / "skills" / name)
    matcher = Matcher([*labelled.skills, *beside], model)
    foreign = Matcher(labelled.skills, multilingual) if multilingual else None
    return quality.match_queries(matcher, labelled.held_out, foreign)


@pytest.mark.shared
@pytest.mark.parametrize(("name", "f1"), [("trigger-evals", 80.0), ("toole", 83.0)])
def test_held_out_skills_keep_their_f1_with_few_false_fires(model, name, f1):
    """The 8-bit model rounds differently on other processors, so a point is allowed for that."""
    figures = quality.compute_figures(match_shared(name, model))
    assert figures.f1 >= f1 - 1
    assert figures.false_fires <= 4


@pytest.mark.shared
def test_starter_skills_add_few_false_fires_beyond_requests_for_sql(model):
    """This set labels a request for a SQL query as needing no skill, as it has none for that."""
    outcomes = match_shared("trigger-evals", model, beside=data.read_starter_skills())
    assert quality.compute_figures(outcomes).false_fires <= 9
    others = [outcome for outcome in outcomes if outcome.fired != "sql-queries"]
    assert quality.compute_figures(others).false_fires <= 6


@pytest.mark.shared
def test_starter_skills_fire_for_coding_requests_only_when_wanted(model):
    figures = quality.compute_figures(match_shared("coding", model))
    assert figures.recall >= 75
    assert figures.false_fires <= 3


@pytest.mark.shared
def test_starter_skills_fire_for_requests_in_other_languages(model):
    multilingual = MultilingualEmbedder(MULTILINGUAL_MODEL)
    figures = quality.compute_figures(match_shared("languages", model, multilingual=multilingual))
    assert figures.f1 >= 75
    assert figures.false_fires <= 5
