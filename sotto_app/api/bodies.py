"""Reading a request's JSON body, within the limits on its size and depth."""

from collections.abc import Mapping
from typing import IO, Any

from django.conf import settings
from rest_framework.exceptions import ParseError
from rest_framework.parsers import BaseParser

from sotto_app.core.errors import RequestError
from sotto_app.runtime import codec


def too_large(limit: int, setting: str = "SOTTO_MAX_BODY_BYTES") -> RequestError:
    message = f"The request body is over the limit of {limit:,} bytes ({setting})."
    return RequestError(message, 413, code="request_too_large")


def parse_body(data: bytes) -> Any:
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
