"""An evaluation's results and their statistics, for the admin and the terminal alike."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import sqrt
from statistics import fmean, median
from string import ascii_uppercase

from sotto_app.models import Case, Evaluation, Trial
from sotto_app.services.access.caps import describe_spending
from sotto_app.services.evaluations.checks import find_criterion
from sotto_app.services.evaluations.trials import Variant, format_count

SIGNIFICANCE = 0.05
Z = 1.959964  # leaves SIGNIFICANCE in the normal distribution's two tails

PASSED, FAILED, ERROR = Trial.Verdict.PASSED, Trial.Verdict.FAILED, Trial.Verdict.ERROR
PENDING, NOT_RUN = Trial.Verdict.PENDING, Trial.Verdict.NOT_RUN
MIN_SIGNIFICANT_FLIPS = 6  # With five, all one way, p is still 0.0625.


@dataclass(frozen=True, slots=True)
class Score:
    """One variant's results. An error counts as not passed, and in none of the averages."""

    letter: str
    label: str
    passed: int
    graded: int
    errors: int
    tokens: float | None  # the mean for a case, as is the cost
    cost: float | None
    seconds: float | None  # the median

    @property
    def total(self) -> int:
        return self.graded + self.errors

    @property
    def rate(self) -> float | None:
        return self.passed / self.total if self.total else None

    @property
    def interval(self) -> tuple[float, float]:
        if not self.total:
            return (0, 1)
        return compute_wilson_interval(self.passed, self.total)

    @property
    def figures(self) -> dict[str, str]:
        low, high = self.interval
        return {
            "Passed": f"{self.passed}/{self.total}",
            "Rate": _format_rate(self.rate),
            "95% interval": f"{low:.0%} to {high:.0%}" if self.total else "-",
            "Errors": str(self.errors),
            "Tokens": _format_figure(self.tokens, "{:,.0f}"),
            "Cost": _format_figure(self.cost, "${:.6f}"),
            "Latency": _format_figure(self.seconds, "{:.2f} s"),
        }


@dataclass(frozen=True, slots=True)
class Row:
    """A case, with its trial under each variant."""

    number: int
    case: Case
    trials: Sequence[Trial]

    @property
    def is_left_out(self) -> bool:
        """Return whether the spending cap kept some variant from this case."""
        return any(trial.verdict == NOT_RUN for trial in self.trials)

    @property
    def has_flipped(self) -> bool:
        return self.has_failed and any(trial.verdict == PASSED for trial in self.trials)

    @property
    def has_failed(self) -> bool:
        return any(trial.verdict in (FAILED, ERROR) for trial in self.trials)

    @property
    def has_error(self) -> bool:
        return any(trial.verdict == ERROR for trial in self.trials)

    @property
    def is_paused(self) -> bool:
        return any(trial.verdict == PENDING and trial.reason for trial in self.trials)


@dataclass(frozen=True, slots=True)
class Difference:
    """A variant against the baseline, on the cases that have ended under both."""

    score: Score
    pairs: int
    better: int
    worse: int
    p: float

    @property
    def is_noise(self) -> bool:
        return self.p >= SIGNIFICANCE

    @property
    def is_regression(self) -> bool:
        return self.worse > self.better and not self.is_noise

    @property
    def finding(self) -> str:
        if not self.pairs:
            return f"{self.score.letter} cannot be compared with A."
        if self.is_noise:
            return f"The difference between {self.score.letter} and A is within noise."
        return f"{self.score.letter} is {'worse' if self.is_regression else 'better'} than A."

    @property
    def evidence(self) -> str:
        if not self.pairs:
            return "No case has ended under both."
        points = 100 * (self.better - self.worse) / self.pairs
        text = (
            f"{points:+.1f} points on {format_count(self.pairs, 'paired case')}: "
            f"{self.better} got better and {self.worse} got worse ({format_p(self.p)})."
        )
        if self.pairs < MIN_SIGNIFICANT_FLIPS:
            return f"{text} So few cases cannot show any difference; add more."
        if self.is_noise and points:
            return f"{text} Chance alone could do that."
        return text


@dataclass(frozen=True, slots=True)
class Report:
    scores: Sequence[Score]
    differences: Sequence[Difference]
    rows: Sequence[Row]
    evaluation: Evaluation
    counted: Sequence[Row]  # those that the figures are from

    @property
    def has_regression(self) -> bool:
        return any(difference.is_regression for difference in self.differences)

    @property
    def flipped(self) -> list[Row]:
        return [row for row in self.rows if row.has_flipped]

    @property
    def failed(self) -> list[Row]:
        return [row for row in self.rows if row.has_failed]

    @property
    def with_errors(self) -> list[Row]:
        return [row for row in self.rows if row.has_error]

    @property
    def left_out(self) -> list[Row]:
        return [row for row in self.rows if row.is_left_out]

    @property
    def paused(self) -> list[Row]:
        return [row for row in self.rows if row.is_paused]

    @property
    def pending(self) -> int:
        verdicts = [trial.verdict for row in self.rows for trial in row.trials]
        return verdicts.count(PENDING)

    @property
    def is_priced(self) -> bool:
        """Return whether every variant has a cost, not all of them 0. If not, use tokens."""
        costs = [score.cost for score in self.scores if score.graded]
        return None not in costs and any(costs)

    @property
    def spending(self) -> list[tuple[Score, float]]:
        """Return each variant that has a pass rate, with what it spent on a case."""
        graded = [score for score in self.scores if score.graded]
        if self.is_priced:
            return [(score, score.cost or 0) for score in graded]
        return [(score, score.tokens or 0) for score in graded]

    @property
    def notes(self) -> list[str]:
        notes = self._describe_cap()
        criteria = (find_criterion(row.case.check_kind, row.case.expected) for row in self.rows)
        if judged := sum(map(bool, criteria)):
            notes.append(
                f"Model-judged: {judged:,} of {format_count(len(self.rows), 'case')}, by the model "
                f"{self.evaluation.judge}, which can be wrong. Its tokens are not counted here."
            )
        if errors := sum(score.errors for score in self.scores):
            notes.append(f"Errors: {errors:,}. An error counts as not passed.")
        if self.pending:
            notes.append(f"Not finished: {format_count(self.pending, 'run')} without a verdict.")
        return notes

    def _describe_cap(self) -> list[str]:
        notes = describe_spending(self.evaluation)
        if count := len(self.left_out):
            notes.append(
                f"Not run: {count:,} of {format_count(len(self.rows), 'case')}, as the cap was "
                "reached. The figures leave out a case unless every variant was run on it."
            )
        return notes


def count_progress(evaluation: Evaluation) -> tuple[int, int]:
    """Return how many trials have a verdict, and how many there are."""
    trials = evaluation.trials
    return trials.exclude(verdict__in=(PENDING, NOT_RUN)).count(), trials.count()


def build_report(evaluation: Evaluation) -> Report:
    evaluation.refresh_from_db(fields=["spent", "reservations"])
    trials, width = list(evaluation.trials.all()), len(evaluation.variants)
    rows = [
        Row(at + 1, Case(**case), trials[at * width : (at + 1) * width])
        for at, case in enumerate(evaluation.cases)
    ]
    counted = [row for row in rows if not row.is_left_out]
    if evaluation.tuned_setup:  # It ranks the variants, also if it was cancelled half way.
        counted = [row for row in counted if all(each.verdict != PENDING for each in row.trials)]
    columns = [[row.trials[at] for row in counted] for at in range(width)]
    scores = [
        _build_score(letter, Variant(**variant), column)
        for letter, variant, column in zip(
            ascii_uppercase, evaluation.variants, columns, strict=False
        )
    ]
    raw = [_compare_with_baseline(scores[at], columns[0], columns[at]) for at in range(1, width)]
    adjusted = apply_holm_correction([difference.p for difference in raw])
    differences = [replace(each, p=p) for each, p in zip(raw, adjusted, strict=True)]
    return Report(scores, differences, rows, evaluation, counted)


def compare_scores(report: Report, baseline: Score, score: Score) -> Difference:
    """Compare any two variants, with no correction for the number of comparisons."""
    first, second = (
        [row.trials[ascii_uppercase.index(each.letter)] for row in report.counted]
        for each in (baseline, score)
    )
    return _compare_with_baseline(score, first, second)


def _build_score(letter: str, variant: Variant, trials: Sequence[Trial]) -> Score:
    graded = [trial for trial in trials if trial.is_graded]
    verdicts = Counter(trial.verdict for trial in trials)
    costs = [trial.cost for trial in graded if trial.cost is not None]
    times = [trial.duration_ms / 1000 for trial in graded if trial.duration_ms is not None]
    return Score(
        letter,
        variant.label,
        verdicts[PASSED],
        len(graded),
        verdicts[ERROR],
        tokens=fmean(trial.tokens for trial in graded) if graded else None,
        cost=fmean(costs) if costs and len(costs) == len(graded) else None,
        seconds=median(times) if times else None,
    )


def _compare_with_baseline(
    score: Score, baseline: Sequence[Trial], trials: Sequence[Trial]
) -> Difference:
    both = zip(baseline, trials, strict=True)
    ended = [(a.verdict, b.verdict) for a, b in both if PENDING not in (a.verdict, b.verdict)]
    pairs = Counter((a == PASSED, b == PASSED) for a, b in ended)
    better, worse = pairs[False, True], pairs[True, False]
    return Difference(score, pairs.total(), better, worse, compute_mcnemar_p(better, worse))


def _format_rate(rate: float | None) -> str:
    """Return a whole percentage, which is 0% or 100% only if none or all passed."""
    if rate is not None and 0 < rate < 1:
        rate = min(max(rate, 0.01), 0.99)
    return _format_figure(rate, "{:.0%}")


def format_p(p: float) -> str:
    if p < 0.001:
        return "p < 0.001"
    return f"p = {p:.3f}"


def _format_figure(value: float | None, form: str) -> str:
    if value is None:
        return "-"
    return form.format(value)


def compute_wilson_interval(passed: int, total: int) -> tuple[float, float]:
    """Return the 95% score interval, which holds for few cases and for rates near 0 or 1."""
    middle = passed + Z**2 / 2
    spread = Z * sqrt(passed * (total - passed) / total + Z**2 / 4)
    scale = total + Z**2
    return max(0.0, (middle - spread) / scale), min(1.0, (middle + spread) / scale)


def compute_mcnemar_p(better: int, worse: int) -> float:
    """Return how often a fair coin would split the flipped cases at least so unevenly."""
    flipped, ways, tail = better + worse, 1, 0
    for count in range(min(better, worse) + 1):
        tail += ways
        ways = ways * (flipped - count) // (count + 1)
    return min(1.0, 2 * tail / 2**flipped)


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Apply Holm's correction, so that more variants do not find more false differences."""
    adjusted, floor = list(p_values), 0.0
    for rank, at in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[at] = floor = max(floor, min(1.0, (len(p_values) - rank) * p_values[at]))
    return adjusted
