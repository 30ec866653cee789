"""Getting each text's vector once. Needs numpy."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from sotto_app.skills.matching.embedder import Embedder
from sotto_app.skills.matching.memory import Memory, digest

Floats: TypeAlias = NDArray[np.float32]

_BATCH = 64
_REMEMBERED_PIECES = 4_096


class Vectors:
    """An embedder and its memory of recent messages, which outlives the matchers that use it."""

    def __init__(self, embedder: Embedder) -> None:
        self.embedder = embedder
        self._recent: Memory[Floats] = Memory(_REMEMBERED_PIECES)

    def of_skills(self, texts: Iterable[str], known: Mapping[str, bytes]) -> dict[str, bytes]:
        """Each text's vector, ready to be stored. A text of several lines gets their mean."""
        vectors = {text: known.get(text, b"") for text in texts}
        missing = [text for text, vector in vectors.items() if not vector]
        for batch in _batches(missing):
            lines = self._embed(line for text in batch for line in text.split("\n"))
            for text in batch:
                mean = np.mean([lines[line] for line in text.split("\n")], axis=0)
                vectors[text] = mean.tobytes()
        return vectors

    def of_message(self, pieces: Sequence[str]) -> list[Floats]:
        vectors = {p: v for p in pieces if (v := self._recent.get(digest(p))) is not None}
        for piece, vector in self._embed(p for p in pieces if p not in vectors).items():
            vectors[piece] = self._recent.keep(digest(piece), vector)
        return [vectors[piece] for piece in pieces]

    def _embed(self, texts: Iterable[str]) -> dict[str, Floats]:
        vectors: dict[str, Floats] = {}
        for batch in _batches(list(dict.fromkeys(texts))):
            # Clients do send half a surrogate pair, which tokenizers and JSON encoders refuse.
            rows = list(self.embedder([text.encode(errors="replace").decode() for text in batch]))
            if len(rows) != len(batch):
                raise ValueError(
                    "The embedder must return one vector for each text, "
                    f"but it returned {len(rows)} for {len(batch)}."
                )
            vectors.update(zip(batch, unit(np.array(rows, np.float32)), strict=True))
        return vectors


def unit(vectors: Floats) -> Floats:
    # A vector at the origin is all rounding error, which must not grow to length 1.
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-3)


def _batches(texts: list[str]) -> Iterable[list[str]]:
    return (texts[start : start + _BATCH] for start in range(0, len(texts), _BATCH))
