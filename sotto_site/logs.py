"""Log lines: JSON for a collector, plain text in a terminal, and in neither a prompt or a secret.

An exception's message may quote anything, so only its type and its frames are written.
"""

import json
import logging
import re
import traceback
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

MIN_SECRET_LENGTH = 8  # A placeholder such as "x" is no secret, and hiding it would garble lines.

_CATALOG_TOKEN = re.compile(r"(?<=/catalog/)[0-9a-f]{8,}")  # Django logs the path of each refusal.


class Formatter(logging.Formatter):
    """A record may carry a `run_id`, and further `fields` in a dictionary."""

    def __init__(self, as_json: bool, secrets: Iterable[str]) -> None:
        super().__init__()
        self._as_json = as_json
        self._secrets = [each for each in secrets if len(each) >= MIN_SECRET_LENGTH]

    def format(self, record: logging.LogRecord) -> str:
        error = record.exc_info[1] if record.exc_info else None
        message = self._format_message(record, error)
        fields = {"run_id": str(record.run_id)} if hasattr(record, "run_id") else {}
        fields |= getattr(record, "fields", {})
        trace = {"exception": "".join(_format_frames(error)).rstrip()} if error else {}
        if not self._as_json:
            pairs = (f"{name}={json.dumps(value)}" for name, value in fields.items())
            return "\n".join([" ".join([message, *pairs]), *trace.values()])
        head = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "process": record.process,
            "message": message,
        }
        return json.dumps(head | fields | trace)

    def _format_message(self, record: logging.LogRecord, error: BaseException | None) -> str:
        message = record.getMessage()
        if error:  # asyncio and Celery quote the exception in their own line.
            message = message.replace(repr(error), type(error).__name__).partition("\n")[0]
        for secret in self._secrets:
            message = message.replace(secret, "[secret]")
        return _CATALOG_TOKEN.sub("[secret]", message)


def _format_frames(error: BaseException | None) -> Iterator[str]:
    seen: set[int] = set()
    while error and id(error) not in seen:
        yield f"{'Caused by ' if seen else ''}{type(error).__module__}.{type(error).__name__}\n"
        yield from traceback.format_tb(error.__traceback__)
        seen.add(id(error))
        error = error.__cause__ or error.__context__
