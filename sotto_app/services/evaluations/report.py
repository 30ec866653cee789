"""What an evaluation found, for the admin and the terminal alike."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median
from string import ascii_uppercase

from sotto_app.models import Case, Evaluation, Trial
from sotto_app.services.evaluations import statistics
from sotto_app.services.evaluations.variants import Variant

PASSED, FAILED, ERROR = Trial.Verdict.PASSED, Trial.Verdict.FAILED, Trial.Verdict.ERROR
PENDING = Trial.Verdict.PENDING
FEWEST_TELLING_FLIPS = 6  # With five, all one way, p is still 0.0625.


@dataclass(frozen=True, slots=True)
class Score:
    """One variant's results. A trial that ended in an error counts in none of its averages."""

    letter: str
    label: str
    passed: int
    graded: int
    errors: int
    tokens: float | None  # the mean for a case, as is the cost
    cost: float | None
    seconds: float | None  # the median

    @property
    def rate(self) -> float | None:
        return self.passed / self.graded if self.graded else None

    @property
    def interval(self) -> tuple[float, float]:
        return statistics.wilson_interval(self.passed, self.graded) if self.graded else (0, 1)

    @property
    def figures(self) -> dict[str, str]:
        low, high = self.interval
        return {
            "Passed": f"{self.passed}/{self.graded}",
            "Rate": _shown(self.rate, "{:.0%}"),
            "95% interval": f"{low:.0%} to {high:.0%}" if self.graded else "-",
            "Errors": str(self.errors),
            "Tokens": _shown(self.tokens, "{:,.0f}"),
            "Cost": _shown(self.cost, "${:.6f}"),
            "Latency": _shown(self.seconds, "{:.2f} s"),
        }


@dataclass(frozen=True, slots=True)
class Row:
    """A case, with its trial under each variant."""

    number: int
    case: Case
    trials: Sequence[Trial]

    @property
    def has_flipped(self) -> bool:
        return {PASSED, FAILED} <= {trial.verdict for trial in self.trials}

    @property
    def has_error(self) -> bool:
        return any(trial.verdict == ERROR for trial in self.trials)

    @property
    def is_paused(self) -> bool:
        return any(trial.verdict == PENDING and trial.run_id for trial in self.trials)


@dataclass(frozen=True, slots=True)
class Difference:
    """A variant against the baseline, on the cases that have a verdict under both."""

    score: Score
    pairs: int
    better: int
    worse: int
    p: float

    @property
    def is_noise(self) -> bool:
        return self.p >= statistics.SIGNIFICANCE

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
            return "No case has a verdict under both."
        points = 100 * (self.better - self.worse) / self.pairs
        chance = "p < 0.001" if self.p < 0.001 else f"p = {self.p:.3f}"
        text = (
            f"{points:+.1f} points on {self.pairs} paired cases: "
            f"{self.better} got better and {self.worse} got worse ({chance})."
        )
        if self.pairs < FEWEST_TELLING_FLIPS:
            return f"{text} So few cases cannot show any difference; add more."
        return f"{text} Chance alone could do that." if self.is_noise and points else text


@dataclass(frozen=True, slots=True)
class Report:
    scores: Sequence[Score]
    differences: Sequence[Difference]
    rows: Sequence[Row]
    judge: str

    @property
    def flipped(self) -> list[Row]:
        return [row for row in self.rows if row.has_flipped]

    @property
    def with_errors(self) -> list[Row]:
        return [row for row in self.rows if row.has_error]

    @property
    def paused(self) -> list[Row]:
        return [row for row in self.rows if row.is_paused]

    @property
    def pending(self) -> int:
        verdicts = [trial.verdict for row in self.rows for trial in row.trials]
        return verdicts.count(PENDING)

    @property
    def is_priced(self) -> bool:
        """Whether cost can stand against quality. Where a price is unknown, tokens do."""
        return all(score.cost is not None for score in self.scores if score.graded)

    @property
    def spending(self) -> list[tuple[Score, float]]:
        """Each variant that has a pass rate, with what it spent on a case."""
        graded = [score for score in self.scores if score.graded]
        return [(s, (s.cost if self.is_priced else s.tokens) or 0) for s in graded]

    @property
    def notes(self) -> list[str]:
        notes = []
        if judged := sum(row.case.check_kind == Case.Check.JUDGE for row in self.rows):
            notes.append(
                f"Model-judged: {judged} of {len(self.rows)} cases were graded by the model "
                f"{self.judge}, which can be wrong. Its tokens are not counted here."
            )
        if errors := sum(score.errors for score in self.scores):
            notes.append(f"Errors: {errors}. They count as neither passed nor failed.")
        if self.pending:
            notes.append(f"Not finished: {self.pending} runs have no verdict yet.")
        return notes


def progress_of(evaluation: Evaluation) -> tuple[int, int]:
    """How many trials have a verdict, and of how many."""
    trials = evaluation.trials
    return trials.exclude(verdict=PENDING).count(), trials.count()


def report_of(evaluation: Evaluation) -> Report:
    trials, width = list(evaluation.trials.all()), len(evaluation.variants)
    columns = [trials[at::width] for at in range(width)]
    scores = [
        _score(letter, Variant(**variant), column)
        for letter, variant, column in zip(
            ascii_uppercase, evaluation.variants, columns, strict=False
        )
    ]
    raw = [_difference(scores[at], columns[0], columns[at]) for at in range(1, width)]
    adjusted = statistics.holm_adjusted([difference.p for difference in raw])
    differences = [replace(each, p=p) for each, p in zip(raw, adjusted, strict=True)]
    rows = [
        Row(at + 1, Case(**case), trials[at * width : (at + 1) * width])
        for at, case in enumerate(evaluation.cases)
    ]
    return Report(scores, differences, rows, evaluation.judge)


def _score(letter: str, variant: Variant, trials: Sequence[Trial]) -> Score:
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


def _difference(score: Score, baseline: Sequence[Trial], trials: Sequence[Trial]) -> Difference:
    both = zip(baseline, trials, strict=True)
    pairs = Counter((a.verdict, b.verdict) for a, b in both if a.is_graded and b.is_graded)
    better, worse = pairs[FAILED, PASSED], pairs[PASSED, FAILED]
    return Difference(score, pairs.total(), better, worse, statistics.mcnemar_p(better, worse))


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)
