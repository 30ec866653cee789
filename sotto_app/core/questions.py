"""Tell what a request asks for: a calculation, or the answer and nothing else."""

import re
from typing import Literal

from sotto_app.core.answers import MAX_ENDING, SENTENCE_END, extract_final_number, straighten_quotes

BareForm = Literal["answer", "value"]  # A value is one number, word or option.

MAX_EDGE = 500  # the characters at each end of a text in which such a request is looked for

_NOTHING_ELSE = re.compile(
    r"\b(?:only|just|alone|solely|nothing (?:else|more|but)"
    r"|(?:no|without)(?: any)?(?: other| extra| additional| further)?"
    r" (?:explanations?|explaining|reasoning|working|work|steps|text|words|commentary)"
    r"|(?:do not|don't) (?:explain|show (?:any |your )?(?:work|working|steps|reasoning)))\b"
)
_ONE_VALUE = re.compile(
    r"\b(?:(?:one|single)[ -](?:word|number|integer|digit)|yes(?: or |/)no|true(?: or |/)false)\b"
)
_VALUE_WORDS = frozenset(["number", "numeric", "numerical", "integer", "digits", "value"])
_OPTION_WORDS = frozenset(["letter", "option", "choice"])
_LISTED_OPTION = re.compile(r"(?<!\w)B[).:]", re.I)
_EQUATION = re.compile(r"\d[^=\n]{0,40}= ?[-$€£]*\d")
_OTHER_WORDS_TEXT = (
    "a an and answer as be correct either exactly final give in is it me must of one or output "
    "please print provide reply respond response return right say should single state tell the "
    "to using with write you your"
)
_OTHER_WORDS = frozenset(_OTHER_WORDS_TEXT.split())
_INEQUALITY = re.compile(r"[<>≤≥] ?=? ?-?\d")
_TAG = re.compile(r"</?[a-z][a-z _]*>", re.I)

_QUANTITY = re.compile(
    r"\d+(?:[.,:]\d+)?|\b(?:two|three|four|five|six|seven|eight|nine|ten|eleven|twelve"
    r"|(?:thir|four|fif|six|seven|eigh|nine)teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty"
    r"|hundred|thousand|million|dozen|half|third|quarter|twice|double|triple)s?\b"
)
# A hyphen or a slash with no blanks around it is more often part of a date or a code.
_EXPRESSION = re.compile(r"\d[a-z)]?( ?)[+*^\xd7\xf7]\1[\d(]|\d[a-z)]? [-x/] [\d(]")
_ASKS_FOR_QUANTITY = re.compile(
    r"\b(?:how (?:many|much|long|old|far|fast|tall)|calculate|compute|solve|work out"
    r"|(?:find|determine|what is|what's) the (?:total|number|sum|average|value|area|cost)"
    r"|percent(?:age)?|probability|prime|divisible|square root|multiply|divide|subtract)\b"
    r"|\d ?% of\b|\bconvert \d|\badd [\d.,]+ (?:and|to) \d"
)
_QUESTION_MARK = re.compile("[?\uff1f\u061f]")
_POLITE_REQUEST = re.compile(r"\b(?:can|could|would|will) you\b")


def asks_for_calculation(request: str) -> bool:
    """Tell whether a request gives quantities and asks something about them.

    In a language other than English, it takes a question with two numbers in digits.
    """
    text = straighten_quotes(request[-MAX_ENDING:]).casefold()
    if "```" in request:
        return False
    quantities = len(_QUANTITY.findall(text))
    if _EXPRESSION.search(text) or (quantities and _ASKS_FOR_QUANTITY.search(text)):
        return True
    return quantities > 1 and bool(_QUESTION_MARK.search(text)) and not _POLITE_REQUEST.search(text)


def find_bare_form(request: str, instructions: str = "") -> BareForm | None:
    """Return what a request in English asks for, if that is the answer and nothing else.

    It takes a sentence that says no more than that. "Give only the number" does, and "End with
    only the number" and "If you are sure, give only the number" do not.
    """
    has_options = bool(_LISTED_OPTION.search(request[-MAX_ENDING:]))
    sentences = [*_list_edge_sentences(request), *_list_edge_sentences(instructions)]
    forms = {_read_form(sentence, has_options) for sentence in sentences}
    if "value" in forms:
        return "value"
    if "answer" in forms:
        return "answer"
    return None


def _list_edge_sentences(text: str) -> list[str]:
    """Return the whole sentences near a text's ends. Its middle may be a pasted document."""
    if len(text) <= 2 * MAX_EDGE:
        return SENTENCE_END.split(text)
    return SENTENCE_END.split(text[:MAX_EDGE])[:-1] + SENTENCE_END.split(text[-MAX_EDGE:])[1:]


def _read_form(sentence: str, has_options: bool) -> BareForm | None:
    sentence = re.sub(r"[\"*]|(?<!\w)'|'(?!\w)", "", straighten_quotes(sentence).casefold())
    rest, values = _ONE_VALUE.subn(" ", sentence)
    rest, limits = _NOTHING_ELSE.subn(" ", rest)
    words = set(re.findall(r"\w+", rest))
    value_words = _VALUE_WORDS
    if has_options:  # Otherwise "only the letter" may be one to a customer.
        value_words |= _OPTION_WORDS
    if not (values or limits) or words - value_words - _OTHER_WORDS:
        return None
    if values or words & value_words:
        return "value"
    if "answer" in words:
        return "answer"
    return None


def is_calculation(thinking: str) -> bool:
    """Tell whether thinking does arithmetic and ends on a number, not on code or an inequality."""
    ending = thinking[-MAX_ENDING:].strip()
    if "```" in thinking or _INEQUALITY.search(_TAG.sub("", ending.rpartition("\n")[2])):
        return False
    return bool(_EQUATION.search(ending)) and extract_final_number(ending) is not None
