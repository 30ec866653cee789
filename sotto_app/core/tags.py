"""Split a reply's text into thinking and answer, however it is cut into chunks.

A block of thinking counts only at the start of a reply. Once the answer has begun, a tag is text.
"""

import re
from collections.abc import Iterable
from functools import cache
from typing import Literal, NamedTuple

NAMES = ("think", "thinking", "thought", "reasoning", "seed:think", "mm:think")
_HARMONY_END = "<|end|>"
# The marker that opens a block of thinking, and the one that closes it, in lower case.
MARKERS = {f"<{name}>": f"</{name}>" for name in NAMES} | {
    "[think]": "[/think]",
    "◁think▷": "◁/think▷",
    "<|start_thinking|>": "<|end_thinking|>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": _HARMONY_END,
}
# Some formats also mark the answer. These stand before it, and the endings after it.
_ANSWER_STARTS = (
    *("<|start|>assistant", "<|channel|>final<|message|>", "<|channel|>commentary<|message|>"),
    *(
        "<|channel|>final <|constrain|>json<|message|>",
        "<|start_response|>",
        "<|begin_of_solution|>",
    ),
)
_ANSWER_ENDS = (
    *(_HARMONY_END, "<|return|>", "<|end_response|>", "<|end_of_solution|>"),
    *("<|start|>assistant", "<|channel|>final<|message|>"),
)
_STARTS = (*MARKERS, *_ANSWER_STARTS)
_CLOSERS = tuple(MARKERS.values())
_MAX_MARKER_LENGTH = max(map(len, _STARTS))


def _compile_any(markers: Iterable[str], guard: str = "") -> re.Pattern[str]:
    return re.compile(f"{guard}(?:{'|'.join(map(re.escape, markers))})", re.IGNORECASE | re.ASCII)


_UNQUOTED = "(?<!`)"
_OPENER = _compile_any(MARKERS)
_ANSWER_START = _compile_any(_ANSWER_STARTS)
_ANSWER_END = _compile_any(_ANSWER_ENDS, _UNQUOTED)
_ANY_CLOSER = _compile_any((each for each in _CLOSERS if each != _HARMONY_END), _UNQUOTED)
_CLOSERS_BY_OPENER = {start: _compile_any([end], _UNQUOTED) for start, end in MARKERS.items()}
# A chat template may put blanks and an empty block before a prefill, and the server repeats both.
_EMPTY_BLOCK = "<think></think>"
_EMPTY_START = re.compile(r"\A\s*(?:<think>\s*</think>\s*)?")
_IN_A_SENTENCE = re.compile(r"[ ,.:;)'\"`]")
_SENTENCE_GOES_ON = re.compile(r" +[a-z(]|[,.:;)\]/'\"`]")
_SENTENCE_ENDS = tuple(".!?…。")
_SLICE = 16_384  # Each block copies the text that follows it, so a long text is read in slices.


PieceKind = Literal["thinking", "block", "answer"]


class Piece(NamedTuple):
    kind: PieceKind  # a block: all of one that follows other thinking
    text: str


def _build_pieces(kind: PieceKind, text: str) -> list[Piece]:
    if not text:
        return []
    return [Piece(kind, text)]


def starts_inside_block(text: str) -> bool:
    """Tell whether a whole reply is thinking from its start, the template having opened the block.

    A closing tag that stands in a sentence, in quotes or in code is only being mentioned.
    """
    closer = _ANY_CLOSER.search(text)
    if closer is None:
        return False
    before, after = text[: closer.start()], text[closer.end() :]
    if _OPENER.search(before) or before.count("```") % 2:
        return False
    if before.endswith("\n"):
        return True
    if before.rpartition("\n")[2].count("`") % 2 or _SENTENCE_GOES_ON.match(after):
        return False
    if not before.strip():
        return True
    if not after.strip():
        return False
    if before.rstrip().endswith(_SENTENCE_ENDS) or before[-1].isalnum():
        return True
    return before[-1] != " " and after[0] in "\r\n"


class TagSplitter:
    """Feed it a reply's text in any pieces, then close it.

    The first block is passed on as it arrives. After thinking has been seen (`has_thought`), what
    looks like another block may be an answer that starts with a tag, so it is held until it closes.
    """

    def __init__(self, *, inside: bool = False, has_thought: bool = False) -> None:
        self.has_thought = has_thought
        self.tag = ""  # the opening tag of the first block
        self.has_opener = False  # the model itself opened a block
        self.has_closer = False
        self._is_answer_marked = False
        self._template_opened = inside
        self._state = "start"
        self._unread = ""
        self._closer = _ANY_CLOSER
        self._opener = ""
        self._held: list[str] = []  # of this block, or the blanks before it: not passed on yet
        self._previous = ""  # the block's last character so far
        self._spoke = False  # some of this block has been passed on

    def feed(self, text: str) -> list[Piece]:
        if self._state == "answer":
            if self._is_answer_marked:
                text = self._remove_answer_ends(text)
            return _build_pieces("answer", text)
        if len(text) > _SLICE:
            slices = (text[start : start + _SLICE] for start in range(0, len(text), _SLICE))
            return [piece for each in slices for piece in self.feed(each)]
        self._unread += text
        pieces: list[Piece] = []
        has_more = True
        while has_more:
            read = self._read_start if self._state == "start" else self._read_block
            has_more = read(pieces)
        return pieces

    def close(self, cut_off: bool = False) -> list[Piece]:
        """Return the rest. `cut_off` says that the model ran out of tokens."""
        rest = "".join(self._held) + self._unread
        self._held, self._unread = [], ""
        if self._state == "answer":
            return _build_pieces("answer", rest)
        if self._state == "start":
            if self.has_thought:
                return _build_pieces("answer", rest.lstrip())
            if not self._template_opened:
                return _build_pieces("answer", rest)
            rest = rest.lstrip()
        mentioned = not self._opener or _IN_A_SENTENCE.match(rest)
        if self.has_thought and mentioned and not cut_off:
            return _build_pieces("answer", self._opener + rest)
        if not self._spoke:
            rest = rest.lstrip()
        return _build_pieces("block" if self.has_thought else "thinking", rest.rstrip())

    def _read_start(self, pieces: list[Piece]) -> bool:
        """Look for an opening tag, and return whether there is more to do."""
        text = self._unread.lstrip()
        self._held.append(self._unread.removesuffix(text))
        self._unread = text
        if marked := _ANSWER_START.match(text):
            self._unread, self._held = text[marked.end() :], []
            self._is_answer_marked, self._template_opened = True, False
            return True
        opener, start = _OPENER.match(text), text[:_MAX_MARKER_LENGTH].lower()
        if not opener and any(marker.startswith(start) for marker in _STARTS):
            return False
        blanks, self._held = "".join(self._held), []
        if not opener and not self._template_opened:
            self._state, self._unread = "answer", ""
            pieces += self.feed(text if self.has_thought else blanks + text)
            return False
        self._opener = opener[0] if opener else ""
        self._closer = _CLOSERS_BY_OPENER.get(self._opener.lower(), _ANY_CLOSER)
        self.has_opener = self.has_opener or bool(opener)
        is_tag = self._opener.lower()[1:-1] in NAMES and self._opener[0] == "<"
        self.tag = self.tag or (self._opener.lower() if is_tag else "<think>")
        self._state, self._unread = "block", text[len(self._opener) :]
        self._template_opened, self._spoke, self._previous = False, False, ""
        return True

    def _read_block(self, pieces: list[Piece]) -> bool:
        """Read on in a block, and return whether it has closed."""
        text, skip = self._previous + self._unread, len(self._previous)
        closer = self._closer.search(text, skip)
        end = closer.start() if closer else max(skip, find_partial_marker(text, _CLOSERS))
        self._unread = text[closer.end() :] if closer else text[end:]
        self._previous = text[end - 1 : end]
        thought = text[skip:end]
        if self.has_thought or not thought.strip():
            self._held.append(thought)
        else:
            pieces.append(self._release(thought))
        if not closer:
            return False
        if self.has_thought and (whole := "".join(self._held).strip()):
            pieces.append(Piece("block", whole))
        self._state, self._held, self._opener = "start", [], ""
        self.has_thought = self.has_closer = True
        return True

    def _remove_answer_ends(self, text: str) -> str:
        text = _ANSWER_END.sub("", self._unread + text)
        end = find_partial_marker(text, _ANSWER_ENDS)
        self._unread = text[end:]
        return text[:end]

    def _release(self, thought: str) -> Piece:
        """Pass thinking on, holding back its last whitespace so that a block comes out trimmed."""
        body = thought.rstrip()
        text = "".join(self._held) + body if self._spoke else body.lstrip()
        self._held, self._spoke = [thought[len(body) :]], True
        return Piece("thinking", text)


class PrefillEcho:
    """Removes a prefill from the start of a reply. Some servers repeat it, and some do not.

    Its `first_words` stay if the model goes on with their sentence, which makes no sense alone.
    """

    def __init__(self, prefill: str, first_words: str = "") -> None:
        self.blanks: str | None = None  # what the model wrote before its first word
        self._prefill, self._first_words = prefill, first_words
        self._expected = prefill.rstrip()  # A chat template may trim it.
        self._repeated_blanks = ""  # the prefill's last blanks, if the server repeats it
        self._held = ""

    def feed(self, text: str) -> str:
        if not self._prefill:
            return text
        text, self._held = self._held + text, ""
        if self._expected:
            rest = _EMPTY_START.sub("", text)
            if rest.startswith(self._expected):
                self._repeated_blanks = self._prefill.removeprefix(self._expected)
                text = rest.removeprefix(self._expected)
            elif self._expected.startswith(rest) or _EMPTY_BLOCK.startswith("".join(text.split())):
                self._held = text
                return ""
            self._expected = ""
        # Blanks wait for what follows them, since those at the end only lead up to a closing tag.
        words = text.rstrip()
        self._held = text[len(words) :]
        if words and self.blanks is None:
            self.blanks = words.removesuffix(words.lstrip()).removeprefix(self._repeated_blanks)
            if self._first_words and not words[0].isalnum():
                self.blanks, words = "", self._first_words + words
        return words

    def close(self) -> str:
        return self._held.rstrip()


def find_partial_marker(text: str, markers: tuple[str, ...]) -> int:
    """Return where an ending starts that may yet become a marker, or else the text's length."""
    partial = _compile_partial(markers).search(text, max(0, len(text) - _MAX_MARKER_LENGTH))
    return partial.start() if partial else len(text)


@cache
def _compile_partial(markers: tuple[str, ...]) -> re.Pattern[str]:
    starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
    # This runs for each chunk, so a look at one character rules most positions out first.
    initials = re.escape("".join({marker[0] for marker in markers}))
    pattern = _compile_any(sorted(starts), f"(?=[{initials}])").pattern
    return re.compile(pattern + r"\Z", re.IGNORECASE | re.ASCII)
