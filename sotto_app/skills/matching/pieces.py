"""Cutting a message down to the places where its request may stand."""

import re

_SHORT_WORDS = 60
_USUAL_WORDS = (10, 24)
_READ_CHARACTERS = 100_000
_END_CHARACTERS = 600

_SENTENCE_BREAK = re.compile(r"(?<=[.!?:])\s|(?<=[\u3002\uff01\uff1f])|\n")
_PARAGRAPH_BREAK = re.compile(r"\n\s*\n")
_BREAKS = (_SENTENCE_BREAK, _PARAGRAPH_BREAK)


def both_ends(text: str, characters: int = _READ_CHARACTERS) -> str:
    """The text, without its middle if it is longer than `characters`."""
    if len(text) <= characters:
        return text
    # A word cut in two could pass for a keyword, so the word at each cut goes as well.
    head, tail = text[: characters // 2], text[-characters // 2 :]
    return f"{head.rsplit(' ', 1)[0]}\n\n{tail.split(' ', 1)[-1]}"


def pieces_of(text: str) -> list[str]:
    """A short message whole; of a long one, a few cuts of its start and of its end."""
    text = text.strip()
    if len(text) <= _END_CHARACTERS and len(text.split()) <= _SHORT_WORDS:
        return [" ".join(text.split())] if text else []
    head, tail = text[:_END_CHARACTERS].strip(), text[-_END_CHARACTERS:].strip()
    first_sentence, first_paragraph = (_split(head, at)[0] for at in _BREAKS)
    last_sentence, last_paragraph = (_split(tail, at)[-1] for at in _BREAKS)
    pieces = [first_sentence[:_SHORT_WORDS], last_sentence[-_SHORT_WORDS:]]
    # Where no paragraph sets the request apart, a guess at its length has to.
    if len(first_paragraph) <= _SHORT_WORDS:
        pieces.append(first_paragraph)
    else:
        pieces += [first_paragraph[:count] for count in _USUAL_WORDS]
    if len(last_paragraph) <= _SHORT_WORDS:
        pieces.append(last_paragraph)
    else:
        pieces += [last_paragraph[-count:] for count in _USUAL_WORDS]
    return list(dict.fromkeys(" ".join(words) for words in pieces))


def _split(text: str, at: re.Pattern[str]) -> list[list[str]]:
    return [words for part in at.split(text) if (words := part.split())]
