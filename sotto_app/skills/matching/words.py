"""Turning text into the words that matching compares."""

import re
import unicodedata

from sotto_app.skills.matching.english import FILLER, stem

# Thai, Lao, Burmese, Khmer, Japanese, Chinese and Korean put no space after each word.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
# `\w` leaves out combining marks, which the scripts of India write their vowels with.
LETTER = rf"(?:[^\W_{UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff])"

_WORD = re.compile(rf"{LETTER}{{1,40}}(?:\+\+|#)?|(?=([{UNSPACED}]{{2}}))")
_QUOTED = re.compile('["“]([^"“”]{3,60})["”]')


def fold(text: str) -> str:
    """The text without differences of letter case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'").split())


def wording(text: str) -> str:
    """What two requests have in common when they are the same request."""
    folded = fold(text)
    return folded.rstrip(".!?\u3002 ") or folded


def words_of(text: str) -> list[str]:
    """In a script without spaces, each pair of neighbouring characters stands for a word."""
    return [found[0] or found[1] for found in _WORD.finditer(fold(text))]


def is_telling(word: str) -> bool:
    return len(word) > 1 and word not in FILLER


def stems_of(text: str) -> set[str]:
    return {stem(word) for word in words_of(text) if is_telling(word)}


def quoted_phrases(text: str) -> list[str]:
    return [phrase for phrase in map(wording, _QUOTED.findall(text)) if " " in phrase]


def salient_terms(description: str) -> list[str]:
    """A description's quoted phrases and telling words, each once."""
    words = filter(is_telling, words_of(description))
    return list(dict.fromkeys([*quoted_phrases(description), *words]))
