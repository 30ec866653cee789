import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sotto_app.core.dialects.upstream.base import END
from sotto_app.core.errors import UpstreamError
from sotto_app.runtime.upstream import EventStream


def read(data, size):
    stream = EventStream()
    batches = [stream.feed(data[at : at + size]) for at in range(0, len(data), size)]
    return [payload for batch in [*batches, stream.close()] for payload in batch]


@given(
    st.lists(st.dictionaries(st.text(max_size=3), st.text(max_size=8), max_size=2), max_size=4),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([None, 1]),
    st.integers(1, 40),
)
def test_events_are_read_however_they_are_written_and_cut(payloads, newline, indent, size):
    lines = [": keep-alive", ""]
    for payload in payloads:
        text = json.dumps(payload, ensure_ascii=False, indent=indent)
        lines += ["event: chunk", *(f"data: {line}" for line in text.split("\n")), ""]
    assert read(newline.join([*lines, "data:[DONE]"]).encode(), size) == [*payloads, END]


def test_an_event_that_is_not_json_breaks_the_stream():
    with pytest.raises(UpstreamError, match="not JSON"):
        read(b'data: {"choices": [\n\n', 5)


@given(st.lists(st.sampled_from([b"data:", b"\n", b"\r", b"{", b"}", b"[", b"]", b"1", b"\xff"])))
def test_garbage_gives_objects_or_an_upstream_error(parts):
    with suppress(UpstreamError):
        assert all(isinstance(payload, dict) for payload in read(b"".join(parts), 3))
