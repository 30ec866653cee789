"""Find the final answer in a reply, so that replies in different words can be compared."""

import re
from fractions import Fraction

from sotto_app.core.messages import normalize_arguments, parse_json

MAX_ENDING = 2000  # the characters at the end of a reply in which its answer is looked for
MAX_ANSWER_WORDS = 6  # A longer passage is an explanation, with the answer somewhere inside.

_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_ANNOUNCED = re.compile(
    r"(?:\b(?:answer|result)\b[*_]*(?: is\b[*_]*:?|:| =)|^####(?= *[-$\d.]))[\s*_]*(.+)",
    re.I | re.M,
)
_BOLD = re.compile(r"\*\*([^*\n]+)\*\*")
_VERDICT = re.compile(r"[*_]*(yes|no|true|false)[*_]*(?:[,.!:;]|$)", re.I)
SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n+")
_CLAUSE_END = re.compile(r"[,;]\s|\s(?:because|since|\()")
_OPTION = re.compile(r"(?:option\s+)?\(?([a-j])(?:\)|$)", re.I)
_NUMBER = re.compile(
    r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3}){1,9}(?!\d)(?:\.\d{1,30})?"
    r"|\d{1,30}/[1-9]\d{0,9}|(?:\d{1,30}(?:\.\d{1,30})?|\.\d{1,30})(?:[eE][+-]?\d\d?)?)(?!\.?\d)"
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_LATEX_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")
_SPACED_DIGITS = re.compile(
    r"(?<![\w.,])\d{1,3}(?:(?:[ \xa0\u2009\u202f']|\\[, ])\d{3}){1,9}(?!\d)"
)
_UNIT_POWER = re.compile(r"(\b(?:[ckm]?m|s|in|ft|yd|mi|units?)\}?)\^(?:\{-?\d\}|-?\d)")
_REJECTED = re.compile(
    rf"(?:\bnot|n't|\brather than|\binstead of) [*$]*{_NUMBER.pattern}\**|"
    rf"{_NUMBER.pattern} is (?:wrong|incorrect)\b",
    re.I,
)
_REASON = re.compile(r"\s(?:because|since)\s(?:(?!, ).)*|\s\([^()]*\)[.!]?$")
_CONCLUSION = re.compile(r"=|\b(?:so|thus|therefore|hence)\b(?=\D*\d[\d,.]*\D*$)", re.I)
_OPENING_NUMBER = re.compile(rf"[*$]*({_NUMBER.pattern})[*.]*\n\n")
_ALTERNATIVES = re.compile(r"\d[*%]*,? or [*$]*-?\d")
_ARITHMETIC = re.compile(r"\d ?(?:[-+*x\xd7\xf7]|times|plus|minus|divided by) ?\d")
_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


def extract_final_answer(reply: str) -> str:
    """Return the reply's answer in a standard form, or its whole text if none stands out.

    Numbers are compared by value: ".25", "0.250" and "1/4" are one answer, and "25" is another.
    """
    text = reply.strip()
    if isinstance(parse_json(text), dict | list):
        return normalize_arguments(text)
    if "```" in text:
        return " ".join(text.split())
    ending = _clean(text[-MAX_ENDING:])
    if stated := find_stated_answer(ending):
        return _normalize(_CLAUSE_END.split(SENTENCE_END.split(stated)[0])[0])
    if opening := _OPENING_NUMBER.match(text):
        return _normalize(opening[1])
    if verdict := _VERDICT.match(text):
        return verdict[1].casefold()
    sentences = SENTENCE_END.split(ending)
    for sentence in reversed(sentences[-2:]):  # The last may only offer more help.
        bold = [each for each in _BOLD.findall(sentence) if not each.endswith(":")]
        if bold and len(bold[-1].split()) <= MAX_ANSWER_WORDS:
            return _normalize(bold[-1])
        _, *conclusions = _CONCLUSION.split(sentence)
        if conclusions and (results := _list_numbers(conclusions[-1])):
            return results[0]
        if numbers := _list_numbers(_REASON.sub("", sentence)) or _list_numbers(sentence):
            is_list = len(numbers) > 1 and not re.search(r"[^\W\d]{4}", sentence)
            if is_list:
                return " ".join(numbers)
            return numbers[-1]
    return _normalize(_clean(text))


def find_stated_answer(reply: str) -> str:
    """Return what a reply last put in a box, or else after "the answer is", or else ""."""
    ending = reply[-MAX_ENDING:]
    stated = _BOXED.findall(ending) or _ANNOUNCED.findall(ending) or [""]
    return _LATEX_TEXT.sub(r"\1", stated[-1])


def extract_final_number(reply: str) -> Fraction | None:
    """Return the number that a reply gives as its answer. "54 or 45" gives none."""
    text = _clean(reply.strip()[-MAX_ENDING:])
    stated = SENTENCE_END.split(find_stated_answer(text))[0]
    numbers = _list_numbers(text)
    if not numbers or _ALTERNATIVES.search(stated or SENTENCE_END.split(text)[-1]):
        return None
    final = extract_final_answer(reply).split()
    if not final or not all(map(_NUMBER.fullmatch, final)):
        return Fraction(numbers[-1])
    if len(final) == 1:
        return Fraction(final[0])
    if stated and not _ARITHMETIC.search(stated):  # "The answer is 18 dollars for 9 eggs."
        return Fraction(final[0])
    return Fraction(numbers[-1])


def straighten_quotes(text: str) -> str:
    return text.translate(_QUOTES)


def _clean(text: str) -> str:
    """Join groups of digits, and remove a unit's power and any number that is denied."""
    text = straighten_quotes(text).replace("{,}", ",").replace("\u2212", "-")
    text = _SPACED_DIGITS.sub(lambda digits: re.sub(r"\D", "", digits[0]), text)
    return _REJECTED.sub("not that", _UNIT_POWER.sub(r"\1", text))


def _normalize(answer: str) -> str:
    text = (
        " ".join(straighten_quotes(answer).casefold().split())
        .strip("*_`\"'$!: ")
        .removesuffix(".")
        .rstrip("*$")
    )
    if option := _OPTION.match(text):
        return option[1]
    return " ".join(_list_numbers(text.rpartition("=")[2])) or text


def _list_numbers(text: str) -> list[str]:
    text = _LATEX_FRACTION.sub(r"\1/\2", text)
    text = re.sub(r"\\?[$€£¥]", "", text)
    return [str(Fraction(number.replace(",", ""))) for number in _NUMBER.findall(text)]
