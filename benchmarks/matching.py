"""Measure skill matching: `python -m benchmarks.matching FOLDER...`

Each folder holds `skills.jsonl` (name, description, examples) and `queries.jsonl` (text, and the
name of the right skill or null). The best fired skill is what gets scored.
"""

import argparse
import json
import random
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import median
from typing import NamedTuple

from sotto_app.skills.matching import DEFAULT_MODEL, Embedder, LocalEmbedder, Matcher
from sotto_app.skills.skill import Skill

PASTES = {
    "request, blank line, paste": "{request}\n\n{paste}",
    "paste, blank line, request": "{paste}\n\n{request}",
    "request and paste run on": "{request} {paste}",
    "paste and request run on": "{paste} {request}",
}


class Query(NamedTuple):
    text: str
    skill: str | None


class Outcome(NamedTuple):
    wanted: str | None
    fired: str | None


class Figures(NamedTuple):
    f1: float
    precision: float
    recall: float
    false_fires: float


def read(folder: Path) -> tuple[list[Skill], list[Query]]:
    def rows(name: str) -> list[dict]:
        lines = (folder / name).read_text("utf-8-sig").split("\n")
        return [json.loads(line) for line in lines if line.strip()]

    skills = [
        Skill(row["name"], row["description"], "", examples=row.get("examples", []))
        for row in rows("skills.jsonl")
    ]
    return skills, [Query(row["text"], row.get("skill")) for row in rows("queries.jsonl")]


def without_examples(skills: Iterable[Skill]) -> list[Skill]:
    return [replace(skill, examples=[]) for skill in skills]


def remembering(embedder: Embedder) -> Embedder:
    one = cache(lambda text: next(iter(embedder([text]))))
    return lambda texts: [one(text) for text in texts]


def outcomes(matcher: Matcher, queries: Iterable[Query]) -> list[Outcome]:
    return [
        Outcome(skill, next((m.skill.name for m in matcher.rank(text) if m.fired), None))
        for text, skill in queries
    ]


def figures(results: Sequence[Outcome]) -> Figures:
    def share(part: int, whole: int) -> float:
        return 100 * part / whole if whole else 0.0

    right = sum(1 for wanted, fired in results if fired and fired == wanted)
    fires = sum(1 for result in results if result.fired)
    positives = sum(1 for result in results if result.wanted)
    false_fires = sum(1 for wanted, fired in results if fired and not wanted)
    return Figures(
        share(2 * right, fires + positives),
        share(right, fires),
        share(right, positives),
        share(false_fires, len(results) - positives),
    )


def in_threes(
    skills: list[Skill], queries: list[Query], embedder: Embedder | None
) -> list[Outcome]:
    """Twenty catalogues of three skills, each asked its own requests and some that need none."""
    chance = random.Random(0)
    negatives = [query for query in queries if not query.skill]
    results = []
    for _ in range(20):
        three = chance.sample(skills, min(3, len(skills)))
        own = [query for query in queries if query.skill in {skill.name for skill in three}]
        asked = own + chance.sample(negatives, min(len(own), len(negatives)))
        results += outcomes(Matcher(three, embedder), asked)
    return results


def pasted(queries: list[Query], layout: str) -> list[Query]:
    """200 requests, each beside 300 words of requests that need no skill."""
    chance = random.Random(0)
    filler = [query.text for query in queries if not query.skill] or ["Lorem ipsum dolor sit."]

    def paste() -> str:
        return " ".join(" ".join(chance.choices(filler, k=100)).split()[:300])

    asked = chance.sample(queries, min(200, len(queries)))
    return [Query(layout.format(request=text, paste=paste()), skill) for text, skill in asked]


def grown(skills: list[Skill], size: int) -> list[Skill]:
    """A catalogue of any size, whose descriptions join halves of the real ones."""
    chance = random.Random(0)
    made = []
    for number in range(size):
        first, second = chance.choices(skills, k=2)
        start, end = first.description.split(), second.description.split()
        description = " ".join(start[: len(start) // 2] + end[len(end) // 2 :])
        made.append(Skill(f"{first.name}-{number}", description, ""))
    return made


def cpu_ms(jobs: Sequence[Callable[[str], object]], queries: list[Query]) -> list[float]:
    """Each job's median CPU time for a short message that it has not seen, taken in turns."""
    texts = list(dict.fromkeys(query.text for query in queries if len(query.text.split()) <= 30))
    times: list[list[float]] = [[] for _ in jobs]
    for text in random.Random(0).sample(texts, min(300, len(texts))):
        for job, taken in zip(jobs, times, strict=True):
            start = time.process_time()
            job(text)
            taken.append(1000 * (time.process_time() - start))
    return [median(taken) for taken in times]


def show(label: str, results: Sequence[Outcome]) -> None:
    print(f"  {label:<30}" + "".join(f"{figure:>13.1f}" for figure in figures(results)), flush=True)


def report_quality(skills: list[Skill], queries: list[Query], embedder: Embedder | None) -> None:
    plain = without_examples(skills)
    matcher = Matcher(plain, embedder)
    print(f"{matcher.kind:<32}" + "".join(f"{name:>13}" for name in Figures._fields))
    show("descriptions alone", outcomes(matcher, queries))
    show("with examples", outcomes(Matcher(skills, embedder), queries))
    show("3 skills", in_threes(plain, queries, embedder))
    for label, layout in PASTES.items():
        show(label, outcomes(matcher, pasted(queries, layout)))


def report_speed(
    skills: list[Skill], queries: list[Query], embedder: Embedder | None, size: int
) -> None:
    catalogue = grown(skills, size)
    # The made-up skills repeat their clauses, which are embedded once to save minutes.
    stored = Matcher(catalogue, embedder and remembering(embedder)).vectors
    matchers = [Matcher(s, embedder, stored=stored) for s in (skills, catalogue[:100], catalogue)]
    jobs = [matcher.rank for matcher in matchers] + [lambda text: embedder and embedder([text])]
    own, small, large, model = cpu_ms(jobs, queries)
    catalogue[0] = replace(catalogue[0], description="Edited.")
    start = time.process_time()
    Matcher(catalogue, embedder, previous=matchers[-1])
    rebuilt = 1000 * (time.process_time() - start)
    print(f"  CPU per short message: {own:.2f} ms; the model alone: {model:.2f} ms")
    print(f"  100 skills: {small:.2f} ms; {size:,}: {large:.2f} ms; ratio {large / small:.2f}")
    print(f"  rebuilding {size:,} skills after one edit: {rebuilt:.0f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on the Hub, or a folder")
    parser.add_argument("--large", type=int, default=5000, help="skills to time; 0 skips timing")
    arguments = parser.parse_args()
    model = LocalEmbedder(arguments.model)
    for folder in arguments.folders:
        skills, queries = read(folder)
        print(f"\n{folder.name}: {len(skills)} skills, {len(queries):,} requests")
        for quick, timed in ((remembering(model), model), (None, None)):
            report_quality(skills, queries, quick)
            if arguments.large:
                report_speed(skills, queries, timed, arguments.large)


if __name__ == "__main__":
    main()
