"""Token estimates, for when the model's own tokenizer is out of reach."""

import re
from itertools import islice

# Tokenizers give about one token to a common word, a short number, a run of punctuation
# or a character of a script that is written without spaces.
_TOKEN = re.compile(r"[A-Za-zÀ-ӿ]{1,10}|\d{1,3}|[!-/:-@\[-`{-~]{1,3}|\S")


def estimate_tokens(text: str) -> int:
    return sum(1 for _ in _TOKEN.finditer(text))


def first_tokens(text: str, count: int) -> str:
    """The longest start of `text` that is estimated at `count` tokens or fewer."""
    beyond = next(islice(_TOKEN.finditer(text), count, None), None)
    return text if beyond is None else text[: beyond.start()].rstrip()
