from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sotto_app.skills.git import Location, parse_url

PIECES = [
    "https://",
    "ssh://",
    "file://",
    "git@",
    "host",
    "-o",
    ":",
    "/",
    "22",
    " ",
    "\n",
    "[",
    "]",
]


@pytest.mark.parametrize(
    ("url", "location"),
    [
        ("https://git.example.com/team/skills.git", Location("https", "git.example.com", 443)),
        ("git@git.example.com:team/skills.git", Location("ssh", "git.example.com", 22)),
        ("ssh://git@[::1]:2222/skills", Location("ssh", "::1", 2222)),
        ("file:///srv/our skills", Location("file", "", 0)),
    ],
)
def test_a_url_gives_the_host_to_check(url, location):
    assert parse_url(url) == location


@given(st.lists(st.sampled_from(PIECES), max_size=6).map("".join), st.sampled_from(PIECES[:4]))
def test_an_accepted_url_has_a_host_that_is_no_option(rest, start):
    with suppress(ValueError):
        location = parse_url(start + rest)
        assert bool(location.host) == (location.scheme != "file")
        assert not location.host.startswith("-") and not set(location.host) & set(" \n@/")
