"""Splitting a reply's text into thinking and answer, however it is cut into chunks.

A block of thinking counts only at the start of a reply. Once the answer has begun, a tag is text.
"""

import re
from typing import Literal, NamedTuple

NAMES = ("think", "thinking", "thought", "reasoning")
_OPENERS = tuple(f"<{name}>" for name in NAMES)
_CLOSERS = tuple(f"</{name}>" for name in NAMES)
_LONGEST = max(map(len, _CLOSERS))
_FLAGS = re.IGNORECASE | re.ASCII
_OPENER = re.compile("|".join(_OPENERS), _FLAGS)
_ANY_CLOSER = re.compile(rf"(?<!`)(?:{'|'.join(_CLOSERS)})", _FLAGS)
_CLOSER_OF = {f"<{name}>": re.compile(rf"(?<!`)</{name}>", _FLAGS) for name in NAMES}
_IN_A_SENTENCE = re.compile(r"[ ,.:;)'\"`]")
_SENTENCE_GOES_ON = re.compile(r" +[a-z(]|[,.:;)\]/'\"`]")
_SENTENCE_ENDS = tuple(".!?…。")
_SLICE = 16_384  # Each block copies the text that follows it, so a long text is read in slices.


class Piece(NamedTuple):
    kind: Literal["thinking", "block", "answer"]  # a block: all of one that follows other thinking
    text: str


def starts_inside_block(text: str) -> bool:
    """Whether a whole reply is thinking from its start, the template having opened the block.

    A closing tag that stands in a sentence, in quotes or in code is only being mentioned.
    """
    closer = _ANY_CLOSER.search(text) if "</" in text else None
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
            return [Piece("answer", text)] if text else []
        if len(text) > _SLICE:
            slices = (text[start : start + _SLICE] for start in range(0, len(text), _SLICE))
            return [piece for each in slices for piece in self.feed(each)]
        self._unread += text
        pieces: list[Piece] = []
        while self._start(pieces) if self._state == "start" else self._block(pieces):
            pass
        return pieces

    def close(self, cut_off: bool = False) -> list[Piece]:
        """The rest. `cut_off` says that the model ran out of tokens rather than finished."""
        rest = "".join(self._held) + self._unread
        self._held, self._unread = [], ""
        if self._state == "start" and not (self._template_opened and not self.has_thought):
            rest = rest.lstrip() if self.has_thought else rest
            return [Piece("answer", rest)] if rest else []
        rest = rest.lstrip() if self._state == "start" else rest
        mentioned = not self._opener or _IN_A_SENTENCE.match(rest)
        if self.has_thought and mentioned and not cut_off:
            return [Piece("answer", self._opener + rest)] if self._opener or rest else []
        rest = rest.rstrip() if self._spoke else rest.strip()
        return [Piece("block" if self.has_thought else "thinking", rest)] if rest else []

    def _start(self, pieces: list[Piece]) -> bool:
        """Look for an opening tag. Returns whether there is more to do."""
        text = self._unread.lstrip()
        self._held.append(self._unread.removesuffix(text))
        self._unread = text
        opener = _OPENER.match(text)
        if not opener and any(tag.startswith(text[:_LONGEST].lower()) for tag in _OPENERS):
            return False
        blanks, self._held = "".join(self._held), []
        if not opener and not self._template_opened:
            pieces.append(Piece("answer", text if self.has_thought else blanks + text))
            self._state, self._unread = "answer", ""
            return False
        self._opener = opener[0] if opener else ""
        self._closer = _CLOSER_OF.get(self._opener.lower(), _ANY_CLOSER)
        self.tag = self.tag or self._opener.lower() or "<think>"
        self._state, self._unread = "block", text[len(self._opener) :]
        self._template_opened, self._spoke, self._previous = False, False, ""
        return True

    def _block(self, pieces: list[Piece]) -> bool:
        """Read on in a block. Returns whether it has closed."""
        text, skip = self._previous + self._unread, len(self._previous)
        closer = self._closer.search(text, skip)
        end = closer.start() if closer else max(skip, _undecided_from(text))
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
        self.has_thought = True
        return True

    def _release(self, thought: str) -> Piece:
        """Whitespace is held back until more thinking follows it, so a block comes out trimmed."""
        body = thought.rstrip()
        text = "".join(self._held) + body if self._spoke else body.lstrip()
        self._held, self._spoke = [thought[len(body) :]], True
        return Piece("thinking", text)


def _undecided_from(text: str) -> int:
    """Where an ending that may yet become a closing tag starts."""
    start = text.rfind("<", -_LONGEST)
    if start >= 0 and any(tag.startswith(text[start:].lower()) for tag in _CLOSERS):
        return start
    return len(text)
