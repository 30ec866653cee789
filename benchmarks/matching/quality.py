"""Judge skill matching on held-out requests: `python -m benchmarks.matching.quality FOLDER...`

The best fired skill is what gets scored. Each cell is F1 / recall / false fires, in percent.
"""

import random
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from unittest.mock import patch

from benchmarks.matching.data import (
    DataSet,
    Query,
    parse_arguments,
    read_data,
    read_starter_skills,
    remove_examples,
)
from benchmarks.matching.fit import fit_kind, list_catalogues
from sotto_app.skills.matching import Matcher
from sotto_app.skills.matching.meaning import Embedder
from sotto_app.skills.matching.scoring import WEIGHTS
from sotto_app.skills.words import extract_request, is_foreign

PASTES = {
    "request, blank line, paste": "{request}\n\n{paste}",
    "paste, blank line, request": "{paste}\n\n{request}",
    "request and paste run on": "{request} {paste}",
    "paste and request run on": "{paste} {request}",
}


class Outcome(NamedTuple):
    wanted: str | None
    fired: str | None


class Figures(NamedTuple):
    f1: float
    recall: float
    false_fires: float


def match_queries(
    matcher: Matcher, queries: Iterable[Query], multilingual: Matcher | None = None
) -> list[Outcome]:
    outcomes = []
    for text, skill in queries:
        reader = multilingual if multilingual and is_foreign(extract_request(text)) else matcher
        outcomes.append(
            Outcome(skill, next((m.skill.name for m in reader.rank(text) if m.fired), None))
        )
    return outcomes


def compute_figures(results: Sequence[Outcome]) -> Figures:
    def compute_percent(part: int, whole: int) -> float:
        return 100 * part / whole if whole else 0.0

    right = sum(1 for wanted, fired in results if fired and fired == wanted)
    fires = sum(1 for result in results if result.fired)
    positives = sum(1 for result in results if result.wanted)
    false_fires = sum(1 for wanted, fired in results if fired and not wanted)
    return Figures(
        compute_percent(2 * right, fires + positives),
        compute_percent(right, positives),
        compute_percent(false_fires, len(results) - positives),
    )


def add_pastes(queries: list[Query], layout: str) -> list[Query]:
    """Return 100 requests, each beside 300 words from requests that need no skill."""
    rng = random.Random(0)
    filler = [query.text for query in queries if not query.skill] or ["Lorem ipsum dolor sit."]

    def make_paste() -> str:
        return " ".join(" ".join(rng.choices(filler, k=100)).split()[:300])

    asked = rng.sample(queries, min(100, len(queries)))
    return [Query(layout.format(request=text, paste=make_paste()), skill) for text, skill in asked]


def print_figures(label: str, *columns: Sequence[Outcome]) -> None:
    cells = (" / ".join(f"{f:4.1f}" for f in compute_figures(column)) for column in columns)
    print(f"  {label:<30}" + "    ".join(cells), flush=True)


def report_own_skills(data: DataSet, queries: list[Query], model: Embedder) -> None:
    """Print each figure with the model, and then by words alone."""
    plain = remove_examples(data.skills)
    small = [pair for pair in list_catalogues(data, queries) if len(pair[0]) < len(plain)]
    rows = {
        "descriptions alone": [(plain, queries)],
        "with examples": [(data.skills, queries)],
        "beside the starter skills": [(data.skills + read_starter_skills(), queries)],
        "five skills": small,
        **{label: [(plain, add_pastes(queries, layout))] for label, layout in PASTES.items()},
    }
    for label, cases in rows.items():
        columns = (
            [found for skills, asked in cases for found in match_queries(Matcher(skills, e), asked)]
            for e in (model, None)
        )
        print_figures(label, *columns)


def report_cross_validation(sets: dict[str, DataSet], model: Embedder) -> None:
    """Judge each half's requests with weights that are fitted to the other half's."""
    outcomes: dict[tuple[str, str], list[Outcome]] = {}
    for fitted, judged in (("tuning", "held_out"), ("held_out", "tuning")):
        parts = [(data, getattr(data, fitted)) for data in sets.values()]
        with patch.dict(
            WEIGHTS, {kind: fit_kind(parts, kind, model) for kind in ("tokens", "model")}
        ):
            for name, data in sets.items():
                for label, skills in (
                    ("alone", remove_examples(data.skills)),
                    ("examples", data.skills),
                    ("starters", data.skills + read_starter_skills()),
                ):
                    found = match_queries(Matcher(skills, model), getattr(data, judged))
                    outcomes.setdefault((name, label), []).extend(found)
    print("cross-validated by skill, in two folds")
    for (name, label), found in outcomes.items():
        print_figures(f"{name}, {label}", found)
        if label == "starters":
            unwanted = Counter(fired for wanted, fired in found if fired and not wanted)
            print(f"    false fires: {dict(unwanted.most_common())}")


def main() -> None:
    arguments, model, multilingual = parse_arguments(__doc__)
    sets = {folder.name: read_data(folder) for folder in arguments.folders}
    for name, data in sets.items():
        queries = data.tuning if arguments.tuning and data.has_own_skills else data.held_out
        print(f"{name}: {len(data.skills)} skills, {len(queries):,} requests")
        if data.has_own_skills:
            report_own_skills(data, queries, model)
            continue
        matcher, foreign, words = (Matcher(data.skills, e) for e in (model, multilingual, None))
        columns = match_queries(matcher, queries, foreign), match_queries(words, queries)
        print_figures("starter skills", *columns)
    fitted = {name: data for name, data in sets.items() if data.has_own_skills}
    if fitted and not arguments.tuning:
        report_cross_validation(fitted, model)


if __name__ == "__main__":
    main()
