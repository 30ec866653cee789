from math import comb

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sotto_app.admin.evaluations.pages import build_plot
from sotto_app.services.evaluations.report import (
    Report,
    Score,
    Z,
    apply_holm_correction,
    compute_mcnemar_p,
    compute_wilson_interval,
)


@given(st.integers(0, 500), st.integers(1, 500))
def test_an_intervals_ends_are_the_rates_that_a_score_test_just_rejects(passed, failed):
    total = passed + failed
    low, high = compute_wilson_interval(passed, total)
    assert low - 1e-12 <= passed / total < high
    for end in (low, high):
        gap = (passed / total - end) ** 2
        assert gap == pytest.approx(Z**2 * end * (1 - end) / total, abs=1e-12)


@given(st.integers(0, 60), st.integers(0, 60))
def test_p_is_the_share_of_coin_tosses_that_are_as_uneven(better, worse):
    flips = better + worse
    as_uneven = (k for k in range(flips + 1) if abs(2 * k - flips) >= abs(better - worse))
    assert compute_mcnemar_p(better, worse) == sum(comb(flips, k) for k in as_uneven) / 2**flips


def test_several_comparisons_raise_each_p():
    assert apply_holm_correction([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])


def test_variants_that_tie_share_a_point_but_keep_their_letters_apart():
    scores = [Score(letter, "", 5, 10, 0, tokens=380, cost=None, seconds=1) for letter in "ABC"]
    plot = build_plot(Report(scores, [], [], None, []))
    assert [tick.label for tick in plot.across] == ["0", "100", "200", "300", "400"]
    assert {(point.x, point.y) for point in plot.points} == {(468, plot.up[2].at)}
    assert len({point.letter_x for point in plot.points}) == 3


def test_one_failure_among_many_is_not_shown_as_100_percent():
    assert Score("A", "", 299, 300, 0, None, None, None).figures["Rate"] == "99%"
