import re

import pytest


@pytest.fixture
def found(sotto, reviewer):
    """The ids of the runs that a filter finds, on which the list and the API must agree."""

    def find(**filters):
        page = reviewer.get("/admin/sotto_app/run/", filters).text
        ids = [run["id"] for run in sotto.get("/api/runs/", params=filters).json()["results"]]
        assert re.findall(r'href="([0-9a-f-]{36})/', page) == ids
        return ids

    return find
