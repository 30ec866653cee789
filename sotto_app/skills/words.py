"""Splitting text into the words that matching compares."""

import re
import unicodedata
from functools import lru_cache

from sotto_app.skills.vocabulary import EVERYDAY_WORDS, STOP_WORDS

_ENDINGS = (
    (re.compile(r"(?<=..)ies$|(?<=..)ied$"), "y"),
    (re.compile(r"(?<=..[^sui])s$"), ""),
    (re.compile(r"(?<=...)(i[sz]ation|i[sz]ing|i[sz]e[dr]?)$"), ""),
    (re.compile(r"(?<=....)(ation|ating|ated?|ator|ment|ness|ity|ive|ly|al|er)$"), ""),
    (re.compile(r"(?<=...)(ing|(?<!e)ed|(?<=..[st])ion)$"), ""),
    (re.compile(r"(?<=...)[ey]$"), ""),
    (re.compile(r"(?<=..)([b-df-hj-np-rtv-z])\1$"), r"\1"),
)


@lru_cache(maxsize=32_768)
def stem(word: str) -> str:
    """Return the form that a word shares with its inflections: "reviews" gives "review"."""
    for ending, replacement in _ENDINGS:
        word = ending.sub(replacement, word)
    return word


COMMON_WORDS = frozenset(map(stem, EVERYDAY_WORDS))


# Thai, Lao, Burmese, Khmer, Japanese, Chinese and Korean put no space after each word.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
# `\w` leaves out combining marks, which the scripts of India write their vowels with.
LETTER = rf"(?:[^\W_{UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff])"

UNSPACED_LETTER = re.compile(f"[{UNSPACED}]")

_WORD = re.compile(rf"{LETTER}{{1,40}}(?:\+\+|#)?|(?=([{UNSPACED}]{{2}}))")
_ASCII_WORD = re.compile(r"[a-z0-9]{1,40}(?:\+\+|#)?")  # the same, but quicker
_READ_CHARACTERS = 100_000
QUOTED_PHRASE = re.compile('["“]([^"“”]{3,60})["”]')


def fold(text: str) -> str:
    """Remove differences of letter case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'").split())


def normalize_request(text: str) -> str:
    """Return the form in which two spellings of the same request are equal."""
    folded = fold(text)
    return folded.rstrip(".!?\u3002 ") or folded


def split_words(text: str) -> list[str]:
    """Split a text into words. In a script without spaces, each pair of characters is one."""
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    return [found[0] or found[1] for found in _WORD.finditer(fold(text))]


def is_significant(word: str) -> bool:
    return len(word) > 1 and word not in STOP_WORDS


def extract_stems(text: str) -> set[str]:
    return {stem(word) for word in split_words(text) if is_significant(word)}


def find_quoted_phrases(text: str) -> list[str]:
    return [
        phrase for phrase in map(normalize_request, QUOTED_PHRASE.findall(text)) if " " in phrase
    ]


def extract_terms(description: str) -> list[str]:
    """Return a description's quoted phrases and significant words, each once."""
    words = filter(is_significant, split_words(description))
    return list(dict.fromkeys([*find_quoted_phrases(description), *words]))


def trim_middle(text: str, characters: int = _READ_CHARACTERS) -> str:
    """Drop the middle of a text that is longer than `characters`."""
    if len(text) <= characters:
        return text
    # A word cut in two could pass for a keyword, so the word at each cut goes as well.
    head, tail = text[: characters // 2], text[-characters // 2 :]
    return f"{head.rsplit(' ', 1)[0]}\n\n{tail.split(' ', 1)[-1]}"
