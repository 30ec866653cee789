"""The results as a Markdown table and as a plot."""

from math import sqrt
from pathlib import Path
from statistics import fmean, pvariance

from benchmarks.answers.settings import BASELINES, ONLY, Result
from sotto_app.services.evaluations.report import Z, compute_wilson_interval

HEADINGS = (
    *("Request", "Setting", "Cases", "Right, %", "Against the first row of its request"),
    *("Against step by step", "Only the answer", "Calls", "Tokens in", "Tokens out", "Seconds"),
)


def format_table(results: dict[str, Result]) -> str:
    lines = [HEADINGS, ["---", "---", *["--:"] * (len(HEADINGS) - 2)]]
    for result in results.values():
        request, count, spent = result.setting.request, len(result.correct), result.spent
        lines.append(
            [
                *(request, result.setting.label, str(count)),
                "**{:.0f}** ({:.0f} to {:.0f})".format(*_compute_accuracy(result)),
                *(_format_difference(result, results.get(name)) for name in BASELINES[request]),
                f"{result.only_answers / count:.0%}" if request == ONLY else "",
                f"{spent['calls'] / count:.1f}",
                *(f"{spent[name] / count:,.0f}" for name in ("prompt", "completion", "seconds")),
            ]
        )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _compute_accuracy(result: Result) -> tuple[float, float, float]:
    """Return the percentage of right replies, and its 95% interval."""
    low, high = compute_wilson_interval(sum(result.correct), len(result.correct))
    return 100 * fmean(result.correct), 100 * low, 100 * high


def _format_difference(result: Result, baseline: Result | None) -> str:
    """Write the gain in points, with its 95% interval, on the cases that both were asked."""
    if baseline is None or baseline is result:
        return ""
    gains = [100 * (a - b) for a, b in zip(result.correct, baseline.correct, strict=False)]
    mean, margin = fmean(gains), Z * sqrt(pvariance(gains) / len(gains))
    low, high = max(-100, mean - margin), min(100, mean + margin)
    return f"{round(mean):+} ({round(low):+} to {round(high):+})"


def save_plot(results: dict[str, Result], file: Path) -> None:
    from matplotlib.figure import Figure  # Only `make bench-answers` installs it.

    requests = list(dict.fromkeys(result.setting.request for result in results.values()))
    groups = [[r for r in results.values() if r.setting.request == each] for each in requests]
    figure = Figure(figsize=(9, 0.8 + 0.5 * len(groups) + 0.3 * len(results)), layout="constrained")
    heights = [len(group) for group in groups]
    panels = figure.subplots(len(groups), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    for axes, request, group in zip(panels, requests, groups, strict=True):
        for result in group:
            share, low, high = _compute_accuracy(result)
            colour = "#9ca3af" if result.setting.thinking is None else "#a78bfa"
            interval = [[max(0, share - low)], [max(0, high - share)]]
            bar = axes.barh(result.setting.label, share, xerr=interval, color=colour)
            axes.bar_label(bar, [f"{share:.0f}% of {len(result.correct)}"], padding=4)
        axes.set_title(request, loc="left", fontsize=10, fontweight="bold")
        axes.set(xlim=(0, 100), ylim=(len(group) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("Right replies, %, with the 95% interval")
    figure.savefig(file, dpi=90)
