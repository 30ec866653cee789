"""Attached files, stored by their digest."""

from collections.abc import Iterable, Mapping
from hashlib import sha256

from sotto_app.models import SkillFile


def digests_of(files: Mapping[str, bytes]) -> dict[str, str]:
    return {path: sha256(data).hexdigest() for path, data in sorted(files.items())}


def store_files(contents: Iterable[bytes]) -> None:
    rows = [SkillFile(sha256(data).hexdigest(), len(data), data) for data in set(contents)]
    SkillFile.objects.bulk_create(rows, batch_size=20, ignore_conflicts=True)


def read_files(digests: Mapping[str, str]) -> dict[str, bytes]:
    stored = SkillFile.objects.in_bulk(set(digests.values()))
    return {path: bytes(stored[digest].data) for path, digest in digests.items()}


def file_sizes(digests: Mapping[str, str]) -> dict[str, int]:
    stored = SkillFile.objects.defer("data").in_bulk(set(digests.values()))
    return {path: stored[digest].size for path, digest in digests.items()}
