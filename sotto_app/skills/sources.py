"""Listing the files of a folder, a zip or an upload. Nothing is read until it is asked for."""

import io
import os
import stat
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

from sotto_app.skills.paths import is_junk
from sotto_app.skills.problems import Limits, Refusal, size_in_words

_LINK = "Links and special files are not imported. Put a copy of the file in its place."
_ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError)
# Beside its files, a zip lists folders, macOS's shadow files and perhaps a whole .git.
_ZIP_ENTRIES_PER_FILE = 20


@dataclass(frozen=True, slots=True)
class SourceFile:
    path: str  # as the source spells it
    size: int
    read: Callable[[], bytes]  # gives at most `size` bytes, or raises Refusal
    fault: str | None = None  # why it must not be read


def uploaded_files(files: Mapping[str, bytes]) -> Iterator[SourceFile]:
    for path, data in files.items():
        yield SourceFile(path, len(data), partial(bytes, data))


def folder_files(root: Path) -> Iterator[SourceFile]:
    folders = [root]
    while folders:
        folder = folders.pop()
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if not entry.is_dir(follow_symlinks=False):
                        yield _disk_file(entry, root)
                    elif not is_junk(entry.name):
                        folders.append(Path(entry))
        except OSError as error:
            yield SourceFile(folder.relative_to(root).as_posix(), 0, bytes, _unreadable(error))


def zip_files(data: bytes, limits: Limits) -> Iterator[SourceFile]:
    if len(data) > limits.total_bytes:
        refuse_size(limits)
    # zipfile builds an object for every entry on opening, whatever count the header claims.
    if data.count(b"PK\x01\x02") > limits.files * _ZIP_ENTRIES_PER_FILE:
        refuse_count(limits)
    try:
        archive = _open_zip(data)
    except _ZIP_FAULTS:
        raise Refusal("The zip is damaged or incomplete. Make it again.") from None
    if sum(entry.compress_size for entry in archive.infolist()) > len(data):
        raise Refusal("The zip's entries overlap, as those of a zip bomb do. Make it again.")
    for entry in archive.infolist():
        if not entry.orig_filename.endswith(("/", "\\")):
            read = partial(_unpack, archive, entry)
            yield SourceFile(entry.orig_filename, entry.file_size, read, _zip_fault(entry))


def read_from_disk(path: Path, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise Refusal(_unreadable(error)) from None


def refuse_size(limits: Limits) -> NoReturn:
    limit = size_in_words(limits.total_bytes)
    raise Refusal(f"The import is over the limit of {limit}, unpacked. Import it in parts.")


def refuse_count(limits: Limits) -> NoReturn:
    raise Refusal(f"The import is over the limit of {limits.files:,} files. Import it in parts.")


def _disk_file(entry: os.DirEntry[str], root: Path) -> SourceFile:
    path = Path(entry).relative_to(root).as_posix()
    if not entry.is_file(follow_symlinks=False):
        return SourceFile(path, 0, bytes, _LINK)
    size = entry.stat().st_size
    return SourceFile(path, size, partial(read_from_disk, Path(entry), size))


def _unreadable(error: OSError) -> str:
    return f"It cannot be read: {error.strerror}."


def _open_zip(data: bytes) -> zipfile.ZipFile:
    try:  # macOS writes names in UTF-8 without saying so
        return zipfile.ZipFile(io.BytesIO(data), metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return zipfile.ZipFile(io.BytesIO(data))


def _zip_fault(entry: zipfile.ZipInfo) -> str | None:
    if stat.S_ISLNK(entry.external_attr >> 16):
        return _LINK
    if entry.flag_bits & 1:
        return "The file has a password. Make the zip again without one."
    # zipfile cannot stop bzip2 or LZMA at a given size, so a few bytes could fill the memory.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return "The file is packed by an unusual method. Make the zip again with Deflate."
    return None


def _unpack(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    try:
        with archive.open(entry) as file:
            # With a size, unpacking stops there, and an understated one fails the checksum.
            return file.read(entry.file_size + 1)
    except (*_ZIP_FAULTS, OverflowError):
        raise Refusal("The file is damaged, or larger than the zip says. Zip it again.") from None
