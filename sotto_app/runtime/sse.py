"""Reading server-sent events into JSON payloads."""

from sotto_app.core.incoming.failures import broken
from sotto_app.core.incoming.payloads import END
from sotto_app.core.messages import Json
from sotto_app.runtime import codec


class EventStream:
    """Feed it bytes, cut anywhere. Comments, event names and ids are passed over."""

    def __init__(self) -> None:
        self._partial: list[bytes] = []  # the line that has not ended yet
        self._data: list[bytes] = []  # the lines of an event whose JSON spans several
        self._after_return = False

    def feed(self, received: bytes) -> list[Json]:
        if self._after_return:
            received = received.removeprefix(b"\n")
        self._after_return = received.endswith(b"\r")
        end = max(received.rfind(b"\n"), received.rfind(b"\r")) + 1
        if not end:
            self._partial.append(received)
            return []
        text = b"".join([*self._partial, received[:end]])
        self._partial = [received[end:]]
        payloads: list[Json] = []
        for line in text.splitlines():
            if line:
                self._line(line, payloads)
            elif self._data:
                self._event(payloads)
        return payloads

    def close(self) -> list[Json]:
        """The last event, where the stream ended without the blank line after it."""
        return self.feed(b"\r\n\n")

    def _line(self, line: bytes, payloads: list[Json]) -> None:
        name, _, data = line.partition(b":")
        if name not in (b"data", b"\xef\xbb\xbfdata") or not data.strip():
            return
        if not self._data:
            try:
                payloads.append(_payload(data))
                return
            except ValueError:
                pass  # More lines may complete it.
        self._data.append(data)

    def _event(self, payloads: list[Json]) -> None:
        data, self._data = b"\n".join(self._data), []
        try:
            payloads.append(_payload(data))
        except ValueError:
            raise broken("holds an event that is not JSON") from None


def _payload(data: bytes) -> Json:
    if len(data) < 10 and data.strip() == b"[DONE]":
        return END
    return as_payload(codec.loads(data))


def as_payload(value: object) -> Json:
    """Gemini wraps an error in a list."""
    if isinstance(value, list) and value:
        value = value[0]
    if not isinstance(value, dict):
        raise ValueError("it is not an object")
    return value
