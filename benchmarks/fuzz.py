"""Fuzz the tag splitter or the SSE parser: `python -m benchmarks.fuzz tags -max_total_time=120`.

It needs `pip install atheris`, and passes further arguments on to libFuzzer. Whatever the input, a
parser must give the same result whole as in pieces, and raise nothing but an upstream error.
"""

import sys

import atheris

with atheris.instrument_imports(include=["sotto_app"]):
    from sotto_app.core.errors import UpstreamError
    from sotto_app.core.incoming.tags import NAMES, TagSplitter, starts_inside_block
    from sotto_app.runtime.sse import EventStream

TAG_PARTS = [f"<{slash}{name}>" for name in NAMES for slash in ("", "/")]
TAG_PARTS += ["<THINK>", "</Think>", "<", "</", ">", "think", "`", "```", " ", "\n", "İ", "\ud83d"]
SSE_PARTS = [b"data:", b"data: ", b"\n", b"\r", b"\r\n", b"\n\n", b"[DONE]", b'{"a":', b"{}", b"}"]
SSE_PARTS += [b"\xef\xbb\xbf", b"event: x", b": ping", b'"\\ud83d"', b"1e999", b"[" * 600, b"[{}]"]


def pieces(whole, size):
    return [whole[at : at + size] for at in range(0, len(whole), size)]


def split(chunks, flags):
    splitter = TagSplitter(inside=bool(flags & 1), has_thought=bool(flags & 2))
    found = [piece for chunk in chunks for piece in splitter.feed(chunk)]
    found += splitter.close(cut_off=bool(flags & 4))
    return ["".join(text for kind, text in found if kind == k) for k in ("thinking", "answer")]


def tags(flags, size, data):
    text = "".join(TAG_PARTS[n % len(TAG_PARTS)] if n > 127 else chr(n) for n in data)
    starts_inside_block(text)
    assert split(pieces(text, size), flags) == split([text], flags), (text, size, flags)


def read(chunks):
    stream = EventStream()
    try:
        return [payload for chunk in chunks for payload in stream.feed(chunk)] + stream.close()
    except UpstreamError:
        return None


def sse(flags, size, data):
    raw = b"".join(SSE_PARTS[n % len(SSE_PARTS)] if n > 127 else bytes([n]) for n in data)
    raw = data if flags & 1 else raw
    payloads = read([raw])
    assert all(isinstance(payload, dict) for payload in payloads or ())
    assert read(pieces(raw, size)) == payloads, (raw, size)


def main():
    check = {"tags": tags, "sse": sse}[sys.argv.pop(1)]

    def one(data):
        if len(data) > 2:
            check(data[0], data[1] % 16 + 1, data[2:])

    atheris.Setup(sys.argv, one)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
