"""The files that a request carries in its messages, as a skill's scripts get them."""

import re
from base64 import b64decode
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from urllib.parse import unquote_to_bytes

from sotto_app.core.messages import Json, Message

RUN_SKILL_SCRIPT = "run_skill_script"  # A run that offers this tool has a folder for attachments.
MAX_NAME_CHARACTERS = 60  # Of up to 4 bytes each, where a file's name may have 255.

_UNUSABLE = re.compile("[\0-\x1f\x7f:\ud800-\udfff]")


def read_attachments(messages: Sequence[Message]) -> dict[str, bytes]:
    """Return the bytes of each attachment by name. A later file replaces one of the same name."""
    files = {}
    for _, _, name, data in _find_attachments(messages):
        content = data
        if data.startswith("data:"):
            head, _, content = data.partition(",")
            if not head.endswith(";base64"):
                files[name] = unquote_to_bytes(content.encode(errors="replace"))
                continue
        with suppress(ValueError):  # The script will report that the file is missing.
            files[name] = b64decode(f"{content}==")
    return files


def name_attachments(messages: Sequence[Message]) -> list[Message]:
    """Tell the model each attachment's name. Only images and PDFs stay: providers refuse others."""
    named = list(messages)
    for index, position, name, data in reversed(list(_find_attachments(messages))):
        parts = list(named[index]["content"])
        note = {"type": "text", "text": f"[The attached file {name} is in the scripts' folder.]"}
        is_readable = parts[position]["type"] == "image_url" or name.lower().endswith(".pdf")
        if is_readable or data.startswith("data:application/pdf"):
            parts.insert(position + 1, note)
        else:
            parts[position] = note
        named[index] = named[index] | {"content": parts}
    return named


def _find_attachments(messages: Sequence[Message]) -> Iterator[tuple[int, int, str, str]]:
    """Yield each attachment's message index, position, file name and encoded content."""
    count = 0
    for index, message in enumerate(messages):
        if message["role"] == "user" and isinstance(message.get("content"), list):
            for position, part in enumerate(message["content"]):
                if found := _read_part(part, count + 1):
                    count += 1
                    yield index, position, *found


def _read_part(part: Json, number: int) -> tuple[str, str] | None:
    match part:
        case {"type": "file", "file": {"file_data": str(data)} as file}:
            given = _UNUSABLE.sub("_", str(file.get("filename") or "")).replace("\\", "/")
            name = PurePosixPath(given).name[-MAX_NAME_CHARACTERS:]
            return (name if name.strip(".") else f"file-{number}"), data
        case {"type": "image_url", "image_url": {"url": str(url)}}:
            if kind := re.match(r"data:image/(\w{1,10})", url):
                return f"image-{number}.{kind[1]}", url
    return None
