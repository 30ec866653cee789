from math import comb

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sotto_app.services.evaluations.statistics import Z, holm_adjusted, mcnemar_p, wilson_interval


@given(st.integers(0, 500), st.integers(1, 500))
def test_an_intervals_ends_are_the_rates_that_a_score_test_just_rejects(passed, failed):
    total = passed + failed
    low, high = wilson_interval(passed, total)
    assert low - 1e-12 <= passed / total < high
    for end in (low, high):
        gap = (passed / total - end) ** 2
        assert gap == pytest.approx(Z**2 * end * (1 - end) / total, abs=1e-12)


@given(st.integers(0, 60), st.integers(0, 60))
def test_p_is_the_share_of_coin_tosses_that_are_as_uneven(better, worse):
    flips = better + worse
    as_uneven = (k for k in range(flips + 1) if abs(2 * k - flips) >= abs(better - worse))
    assert mcnemar_p(better, worse) == sum(comb(flips, k) for k in as_uneven) / 2**flips


def test_several_comparisons_raise_each_p():
    assert holm_adjusted([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])
