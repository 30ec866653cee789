"""Holding the client's `stop` and `max_tokens` on the answer, where the upstream cannot."""

from sotto_app.core.tokens import estimate_tokens, first_tokens


class AnswerLimit:
    """Passes an answer on until a limit is met. `finish` then says which."""

    def __init__(self, stops: tuple[str, ...], tokens: int | None) -> None:
        self.finish: str | None = None
        self._stops = stops
        self._tokens_left = tokens
        self._held = ""  # may be the start of a stop sequence
        self._word = ""  # the unfinished word at the end of what was passed on

    def feed(self, text: str) -> str:
        if self.finish:
            return ""
        return self._within_tokens(self._before_stop(text) if self._stops else text)

    def allow(self, text: str, counted: int) -> None:
        """The upstream's own count of a whole answer outranks the estimate, if it is credible."""
        if self._tokens_left and estimate_tokens(text) / 2 <= counted <= self._tokens_left:
            self._tokens_left = None

    def close(self) -> str:
        held, self._held = self._held, ""
        return "" if self.finish else self._within_tokens(held)

    def _before_stop(self, text: str) -> str:
        text, self._held = self._held + text, ""
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.finish = "stop"
            return text[: min(found)[1]]
        window = max(0, len(text) - max(map(len, self._stops)) + 1)
        for start in range(window, len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                self._held = text[start:]
                return text[:start]
        return text

    def _within_tokens(self, text: str) -> str:
        if self._tokens_left is None or not text:
            return text
        joined = self._word + text
        allowed = first_tokens(joined, self._tokens_left)
        if len(allowed) < len(joined):
            self.finish = "length"
            return allowed[len(self._word) :]
        # A word may go on in the next chunk, so it is counted again then.
        self._word = "" if joined[-1].isspace() else joined.rsplit(None, 1)[-1][-64:]
        self._tokens_left -= estimate_tokens(joined) - estimate_tokens(self._word)
        return text
