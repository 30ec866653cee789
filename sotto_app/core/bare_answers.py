"""Tell whether a request asks for the answer and nothing else, and whether that is one value."""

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
    if "```" in thinking or re.search(r"[<>≤≥] ?=? ?-?\d", ending.rpartition("\n")[2]):
        return False
    return bool(_EQUATION.search(ending)) and extract_final_number(ending) is not None
