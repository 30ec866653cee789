import pytest

from tests.support.improving import SKILL, Models, list_requests, rate_runs


@pytest.fixture
def skill(sotto, upstream):
    upstream.script = Models()
    sotto.post("/api/skills/", json=SKILL).raise_for_status()


@pytest.fixture
def bad_runs(skill, sotto, upstream):
    """The ids of five badly rated runs, by the end user zoe. The upstream has forgotten them."""
    ids = rate_runs(sotto, list_requests(5), user="zoe")
    upstream.seen.clear()
    return ids
