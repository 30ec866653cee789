"""Reading a request's JSON body, within the limits on its size, depth and width."""

import re
from collections.abc import Mapping
from typing import IO, Any

from django.conf import settings
from rest_framework.exceptions import ParseError
from rest_framework.parsers import BaseParser

from sotto_app.core.errors import RequestError
from sotto_app.runtime import codec

# All up to the next bracket or comma outside a string. Possessive, so it needs no memory.
_TO_NEXT_VALUE = rb'(?:[^"\[{,]++|"(?:[^"\\]++|\\.)*+")*+[\[{,]'


def too_large(limit: int, setting: str = "SOTTO_MAX_BODY_BYTES") -> RequestError:
    message = f"The request body is over the limit of {limit:,} bytes ({setting})."
    return RequestError(message, 413, code="request_too_large")


def parse_body(data: bytes) -> Any:
    if _has_more_values(data, settings.SOTTO_MAX_JSON_VALUES):
        raise _too_wide()
    try:
        body = codec.loads(data)
    except ValueError as error:
        if "nested too deeply" in str(error):
            raise _too_deep() from None
        raise RequestError(f"The request body is not valid JSON: {error}.") from None
    level = [body] if type(body) in (dict, list) else []
    for _ in range(settings.SOTTO_MAX_JSON_DEPTH):
        if not level:
            break
        level = [
            inner
            for outer in level
            for inner in (outer.values() if type(outer) is dict else outer)
            if type(inner) is dict or type(inner) is list
        ]
    if level:
        raise _too_deep()
    return body


def _has_more_values(data: bytes, most: int) -> bool:
    """Counted before parsing, since three bytes of JSON can become sixty of memory."""
    if len(data) <= most or sum(map(data.count, b"[{,")) <= most:
        return False
    return bool(re.match(rb"(?:%b){%d}+" % (_TO_NEXT_VALUE, most + 1), data))


def _too_wide() -> RequestError:
    """Such a body is likely to be past a nearer limit too, which parsing it would have found."""
    return RequestError(
        f"The request's JSON is over the limit of {settings.SOTTO_MAX_JSON_VALUES:,} values "
        f"(SOTTO_MAX_JSON_VALUES). A request may have {settings.SOTTO_MAX_MESSAGES:,} messages, "
        f"{settings.SOTTO_MAX_TOOLS:,} tools and nesting {settings.SOTTO_MAX_JSON_DEPTH} deep."
    )


def _too_deep() -> RequestError:
    limit = f"{settings.SOTTO_MAX_JSON_DEPTH} levels (SOTTO_MAX_JSON_DEPTH)"
    return RequestError(f"The request's JSON nesting is deeper than the limit of {limit}.")


class BodyParser(BaseParser):
    media_type = "application/json"

    def parse(
        self,
        stream: IO[bytes],
        media_type: str | None = None,
        parser_context: Mapping[str, Any] | None = None,
    ) -> Any:
        try:
            return parse_body(stream.read())
        except RequestError as error:
            raise ParseError(str(error)) from None
