"""Keeping skills' vectors, so that a restart or another process need not embed them again."""

from collections.abc import Collection, Mapping
from hashlib import sha256

from sotto_app.models import SkillVector

_BATCH = 500


def stored_vectors(model: str) -> dict[str, bytes]:
    rows = SkillVector.objects.filter(model=model).values_list("text", "vector")
    return {text: bytes(vector) for text, vector in rows.iterator()}


def update_vectors(model: str, before: Collection[str], now: Mapping[str, bytes]) -> None:
    """Store the vectors that are new, and drop those that no skill needs any more."""
    new = [
        SkillVector(_digest(model, text), model, text, vector)
        for text, vector in now.items()
        if text not in before
    ]
    unused = [_digest(model, text) for text in before if text not in now]
    # A transaction for each batch, so that traces are not kept waiting behind a large import.
    for start in range(0, len(new), _BATCH):
        SkillVector.objects.bulk_create(new[start : start + _BATCH], ignore_conflicts=True)
    for start in range(0, len(unused), _BATCH):
        SkillVector.objects.filter(pk__in=unused[start : start + _BATCH]).delete()


def _digest(model: str, text: str) -> str:
    return sha256(f"{model}\n{text}".encode()).hexdigest()
