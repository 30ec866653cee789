"""Splitting text into the words that matching compares, and indexing skills by their words."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from heapq import nlargest
from itertools import chain, islice, pairwise

from sotto_app.skills.vocabulary import EVERYDAY_WORDS, FOREIGN_WORDS, ORDINARY_REQUESTS, STOP_WORDS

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

_WORD = re.compile(rf"{LETTER}{{1,40}}(?:\+\+|#)?|(?=([{UNSPACED}]{{2}}))")
_ASCII_WORD = re.compile(r"[a-z0-9]{1,40}(?:\+\+|#)?")  # the same, but quicker
_QUOTED = re.compile('["“]([^"“”]{3,60})["”]')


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
    return [phrase for phrase in map(normalize_request, _QUOTED.findall(text)) if " " in phrase]


def extract_terms(description: str) -> list[str]:
    """Return a description's quoted phrases and significant words, each once."""
    words = filter(is_significant, split_words(description))
    return list(dict.fromkeys([*find_quoted_phrases(description), *words]))


_ANCHOR = re.compile(rf"{LETTER}+|[{UNSPACED}]")
_FEW_KEYWORDS = 50  # Searching for each is quicker than splitting the text.
_JOINS = re.compile(rf"{LETTER}|_")
_UNSPACED = re.compile(f"[{UNSPACED}]")


class KeywordIndex:
    """Files each keyword under its first word, so a search costs the same for any number."""

    def __init__(self, keywords_by_skill: Sequence[Sequence[str]]) -> None:
        self._by_anchor: dict[str, dict[str, list[int]]] = {}
        for position, keywords in enumerate(keywords_by_skill):
            for keyword in dict.fromkeys(filter(None, map(fold, keywords))):
                anchor = _ANCHOR.search(keyword)
                filed = self._by_anchor.setdefault(anchor[0] if anchor else "", {})
                filed.setdefault(keyword, []).append(position)

    def find(self, text: str) -> dict[int, list[str]]:
        """Return the keywords that occur in the text, by the position of their skill."""
        if not self._by_anchor:
            return {}
        text = fold(text)
        found = defaultdict(list)
        anchors: Iterable[str] = filter(text.__contains__, self._by_anchor)
        if len(self._by_anchor) > _FEW_KEYWORDS:
            anchors = dict.fromkeys([*_ANCHOR.findall(text), ""])
        for anchor in anchors:
            for keyword, positions in self._by_anchor.get(anchor, {}).items():
                if _contains_keyword(text, keyword):
                    for position in positions:
                        found[position].append(keyword)
        return dict(found)


def _contains_keyword(text: str, keyword: str) -> bool:
    start = text.find(keyword)
    while start >= 0:
        end = start + len(keyword)
        before, after = text[start - 1 : start] if start else "", text[end : end + 1]
        if _is_boundary(keyword[0], before) and _is_boundary(keyword[-1], after):
            return True
        start = text.find(keyword, start + 1)
    return False


def _is_boundary(edge: str, neighbour: str) -> bool:
    return not _JOINS.match(neighbour) or bool(_UNSPACED.match(edge))


_SHORT_WORDS = 60
_USUAL_WORDS = (10, 24)
_READ_CHARACTERS = 100_000
_END_CHARACTERS = 600

_SENTENCE_BREAK = re.compile(r"(?<=[.!?:])\s|(?<=[\u3002\uff01\uff1f])|\n")
_PARAGRAPH_BREAK = re.compile(r"\n\s*\n")
_BREAKS = (_SENTENCE_BREAK, _PARAGRAPH_BREAK)


def trim_middle(text: str, characters: int = _READ_CHARACTERS) -> str:
    """Drop the middle of a text that is longer than `characters`."""
    if len(text) <= characters:
        return text
    # A word cut in two could pass for a keyword, so the word at each cut goes as well.
    head, tail = text[: characters // 2], text[-characters // 2 :]
    return f"{head.rsplit(' ', 1)[0]}\n\n{tail.split(' ', 1)[-1]}"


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
    if _UNSPACED.search(line[:40]):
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
    words = split_words(_NAME_OR_OPTION.sub(" ", _QUOTED.sub(" ", start)))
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


_FRAGMENT_LENGTH = 4


@dataclass(frozen=True, slots=True)
class Passage:
    """A text in three forms, each a string that its features are substrings of.

    That takes a fraction of a set's memory, and `str.count` is quick enough for a shortlist.
    """

    stems: str  # of the significant words
    phrasing: str  # the stems of all words, in order
    spelling: str  # the significant words as written
    length: int  # in significant words

    @classmethod
    def from_texts(cls, texts: Iterable[str]) -> "Passage":
        split = [split_words(text) for text in texts]
        significant = [word for words in split for word in words if is_significant(word)]
        return cls(
            stems="".join(f" {stem(word)} " for word in significant),
            phrasing="\n".join(f" {' '.join(map(stem, words))} " for words in split),
            spelling="".join(f" {word} " for word in significant),
            length=len(significant),
        )

    def words(self) -> list[str]:
        return list(dict.fromkeys(f" {word} " for word in self.stems.split()))

    def pairs(self) -> list[str]:
        lines = (line.split() for line in self.phrasing.split("\n"))
        return list(dict.fromkeys(f" {a} {b} " for line in lines for a, b in pairwise(line)))

    def fragments(self) -> list[str]:
        """Return runs of letters, which find "auth" in "authentication" and survive a typo."""
        words = dict.fromkeys(self.spelling.split())
        return list(dict.fromkeys(chain(*[_list_fragments(f" {word} ") for word in words])))


@lru_cache(maxsize=4_096)
def _list_fragments(word: str) -> tuple[str, ...]:
    starts = range(len(word) - _FRAGMENT_LENGTH + 1)
    return tuple(word[start : start + _FRAGMENT_LENGTH] for start in starts)


_MAX_TEXT_CHARACTERS = 2_000
_MAX_CLAUSES = 20

_DESCRIPTION_SENTENCE_BREAK = re.compile(r"(?<=[.!?]) (?=[A-Z])")
_CLAUSE_BREAK = re.compile(r'(?<=[.!?]) |[;:"“”()]| [\u2014\u2013-]+ |, (?:or |and )?')
# A sentence that says what a skill is not for is full of the words of the skill that is.
_EXCLUSION = re.compile(
    r"^(?:do not|don.t|does not|never|not|skip|avoid using)\b|\b(?:do not|don.t) (?:use|trigger)\b"
    r"|\buse \S+ instead\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class SkillProfile:
    """What matching reads from a skill. A rebuild reuses the work done for an equal profile."""

    name: str
    description: str
    keywords: tuple[str, ...]
    examples: tuple[str, ...]
    counter_examples: tuple[str, ...]

    @cached_property
    def passage(self) -> Passage:
        return Passage.from_texts([self.outline.partition("\n")[0], *self.example_lines])

    @cached_property
    def outline(self) -> str:
        """Return the name and description on one line, then each clause on its own line.

        Empty for a skill with keywords, which take the place of both.
        """
        if self.keywords:
            return ""
        title = _to_one_line(re.sub(r"[-_]", " ", self.name))
        first, *others = _DESCRIPTION_SENTENCE_BREAK.split(_to_one_line(self.description))
        purpose = " ".join([first, *(s for s in others if not _EXCLUSION.search(s))])
        clauses = [c.strip() for c in _CLAUSE_BREAK.split(purpose) if len(extract_stems(c)) > 1]
        return "\n".join(filter(None, [f"{title}: {purpose}", title, *clauses[:_MAX_CLAUSES]]))

    @cached_property
    def outline_stems(self) -> set[str]:
        return extract_stems(self.outline)

    @cached_property
    def example_lines(self) -> tuple[str, ...]:
        return tuple(map(_to_one_line, self.examples))

    @cached_property
    def counter_lines(self) -> tuple[str, ...]:
        return tuple(map(_to_one_line, self.counter_examples))

    @cached_property
    def normalized_examples(self) -> frozenset[str]:
        return frozenset(normalize_request(trim_middle(text)) for text in self.examples)

    @cached_property
    def normalized_counters(self) -> dict[str, str]:
        return {normalize_request(trim_middle(text)): text for text in self.counter_examples}

    @property
    def embedded_texts(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.outline, *self.example_lines, *self.counter_lines)))


def _to_one_line(text: str) -> str:
    return " ".join(trim_middle(text.strip(), _MAX_TEXT_CHARACTERS).split())


_MAX_POSTINGS_READ = 400
_USUAL_LENGTH = 30
_COMMON_WEIGHT = 0.7

_COMMON_PASSAGE = Passage.from_texts([*ORDINARY_REQUESTS, *COMMON_WORDS])
_COMMON_FEATURES = frozenset(
    _COMMON_PASSAGE.words() + _COMMON_PASSAGE.pairs() + _COMMON_PASSAGE.fragments()
)


class WordIndex:
    def __init__(self, passages: Sequence[Passage], previous: "WordIndex | None" = None) -> None:
        self._passages = passages
        self._postings: dict[str, list[int]] = defaultdict(list)
        for position, passage in enumerate(passages):
            for word in set(passage.stems.split()):
                self._postings[word].append(position)
        self._words = {f" {word} ": len(found) for word, found in self._postings.items()}
        # By the number of skills that have a feature. One that a single skill has weighs 1.
        size = len(passages) + 1
        self._rarities = [math.log(size / (count + 0.5), size / 1.5) for count in range(size)]
        # In how many skills each pair and fragment occurs. Only changed skills are counted anew.
        self._pairs: Counter[str] = previous._pairs.copy() if previous else Counter()
        self._fragments: Counter[str] = previous._fragments.copy() if previous else Counter()
        now, before = Counter(passages), Counter(previous._passages if previous else ())
        for passage in (now - before).elements():
            self._pairs.update(passage.pairs())
            self._fragments.update(passage.fragments())
        for passage in (before - now).elements():
            self._pairs.subtract(passage.pairs())
            self._fragments.subtract(passage.fragments())

    def shortlist(self, request: Passage, hidden: Collection[int], count: int) -> list[int]:
        """Return the skills that share the most rare words. Common words are read in part."""
        postings = (self._postings.get(word) for word in dict.fromkeys(request.stems.split()))
        totals: dict[int, float] = defaultdict(float)
        left = max(_MAX_POSTINGS_READ, count * count)
        for positions in sorted(filter(None, postings), key=len):
            rarity = self._rarities[len(positions)]
            for position in islice((p for p in positions if p not in hidden), left):
                totals[position] += rarity
                left -= 1
        return nlargest(count, totals, key=totals.__getitem__)

    def shares_two_words(self, text: str) -> bool:
        """Return whether the text has two distinctive words of any one skill."""
        seen: set[int] = set()
        for word in extract_stems(text) - COMMON_WORDS:
            positions = self._postings.get(word, ())
            if not seen.isdisjoint(positions):
                return True
            seen.update(positions)
        return False

    def measure_overlaps(self, request: Passage, positions: Sequence[int]) -> list[float]:
        """Return the sum of each skill's overlaps in words, in pairs of words and in fragments.

        Most skills share no word with a request. They get 0, which spares most of the work.
        """
        passages = [self._passages[position] for position in positions]
        words = self._weigh(request.words(), self._words)
        overlaps = [_sum_overlap(words, passage.stems, passage.length) for passage in passages]
        if not any(overlaps):
            return overlaps
        pairs = self._weigh(request.pairs(), self._pairs, power=2)
        fragments = self._weigh(request.fragments(), self._fragments)
        for at, passage in enumerate(passages):
            if overlaps[at]:
                overlaps[at] += _sum_overlap(pairs, passage.phrasing, passage.length)
                overlaps[at] += _sum_overlap(fragments, passage.spelling, passage.length)
        return overlaps

    def _weigh(
        self, features: list[str], frequency: Mapping[str, int], power: int = 1
    ) -> list[tuple[str, float]]:
        """Weigh the features that some skill has. A longer request lowers every weight."""
        total, weights = 1.0, []
        for feature in features:
            weight = _COMMON_WEIGHT if feature in _COMMON_FEATURES else 1.0
            if skills := frequency.get(feature):
                weight *= self._rarities[skills]
                weights.append((feature, weight**power))
            total += weight**power
        scale = math.sqrt(total)
        return [(feature, weight / scale) for feature, weight in weights]


def _sum_overlap(weights: list[tuple[str, float]], text: str, length: int) -> float:
    damping = 0.5 + 1.5 * length / _USUAL_LENGTH
    total = 0.0
    for feature, weight in weights:
        if feature in text:
            count = text.count(feature)
            total += weight * count / (count + damping)
    return total
