"""Encode JSON and text that may hold half a surrogate pair, which orjson and databases refuse."""

import json
import re
from dataclasses import asdict
from hashlib import sha256
from typing import Any
from zlib import crc32

import orjson

LARGE = 2**23  # orjson reserves twelve times its input, which a memory cap may not allow.
MAX_END_USER_LENGTH = 256
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def make_storable(text: str) -> str:
    """Replace NUL and half surrogate pairs with U+FFFD, for a text column or a page."""
    return _UNSTORABLE.sub("\ufffd", text)


def make_printable(text: str) -> str:
    """Replace control characters with spaces, so that untrusted text cannot steer a terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text).rstrip()


def normalize_end_user(name: str) -> str:
    """Return an end user's name as it is stored. Two different names never become the same."""
    stored = make_storable(name[:MAX_END_USER_LENGTH])
    if stored == name:
        return name
    digest = sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]
    return f"{stored[: MAX_END_USER_LENGTH - 33]}~{digest}"


def dumps(value: object) -> bytes:
    try:
        return orjson.dumps(value)
    except TypeError:
        return json.dumps(value, separators=(",", ":"), default=asdict).encode()


def compute_checksum(value: object) -> str:
    """Return a checksum of a value's JSON. Bytes are taken to be that JSON."""
    data = value if isinstance(value, bytes) else dumps(value)
    return f"{crc32(data):08x}"


def loads(data: bytes | str) -> Any:
    """Parse JSON, and raise ValueError for anything else."""
    try:
        if len(data) < LARGE:
            return orjson.loads(data)
    except orjson.JSONDecodeError:
        pass
    try:
        return json.loads(data, parse_constant=_parse_finite_float, parse_float=_parse_finite_float)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _parse_finite_float(text: str) -> float:
    number = float(text)
    if number - number != 0:
        raise ValueError(f"{text[:20]} is not a finite number")
    return number
