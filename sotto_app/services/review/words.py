"""Splitting text into the words that a search matches.

Both databases are given these words, so they find the same runs, and nothing that a person types
is ever read as a query language.
"""

import re
import unicodedata

LONGEST_WORD = 64

_ACCENTS = re.compile("[\u0300-\u036f]")
# These scripts put no spaces between words, so each letter and each pair of letters counts as one.
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3]+")
_WORD = re.compile(r"(?:[^\W_]|[\u0900-\u0963\u0966-\u0dff])+")  # Indic vowel signs are not \w.
_ASCII_WORD = re.compile("[a-z0-9]+")


def words_in(text: str) -> list[str]:
    """Its distinct words, in lower case and without accents."""
    text = " ".join(dict.fromkeys(text.split()))  # Most words repeat, and splitting is cheap.
    if text.isascii():
        found = _ASCII_WORD.findall(text.lower())
    else:
        plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
        found = _WORD.findall(_UNSPACED.sub(_spaced, unicodedata.normalize("NFC", plain)))
    return [word[:LONGEST_WORD] for word in dict.fromkeys(found)]


def _spaced(match: re.Match[str]) -> str:
    letters = match[0]
    return " ".join(["", *letters, *map(str.__add__, letters, letters[1:]), ""])
