"""How near each skill's meaning is to a request's. Needs numpy."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from sotto_app.skills.matching.background import ORDINARY, RELATED
from sotto_app.skills.matching.embedder import Embedder
from sotto_app.skills.matching.profile import Profile
from sotto_app.skills.matching.vectors import Floats, Vectors, unit

_DESCRIPTION_WEIGHT = 2  # against 1 for each example
_SAME_SUBJECT = 0.5  # "What should I cook?" must not count against a skill for recipes
_RELATED_COSINE = 0.34  # what the default model gives the RELATED pairs


class MeaningIndex:
    """Cosines are taken about the mean of ordinary requests, and scaled by the RELATED pairs.

    Some models give 0.8 to any two texts, and others 0.1. This puts them all on one scale.
    """

    def __init__(
        self,
        profiles: Sequence[Profile],
        embedder: Embedder,
        stored: Mapping[str, bytes],
        previous: "MeaningIndex | None",
    ) -> None:
        if previous and previous._source.embedder != embedder:
            previous = None
        self._source: Vectors = previous._source if previous else Vectors(embedder)
        descriptions, requests = zip(*RELATED, strict=True)
        texts = [*ORDINARY, *descriptions, *requests]
        texts += [text for profile in profiles for text in profile.embedded_texts]
        known = {**stored, **previous.vectors} if previous else stored
        self.vectors: dict[str, bytes] = self._source.of_skills(texts, known)

        self._origin = self._stored(ORDINARY).mean(axis=0)
        self._ordinary = self._directions(ORDINARY)
        related = (self._directions(descriptions) * self._directions(requests)).sum(axis=1).mean()
        self._scale = float(np.clip(_RELATED_COSINE / max(related, 1e-6), 0.5, 1.5))

        reused = dict(zip(previous._profiles, previous._skills, strict=True)) if previous else {}
        self._profiles: Sequence[Profile] = profiles
        self._skills: Floats = np.array(
            [reused[p] if p in reused else self._centre(p) for p in profiles], np.float32
        )

    def embed(self, pieces: Sequence[str]) -> list[Floats]:
        return [unit(v - self._origin) * self._scale for v in self._source.of_message(pieces)]

    def shortlist(self, request: Floats, hidden: Collection[int], count: int) -> list[int]:
        # Not `@`: for a large catalogue, BLAS would wake a thread on every core.
        nearness = np.einsum("ij,j->i", self._skills, request)
        nearness[list(hidden)] = -np.inf
        nearest = np.argpartition(-nearness, min(count, len(nearness) - 1))[:count]
        return [position for position in nearest.tolist() if position not in hidden]

    def nearness(self, request: Floats, positions: Sequence[int]) -> list[float]:
        return np.einsum("ij,j->i", self._skills[list(positions)], request).tolist()

    def ordinariness(self, request: Floats, positions: Sequence[int]) -> list[float]:
        """How near the request is to an ordinary one that is not on each skill's own subject."""
        subjects = np.einsum("ij,kj->ik", self._skills[list(positions)], self._ordinary)
        is_other = subjects * self._scale < _SAME_SUBJECT
        return (is_other * (self._ordinary @ request)).max(axis=1).tolist()

    def likeness(self, request: Floats, text: str) -> float:
        """How near the request is to one example or counter-example."""
        return float(self._directions([text])[0] @ request)

    def _centre(self, profile: Profile) -> Floats:
        texts = [profile.outline] * _DESCRIPTION_WEIGHT if profile.outline else []
        texts += profile.example_lines
        return unit(self._directions(texts).sum(axis=0)) if texts else np.zeros_like(self._origin)

    def _directions(self, texts: Sequence[str]) -> Floats:
        return unit(self._stored(texts) - self._origin)

    def _stored(self, texts: Sequence[str]) -> Floats:
        return np.array([np.frombuffer(self.vectors[text], np.float32) for text in texts])
