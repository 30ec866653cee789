"""JSON at orjson's speed, for text that may hold half a surrogate pair, which orjson refuses."""

import json
from dataclasses import asdict
from typing import Any

import orjson

LARGE = 2**23  # orjson reserves twelve times its input, which a memory cap may not allow.


def dumps(value: object) -> bytes:
    try:
        return orjson.dumps(value)
    except TypeError:
        return json.dumps(value, separators=(",", ":"), default=asdict).encode()


def loads(data: bytes | str) -> Any:
    """Raises ValueError for anything but JSON."""
    try:
        if len(data) < LARGE:
            return orjson.loads(data)
    except orjson.JSONDecodeError:
        pass
    try:
        return json.loads(data, parse_constant=_finite, parse_float=_finite)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _finite(text: str) -> float:
    number = float(text)
    if number - number != 0:
        raise ValueError(f"{text[:20]} is not a finite number")
    return number
