"""Writing skills as standard folders, on the disk or in a zip."""

import io
import os
import shutil
import stat
import zipfile
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from sotto_app.skills.skill import SKILL_FILE, Skill, check_attachment_path, standardize_name
from sotto_app.skills.skill_file import render_skill


def export_zip(skills: Iterable[Skill]) -> bytes:
    """Return a zip with one folder to a skill. The same skills always give the same bytes."""
    folders = _render_folders(skills).items()
    return _pack({f"{name}/{path}": files[path] for name, files in folders for path in files})


def export_archive(skill: Skill) -> bytes:
    """Return a zip with SKILL.md at its root, which has the same bytes on every machine."""
    return _pack(_render_files(skill), zipfile.ZIP_STORED)  # Builds of zlib compress differently.


def _pack(files: dict[str, bytes], method: int = zipfile.ZIP_DEFLATED) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, data in files.items():
            entry = zipfile.ZipInfo(path)
            entry.external_attr = (stat.S_IFREG | 0o644) << 16
            archive.writestr(entry, data, method)
    return buffer.getvalue()


def export_folders(
    skills: Iterable[Skill], destination: str | os.PathLike[str], *, replace: bool = False
) -> list[Path]:
    """Write one folder to a skill under `destination`, and return the folders.

    If one is there already, this raises FileExistsError before anything is written, or with
    `replace` removes it first, so that a file deleted from the skill does not come back.
    """
    folders = {Path(destination, name): files for name, files in _render_folders(skills).items()}
    for folder in folders:
        if folder.is_symlink() or (folder.exists() and not (replace and folder.is_dir())):
            raise FileExistsError(f"{folder} already exists. Move it, or export somewhere else.")
    for folder, files in folders.items():
        if folder.exists():
            shutil.rmtree(folder)
        for path, data in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(data)
    return list(folders)


def _render_folders(skills: Iterable[Skill]) -> dict[str, dict[str, bytes]]:
    folders: dict[str, dict[str, bytes]] = {}
    # Standard names choose first: only they have to equal their folder's name.
    for skill in sorted(skills, key=lambda s: (s.name != standardize_name(s.name), s.name)):
        folder = name = standardize_name(skill.name)
        suffixes = count(2)
        while folder in folders:
            folder = f"{name}-{next(suffixes)}"
        folders[folder] = _render_files(skill)
    return folders


def _render_files(skill: Skill) -> dict[str, bytes]:
    for path in skill.files:
        if fault := check_attachment_path(path, skill.files):
            raise ValueError(f"The skill {skill.name} cannot be exported with {path!r}. {fault}")
    return {SKILL_FILE: render_skill(skill).encode(), **dict(sorted(skill.files.items()))}
