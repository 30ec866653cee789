from pathlib import Path

import pytest

from benchmarks import matching as benchmark
from sotto_app.skills.matching import DEFAULT_MODEL, LocalEmbedder, Matcher, ModelUnavailable
from tests.support.environment import SHARED


@pytest.fixture(scope="module")
def model():
    return LocalEmbedder()


def test_a_folder_without_a_model_is_reported(tmp_path):
    with pytest.raises(ModelUnavailable, match=r"found no tokenizer\.json"):
        LocalEmbedder(tmp_path)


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
@pytest.mark.parametrize(
    ("data", "examples", "measured"),
    [
        ("trigger-evals", 0, 76.1),
        ("trigger-evals", 1, 77.6),
        ("toole", 0, 76.7),
        ("toole", 1, 85.4),
    ],
)
def test_public_data_scores_as_the_manual_says(model, data, examples, measured):
    """The 8-bit model rounds differently on other processors, so a point is allowed for that."""
    skills, queries = benchmark.read(SHARED / "skills" / data)
    matcher = Matcher(skills if examples else benchmark.without_examples(skills), model)
    figures = benchmark.figures(benchmark.outcomes(matcher, queries))
    assert figures.f1 >= measured - 1
    assert figures.false_fires <= 5
