"""Sotto sends upstream, replies and stores what `wire.txt.gz` says, byte for byte.

Read the recording with `zless`. After a change that is meant to alter a scenario, or to add one:

    python -m tests.releases.record wire SCENARIO...

That prints the differences, for the review of the change.
"""

import difflib

import pytest

from tests.releases.checkout import Checkout
from tests.releases.wire import read_recording, serve_scenarios
from tests.releases.wire_scenarios import SCENARIOS

RECORDED = read_recording()


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    with serve_scenarios(Checkout(), tmp_path_factory.mktemp("wire")) as play:
        yield play


@pytest.mark.parametrize("name", sorted({*SCENARIOS, *RECORDED}))
def test_a_scenario_has_its_recorded_bytes(play, name):
    recorded, played = RECORDED[name].split("\n"), play(SCENARIOS[name]).split("\n")
    if differences := list(difflib.unified_diff(recorded, played, "recorded", "now", n=1)):
        pytest.fail("\n".join(differences[:40]), pytrace=False)
