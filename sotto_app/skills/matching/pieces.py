"""Cutting a message down to the places where its request may stand."""

import re

SHORT_WORDS = 60
READ_CHARACTERS = 100_000
_END_CHARACTERS = 600

_SENTENCE_BREAK = re.compile(r"(?<=[.!?:])\s+|(?<=[\u3002\uff01\uff1f])|\s*\n\s*")
_PARAGRAPH_BREAK = re.compile(r"\n\s*\n")


def sentences_of(text: str) -> list[str]:
    return [sentence for sentence in _SENTENCE_BREAK.split(text) if sentence]


def both_ends(text: str, characters: int = READ_CHARACTERS) -> str:
    """The text, without its middle if it is longer than `characters`."""
    if len(text) <= characters:
        return text
    # A word cut in two could pass for a keyword, so the word at each cut goes as well.
    head, tail = text[: characters // 2], text[-characters // 2 :]
    return f"{head.rsplit(' ', 1)[0]}\n\n{tail.split(' ', 1)[-1]}"


def pieces_of(text: str) -> list[str]:
    """A short message whole; of a long one, its first and last sentence and paragraph."""
    text = text.strip()
    if len(text) <= _END_CHARACTERS and len(text.split()) <= SHORT_WORDS:
        return [" ".join(text.split())] if text else []
    head, tail = text[:_END_CHARACTERS], text[-_END_CHARACTERS:]
    pieces = [
        sentences_of(head)[0].split()[:SHORT_WORDS],
        _PARAGRAPH_BREAK.split(head)[0].split()[:SHORT_WORDS],
        sentences_of(tail)[-1].split()[-SHORT_WORDS:],
        _PARAGRAPH_BREAK.split(tail)[-1].split()[-SHORT_WORDS:],
    ]
    return list(dict.fromkeys(" ".join(words) for words in pieces))
