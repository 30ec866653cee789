"""Getting each text's vector once."""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from sotto_app.skills.matching.memory import Memory, digest

Embedder: TypeAlias = Callable[[Sequence[str]], Iterable[Any]]

_BATCH = 64
_REMEMBERED_PIECES = 4_096


class Vectors:
    """An embedder's vectors, as the bytes of 32-bit floats. Outlives the matchers that use it."""

    def __init__(self, embedder: Embedder) -> None:
        self.embedder = embedder
        self._recent: Memory[bytes] = Memory(_REMEMBERED_PIECES)

    def of_skills(self, texts: Iterable[str], known: Mapping[str, bytes]) -> dict[str, bytes]:
        vectors = {text: known.get(text, b"") for text in texts}
        return vectors | self._embed([text for text, vector in vectors.items() if not vector])

    def of_message(self, pieces: Sequence[str]) -> list[bytes]:
        vectors = {piece: self._recent.get(digest(piece)) or b"" for piece in pieces}
        missing = [piece for piece, vector in vectors.items() if not vector]
        for piece, vector in self._embed(missing).items():
            vectors[piece] = self._recent.keep(digest(piece), vector)
        return [vectors[piece] for piece in pieces]

    def _embed(self, texts: list[str]) -> dict[str, bytes]:
        vectors: dict[str, bytes] = {}
        for start in range(0, len(texts), _BATCH):
            batch = texts[start : start + _BATCH]
            # Clients do send half a surrogate pair, which tokenizers and JSON encoders refuse.
            rows = list(self.embedder([text.encode(errors="replace").decode() for text in batch]))
            if len(rows) != len(batch):
                raise ValueError(
                    f"The embedder must return one vector for each text: "
                    f"it returned {len(rows)} for {len(batch)}."
                )
            vectors.update(zip(batch, (array("f", row).tobytes() for row in rows), strict=True))
        return vectors
