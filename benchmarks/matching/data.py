"""The labelled requests that matching is fitted and judged on.

A folder holds `queries.jsonl` (text, and the name of the right skill or null) and `skills.jsonl`
(name, description, examples). Without the second file, the skills are the starter skills.
"""

import argparse
import atexit
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

import numpy as np

from sotto_app.skills.bundle import read_path
from sotto_app.skills.matching.meaning import (
    DEFAULT_MODEL,
    MULTILINGUAL_MODEL,
    Embedder,
    LocalEmbedder,
)
from sotto_app.skills.matching.multilingual import MultilingualEmbedder
from sotto_app.skills.skill import Skill

STARTER_FOLDER = Path(__file__).parents[2] / "skills_seed"


class Query(NamedTuple):
    text: str
    skill: str | None


@dataclass(frozen=True)
class DataSet:
    skills: list[Skill]
    tuning: list[Query]
    held_out: list[Query]
    has_own_skills: bool


@cache
def read_starter_skills() -> list[Skill]:
    return list(read_path(STARTER_FOLDER).skills)


def read_data(folder: Path) -> DataSet:
    """Read a set, and hold out half of its skills. A set for the starter skills stays whole."""
    queries = [Query(row["text"], row.get("skill")) for row in _read_rows(folder / "queries.jsonl")]
    if not (folder / "skills.jsonl").exists():
        return DataSet(read_starter_skills(), [], queries, has_own_skills=False)
    skills = [
        Skill(row["name"], row["description"], "", examples=row.get("examples", []))
        for row in _read_rows(folder / "skills.jsonl")
    ]
    names = sorted((skill.name for skill in skills), key=lambda name: crc32(name.encode()))[::2]
    tuned = {q.text for q in queries if q.skill in names}
    tuned |= {q.text for q in queries if not q.skill and crc32(q.text.encode()) % 2 == 0}
    tuning = [query for query in queries if query.text in tuned]
    held_out = [query for query in queries if query.text not in tuned]
    return DataSet(skills, tuning, held_out, has_own_skills=True)


def _read_rows(file: Path) -> list[dict]:
    return [json.loads(line) for line in file.read_text("utf-8-sig").split("\n") if line.strip()]


def remove_examples(skills: Iterable[Skill]) -> list[Skill]:
    return [replace(skill, examples=[]) for skill in skills]


class CachedEmbedder:
    """Embeds each text once. Given a folder, it keeps the vectors there for the next run."""

    def __init__(self, embedder: Embedder, folder: Path | None = None) -> None:
        self._embedder = embedder
        self._file = folder / f"{crc32(embedder.name.encode())}.npz" if folder else None
        self._vectors = {}
        if self._file and self._file.exists():
            saved = np.load(self._file)
            self._vectors = dict(
                zip(json.loads(saved["texts"].tobytes()), saved["vectors"], strict=True)
            )

    def __getattr__(self, name: str) -> object:
        return getattr(self._embedder, name)

    def __call__(self, texts: Sequence[str]) -> list:
        if new := [text for text in texts if text not in self._vectors]:
            self._vectors.update(zip(new, self._embedder(new), strict=True))
        return [self._vectors[text] for text in texts]

    def save(self) -> None:
        if self._file:
            texts = np.frombuffer(json.dumps(list(self._vectors)).encode(), np.uint8)
            np.savez(self._file, texts=texts, vectors=np.float32(list(self._vectors.values())))


def parse_arguments(description: str) -> tuple[argparse.Namespace, CachedEmbedder, CachedEmbedder]:
    """Return the command's arguments, the model and the multilingual model."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on the Hub, or a folder")
    parser.add_argument("--vectors", type=Path, help="a folder that keeps vectors between runs")
    parser.add_argument("--tuning", action="store_true", help="judge on the tuning half")
    arguments = parser.parse_args()
    models = (LocalEmbedder(arguments.model), MultilingualEmbedder(MULTILINGUAL_MODEL))
    model, multilingual = (CachedEmbedder(embedder, arguments.vectors) for embedder in models)
    atexit.register(model.save)
    atexit.register(multilingual.save)
    return arguments, model, multilingual
