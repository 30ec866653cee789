"""Preparing text for matching: its words, and the part of a message that is the request."""

import re
import unicodedata
from functools import lru_cache

from sotto_app.skills.vocabulary import EVERYDAY_WORDS, FOREIGN_WORDS, STOP_WORDS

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
_QUOTED_PHRASE = re.compile('["“]([^"“”]{3,60})["”]')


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
        phrase for phrase in map(normalize_request, _QUOTED_PHRASE.findall(text)) if " " in phrase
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


_SHORT_WORDS = 60
_USUAL_WORDS = (10, 24)
_END_CHARACTERS = 600

_SENTENCE_BREAK = re.compile(r"(?<=[.!?:])\s|(?<=[\u3002\uff01\uff1f])|\n")
_PARAGRAPH_BREAK = re.compile(r"\n\s*\n")
_BREAKS = (_SENTENCE_BREAK, _PARAGRAPH_BREAK)

_MAX_REQUEST_CHARACTERS = 8_000
_MAX_REQUEST_WORDS = 35
_ENGLISH_OPENINGS = frozenset(map(stem, ("how", "please", "translate", "what", "who", "why")))
_SAMPLED_LINES = 6

# Agents put the person's words in one of the first tags. Prompt templates use the second.
_REQUEST_TAGS = {"task", "user_query", "user_message", "user_request", "userRequest", "feedback"}
_TEMPLATE_TAGS = {"instruction", "instructions", "prompt", "query", "question", "request"}
_OPENING_TAG = re.compile(r"<([A-Za-z][\w:-]{0,60})(?: [^<>\n]{0,300})?>")
_FENCED = re.compile(r"```.*?(?:```|\Z)", re.S)
_TOOL_RESULT = re.compile(
    r"\s*(?:\[\w+[^\n]{0,300}\] Result:|(?:Tool (?:result|output)|Observation):)"
)
_AGENT_LINE = re.compile(
    r"# AGENTS\.md instructions|Called the \w+ tool with|\[Request interrupted"
)
_ROLE = re.compile(r"You are (?:an?|the|[A-Z]\w+,) ")
_TASK_LABEL = re.compile(r"(?:#+ )?(?:task|(?:user )?request):\s+", re.I)
_PLAIN_WORD = re.compile(r"""[("'¿¡«]?[^\W\d_]+(?:['\u2019-][^\W\d_]+)*[)"']?[,.?!:]*|\d+[,.]?|-""")
_MACHINE_LINE = re.compile(r"\s|[-+@#]|[A-Z]{4,} |[\w.]+(?:Error|Exception):|\w+: \d")
_NAME_OR_OPTION = re.compile(r" (?:[A-Z][a-z\u00df-\u017f]+|-+[a-z]+)")
_CONTEXT_OPENING = re.compile(r"(?:i|we|my|our|the|this|it|hi|hello|hey|dear|so)\b", re.I)


def extract_request(text: str) -> str:
    """Return what the person asked, without an agent's additions, tool results or pasted code.

    A message that is nothing but a paste, such as a stack trace, stands for the request.
    """
    if "\n" not in text and "<" not in text:
        return trim_middle(text, _MAX_REQUEST_CHARACTERS)
    text = _remove_blocks(text.replace("\r\n", "\n"))
    if _TOOL_RESULT.match(text):
        return ""
    unfenced = _FENCED.sub("\n\n", text).strip() or text
    parts = _PARAGRAPH_BREAK.split(trim_middle(unfenced, _MAX_REQUEST_CHARACTERS))
    paragraphs = [part.strip() for part in parts if part.strip()]
    paragraphs = [paragraph for paragraph in paragraphs if not _AGENT_LINE.match(paragraph)]
    if len(paragraphs) > 1 and _ROLE.match(paragraphs[0]):
        del paragraphs[0]
        for paragraph in paragraphs:
            if label := _TASK_LABEL.match(paragraph):
                return paragraph[label.end() :]
    paragraphs = list(filter(None, map(_remove_paste, paragraphs))) or paragraphs
    if len(paragraphs) > 1 and _is_whole_request(paragraphs[0]):
        # What follows at length is material, or an agent's standing instructions.
        paragraphs = [p for p in paragraphs if len(p.split()) <= _MAX_REQUEST_WORDS]
    return "\n\n".join(paragraphs)


def _is_whole_request(paragraph: str) -> bool:
    """Tell a short, specific request from a greeting, a piece of context or "Look at this"."""
    if len(paragraph.split()) > _MAX_REQUEST_WORDS or _CONTEXT_OPENING.match(paragraph):
        return False
    return len(extract_stems(paragraph) - COMMON_WORDS) > 1


def _remove_blocks(text: str) -> str:
    """Remove the tagged blocks that start a line. If some hold the request, return only these."""
    kept, requests = [], []
    unclosed: set[str] = set()
    position = start = 0
    while (tag := _OPENING_TAG.search(text, position)) and len(unclosed) < 20:
        name, position = tag[1], tag.end()
        before = text[max(start, tag.start() - 20) : tag.start()].rpartition("\n")[2]
        if name in unclosed or (before.strip() and name != "system-reminder"):
            continue
        end = text.find(f"</{name}>", position)
        if end < 0:
            unclosed.add(name)  # Searching again for each such tag would take quadratic time.
            continue
        kept.append(text[start : tag.start()])
        if name in _REQUEST_TAGS:
            requests.append(text[position:end])
        elif name in _TEMPLATE_TAGS:
            kept.append(text[position:end])
        position = start = end + len(f"</{name}>")
    return "\n\n".join(requests or [*kept, text[start:]])


def _remove_paste(paragraph: str) -> str:
    """Return a paragraph of prose whole, and only a sentence above or below code or a log."""
    lines = paragraph.split("\n")
    sample = lines[:: len(lines) // _SAMPLED_LINES + 1]
    if 3 * sum(not _is_prose(line) for line in sample) < len(sample):
        return paragraph
    ends = dict.fromkeys((lines[0], lines[-1]))
    return "\n".join(line for line in ends if _is_prose(line) and not _MACHINE_LINE.match(line))


def _is_prose(line: str) -> bool:
    plain = [bool(_PLAIN_WORD.fullmatch(word)) for word in line[:200].split()[:10]]
    if UNSPACED_LETTER.search(line[:40]):
        return True
    if line.startswith("Traceback ("):
        return False
    if line[:1].isspace():
        return all(plain)
    return plain[:3] == [True] * 3 or 5 * sum(plain) >= 3 * len(plain)


def is_foreign(request: str) -> bool:
    """Return whether a request is in another language than English.

    A name or a quoted phrase must not count, since the first such request loads a large model.
    """
    start = request[:_END_CHARACTERS]
    if start.isascii() and FOREIGN_WORDS.isdisjoint(split_words(start)):
        return False
    words = split_words(_NAME_OR_OPTION.sub(" ", _QUOTED_PHRASE.sub(" ", start)))
    foreign = sum(word in FOREIGN_WORDS or not word.isascii() for word in words)
    english = sum(word in STOP_WORDS and len(word) > 2 for word in words)
    opens_in_english = bool(words) and stem(words[0]) in _ENGLISH_OPENINGS
    return foreign > english and 6 * foreign >= len(words) and foreign > 1 and not opens_in_english


def extract_excerpts(text: str) -> list[str]:
    """Return a short message whole, or a few excerpts from both ends of a long one."""
    text = text.strip()
    if len(text) <= _END_CHARACTERS and len(text.split()) <= _SHORT_WORDS:
        if not text:
            return []
        return [" ".join(text.split())]
    head, tail = text[:_END_CHARACTERS].strip(), text[-_END_CHARACTERS:].strip()
    first_sentence, first_paragraph = (_split(head, at)[0] for at in _BREAKS)
    last_sentence, last_paragraph = (_split(tail, at)[-1] for at in _BREAKS)
    excerpts = [first_sentence[:_SHORT_WORDS], last_sentence[-_SHORT_WORDS:]]
    # Where no paragraph sets the request apart, a guess at its length has to.
    if len(first_paragraph) <= _SHORT_WORDS:
        excerpts.append(first_paragraph)
    else:
        excerpts += [first_paragraph[:count] for count in _USUAL_WORDS]
    if len(last_paragraph) <= _SHORT_WORDS:
        excerpts.append(last_paragraph)
    else:
        excerpts += [last_paragraph[-count:] for count in _USUAL_WORDS]
    return list(dict.fromkeys(" ".join(words) for words in excerpts))


def _split(text: str, at: re.Pattern[str]) -> list[list[str]]:
    return [words for part in at.split(text) if (words := part.split())]
