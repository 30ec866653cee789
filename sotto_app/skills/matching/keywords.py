"""Finding skills' keywords in a text, as whole words."""

import re
from collections import defaultdict
from collections.abc import Sequence

from sotto_app.skills.matching.words import LETTER, UNSPACED, fold

_ANCHOR = re.compile(rf"{LETTER}+|[{UNSPACED}]")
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
        """The keywords that occur in the text, by the position of their skill."""
        if not self._by_anchor:
            return {}
        text = fold(text)
        found = defaultdict(list)
        for anchor in dict.fromkeys([*_ANCHOR.findall(text), ""]):
            for keyword, positions in self._by_anchor.get(anchor, {}).items():
                if _stands_in(text, keyword):
                    for position in positions:
                        found[position].append(keyword)
        return dict(found)


def _stands_in(text: str, keyword: str) -> bool:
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
