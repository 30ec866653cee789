"""Scoring skills by how near their meaning is to a request's. Needs numpy."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from sotto_app.skills.matching.profile import Profile

Floats = NDArray[np.float32]


class MeaningIndex:
    def __init__(self, profiles: Sequence[Profile], vectors: Mapping[str, bytes]) -> None:
        self._vectors = vectors
        width = len(next(iter(vectors.values()))) // 4
        self._skills = np.zeros((len(profiles), width), np.float32)
        for position, profile in enumerate(profiles):
            if profile.texts:
                self._skills[position] = _unit(self._rows(profile.texts).sum(axis=0))

    def scores(self, vector: bytes) -> Floats:
        return np.einsum("ij,j->i", self._skills, _unit(np.frombuffer(vector, np.float32)))

    def likeness(self, vector: bytes, texts: Sequence[str]) -> list[float]:
        return (self._rows(texts) @ _unit(np.frombuffer(vector, np.float32))).tolist()

    def _rows(self, texts: Sequence[str]) -> Floats:
        joined = b"".join(self._vectors[text] for text in texts)
        return _unit(np.frombuffer(joined, np.float32).reshape(len(texts), -1))


def _unit(vectors: Floats) -> Floats:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)
