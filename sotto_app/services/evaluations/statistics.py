"""How far a pass rate, and a difference between two, can be trusted."""

from collections.abc import Sequence
from math import sqrt

SIGNIFICANCE = 0.05
Z = 1.959964  # leaves SIGNIFICANCE in the normal distribution's two tails


def wilson_interval(passed: int, total: int) -> tuple[float, float]:
    """The 95% score interval, which stays honest for few cases and for rates near 0 or 1."""
    middle = passed + Z**2 / 2
    spread = Z * sqrt(passed * (total - passed) / total + Z**2 / 4)
    scale = total + Z**2
    return max(0.0, (middle - spread) / scale), min(1.0, (middle + spread) / scale)


def mcnemar_p(better: int, worse: int) -> float:
    """McNemar's exact test: how often a fair coin splits the flipped cases at least so unevenly."""
    flipped, ways, tail = better + worse, 1, 0
    for count in range(min(better, worse) + 1):
        tail += ways
        ways = ways * (flipped - count) // (count + 1)
    return min(1.0, 2 * tail / 2**flipped)


def holm_adjusted(p_values: Sequence[float]) -> list[float]:
    """Holm's correction, without which trying more variants would find more false differences."""
    adjusted, floor = list(p_values), 0.0
    for rank, at in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[at] = floor = max(floor, min(1.0, (len(p_values) - rank) * p_values[at]))
    return adjusted
