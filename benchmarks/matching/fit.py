"""Fit the weights in scoring.py: `python -m benchmarks.matching.fit FOLDER...`

Only each set's tuning half is read. A request picks one skill or none, by a softmax over the
weighted signals. The constant is then moved until few requests that need no skill fire one.
"""

import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.matching.data import DataSet, Query, parse_arguments, read_data, remove_examples
from sotto_app.skills.matching import Matcher
from sotto_app.skills.matching.meaning import Embedder
from sotto_app.skills.matching.scoring import Signals
from sotto_app.skills.matching.word_index import Passage
from sotto_app.skills.skill import Skill
from sotto_app.skills.words import extract_excerpts

# New skills get more false fires than these, and the model has the last word on most of them.
# A request in another language is further from every skill than its English stand-in here.
FALSE_FIRES_PERCENT = {"words": 2, "tokens": 2, "model": 1.25, "multilingual": 4}
SMALL_CATALOGUE = 5
UNUSED_SIGNALS = {
    "words": ("meaning", "examples"),
    "tokens": (),
    "model": (),
    # The sets are English. Without their words they stand in for requests in another language.
    "multilingual": ("wording",),
}


class Batch(NamedTuple):
    signals: np.ndarray  # by request, skill and signal
    wanted: np.ndarray  # each request's skill by position, or -1


def list_catalogues(
    data: DataSet, queries: list[Query]
) -> Iterator[tuple[list[Skill], list[Query]]]:
    """Yield all the skills and then a few at a time, with and without examples, with requests."""
    rng = random.Random(0)
    negatives = [query for query in queries if not query.skill]
    asked_for = {query.skill for query in queries}
    for skills in (remove_examples(data.skills), data.skills):
        yield skills, queries
        own = [skill for skill in skills if skill.name in asked_for]
        rng.shuffle(own)
        for start in range(0, len(own) - SMALL_CATALOGUE + 1, SMALL_CATALOGUE):
            few = own[start : start + SMALL_CATALOGUE]
            positives = [q for q in queries if q.skill in {skill.name for skill in few}]
            yield few, positives + rng.sample(negatives, min(30, len(negatives)))


def measure_batch(
    skills: list[Skill], queries: list[Query], kind: str, embedder: Embedder
) -> Batch:
    scorer = Matcher(skills, None if kind == "words" else embedder).scorer
    index = scorer.tokens if kind == "tokens" else scorer.meaning
    positions = {skill.name: position for position, skill in enumerate(skills)}
    signals, wanted = [], []
    for text, skill in queries:
        if len(excerpts := extract_excerpts(text)) == 1:
            vector = index.embed(excerpts)[0] if index else None
            request, every = Passage.from_texts(excerpts), range(len(skills))
            signals.append(scorer.measure_signals(request, index, vector, every, len(skills)))
            wanted.append(positions.get(skill, -1))
    is_used = [name not in UNUSED_SIGNALS[kind] for name in Signals._fields]
    return Batch(np.array(signals) * is_used, np.array(wanted))


def fit_weights(batches: Sequence[Batch], false_fires_percent: float) -> Signals:
    """Run Newton's method, with a standard normal prior on each weight."""
    weights = np.zeros(len(Signals._fields))
    for _ in range(20):
        gradient, curvature = weights.copy(), np.eye(len(weights))
        for signals, wanted in batches:
            odds = np.exp(signals @ weights)
            chances = odds / (1 + odds.sum(axis=1, keepdims=True))
            expected = np.einsum("qs,qsd->qd", chances, signals)
            observed = signals[np.arange(len(wanted)), wanted] * (wanted >= 0)[:, None]
            gradient += (expected - observed).sum(axis=0)
            rows = signals.reshape(-1, len(weights))
            curvature += (rows.T * chances.ravel()) @ rows - expected.T @ expected
        step = np.linalg.solve(curvature, gradient)
        weights -= step / max(1, np.abs(step).max() / 3)  # Long first steps would overshoot.
    unwanted = np.concatenate([(b.signals[b.wanted < 0] @ weights).max(axis=1) for b in batches])
    weights[-1] -= np.percentile(unwanted, 100 - false_fires_percent)
    return Signals(*weights.round(1).tolist())


def fit_kind(
    parts: Sequence[tuple[DataSet, list[Query]]], kind: str, embedder: Embedder
) -> Signals:
    catalogues = (catalogue for part in parts for catalogue in list_catalogues(*part))
    batches = [measure_batch(*catalogue, kind, embedder) for catalogue in catalogues]
    return fit_weights(batches, FALSE_FIRES_PERCENT[kind])


def main() -> None:
    arguments, model, multilingual = parse_arguments(__doc__)
    parts = [(data, data.tuning) for data in map(read_data, arguments.folders)]
    for kind in UNUSED_SIGNALS:
        weights = fit_kind(parts, kind, multilingual if kind == "multilingual" else model)
        print(f'    "{kind}": Signals{tuple(weights)},', flush=True)


if __name__ == "__main__":
    main()
