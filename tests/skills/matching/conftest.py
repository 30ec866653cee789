import re
import zlib

import pytest

from sotto_app.skills.matching import Matcher
from sotto_app.skills.skill import Skill

SYNONYMS = {"supper": "dinner", "dishes": "recipes", "bake": "cooking"}


class FakeEmbedder:
    """Gives each longer word a dimension, and knows three synonyms."""

    def __init__(self):
        self.seen = []

    def __call__(self, texts):
        self.seen += texts
        return [self.vector(text) for text in texts]

    def vector(self, text):
        vector = [0.0] * 512
        for word in re.findall(r"\w{4,}", text.lower()):
            vector[zlib.crc32(SYNONYMS.get(word, word).encode()) % 512] += 1
        return vector


@pytest.fixture
def embedder():
    return FakeEmbedder()


@pytest.fixture
def skills():
    return [
        Skill("code-review", "Review a pull request for bugs and security flaws.", "Review."),
        Skill("sql-tuning", "Speed up slow SQL queries with indexes in Postgres.", "Tune."),
        Skill("cooking", "Recipes for dinner and cooking.", "Cook."),
        Skill("deploy", "Ship a release to production servers.", "Ship.", ["kubernetes", "helm"]),
    ]


@pytest.fixture(params=["words", "hybrid"])
def build(request, embedder):
    """Makes each kind of matcher in turn."""
    return lambda skills: Matcher(skills, embedder if request.param == "hybrid" else None)
