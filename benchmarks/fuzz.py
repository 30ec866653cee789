"""Fuzz `tags`, `sse` or `frontmatter`: `python -m benchmarks.fuzz tags -max_total_time=120`.

It needs `pip install atheris`, and passes further arguments on to libFuzzer. A stream's parser must
give the same result whole as in pieces, and raise nothing but an upstream error. A skill file must
be refused, or be read back the same once it is written.
"""

import sys

import atheris

with atheris.instrument_imports(include=["sotto_app"]):
    from sotto_app.core.errors import UpstreamError
    from sotto_app.core.tags import NAMES, TagSplitter, starts_inside_block
    from sotto_app.runtime.upstream import EventStream
    from sotto_app.skills.skill_file import parse_skill, render_skill

TAG_PARTS = [f"<{slash}{name}>" for name in NAMES for slash in ("", "/")]
TAG_PARTS += ["<THINK>", "</Think>", "<", "</", ">", "think", "`", "```", " ", "\n", "İ", "\ud83d"]
SSE_PARTS = [b"data:", b"data: ", b"\n", b"\r", b"\r\n", b"\n\n", b"[DONE]", b'{"a":', b"{}", b"}"]
SSE_PARTS += [b"\xef\xbb\xbf", b"event: x", b": ping", b'"\\ud83d"', b"1e999", b"[" * 600, b"[{}]"]
YAML_PARTS = ["keywords:", "examples:", "metadata:", "version:", "<<:", "&a", "*a", "!!binary"]
YAML_PARTS += ["?", "|-", ">+", "---", "1e999"]
YAML_PARTS += ["\n", "\r\n", "\n  ", "\n- ", "\n  - ", ": ", "[" * 60, "\\ud83d", "\x85", "\ufeff"]


def cut_into_pieces(whole, size):
    return [whole[at : at + size] for at in range(0, len(whole), size)]


def split_tags(chunks, flags):
    splitter = TagSplitter(inside=bool(flags & 1), has_thought=bool(flags & 2))
    found = [piece for chunk in chunks for piece in splitter.feed(chunk)]
    found += splitter.close(cut_off=bool(flags & 4))
    return ["".join(text for kind, text in found if kind == k) for k in ("thinking", "answer")]


def check_tags(flags, size, data):
    text = "".join(TAG_PARTS[n % len(TAG_PARTS)] if n > 127 else chr(n) for n in data)
    starts_inside_block(text)
    whole = split_tags([text], flags)
    assert split_tags(cut_into_pieces(text, size), flags) == whole, (text, size, flags)


def read_events(chunks):
    stream = EventStream()
    try:
        return [payload for chunk in chunks for payload in stream.feed(chunk)] + stream.close()
    except UpstreamError:
        return None


def check_sse(flags, size, data):
    raw = b"".join(SSE_PARTS[n % len(SSE_PARTS)] if n > 127 else bytes([n]) for n in data)
    raw = data if flags & 1 else raw
    payloads = read_events([raw])
    assert all(isinstance(payload, dict) for payload in payloads or ())
    assert read_events(cut_into_pieces(raw, size)) == payloads, (raw, size)


def check_frontmatter(flags, size, data):
    text = "".join(YAML_PARTS[n % len(YAML_PARTS)] if n > 127 else chr(n) for n in data)
    head = "name: notes\ndescription: Take notes.\n" if flags & 1 else ""
    skill, problems = parse_skill(f"---\n{head}{text}\n---\nBody".encode())
    assert (skill is None) == any(problem.refused for problem in problems), text
    assert not skill or parse_skill(render_skill(skill).encode())[0] == skill, text


def main():
    checks = {"tags": check_tags, "sse": check_sse, "frontmatter": check_frontmatter}
    check = checks[sys.argv.pop(1)]

    def check_input(data):
        if len(data) > 2:
            check(data[0], data[1] % 16 + 1, data[2:])

    atheris.Setup(sys.argv, check_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
