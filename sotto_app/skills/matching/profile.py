"""What matching reads from one skill."""

import re
from dataclasses import dataclass
from functools import cached_property

from sotto_app.skills.matching.passage import Passage
from sotto_app.skills.matching.pieces import both_ends
from sotto_app.skills.matching.words import stems_of, wording
from sotto_app.skills.skill import Skill

_TEXT_CHARACTERS = 2_000
_CLAUSES = 20

_SENTENCE_BREAK = re.compile(r"(?<=[.!?]) (?=[A-Z])")
_CLAUSE_BREAK = re.compile(r'(?<=[.!?]) |[;:"“”()]| [\u2014\u2013-]+ |, (?:or |and )?')
# A sentence that says what a skill is not for is full of the words of the skill that is.
_EXCLUSION = re.compile(
    r"^(?:do not|don.t|does not|never|not|skip|avoid using)\b|\b(?:do not|don.t) (?:use|trigger)\b"
    r"|\buse \S+ instead\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Profile:
    """Equal for two skills that match alike, so that a rebuild can reuse what was worked out."""

    name: str
    description: str
    keywords: tuple[str, ...]
    examples: tuple[str, ...]
    counter_examples: tuple[str, ...]

    @classmethod
    def of(cls, skill: Skill) -> "Profile":
        lists = (skill.keywords, skill.examples, skill.counter_examples)
        return cls(skill.name, skill.description, *(_filled(texts) for texts in lists))

    @cached_property
    def passage(self) -> Passage:
        return Passage.of([self.outline.partition("\n")[0], *self.example_lines])

    @cached_property
    def outline(self) -> str:
        """The name and description on one line, then each of their clauses on a line of its own.

        Empty for a skill with keywords, which take the place of both.
        """
        if self.keywords:
            return ""
        title = _line(re.sub(r"[-_]", " ", self.name))
        first, *others = _SENTENCE_BREAK.split(_line(self.description))
        purpose = " ".join([first, *(s for s in others if not _EXCLUSION.search(s))])
        clauses = [c.strip() for c in _CLAUSE_BREAK.split(purpose) if len(stems_of(c)) > 1]
        return "\n".join(filter(None, [f"{title}: {purpose}", title, *clauses[:_CLAUSES]]))

    @cached_property
    def outline_stems(self) -> set[str]:
        return stems_of(self.outline)

    @cached_property
    def example_lines(self) -> tuple[str, ...]:
        return tuple(map(_line, self.examples))

    @cached_property
    def counter_lines(self) -> tuple[str, ...]:
        return tuple(map(_line, self.counter_examples))

    @cached_property
    def example_wordings(self) -> frozenset[str]:
        return frozenset(wording(both_ends(text)) for text in self.examples)

    @cached_property
    def counter_wordings(self) -> dict[str, str]:
        return {wording(both_ends(text)): text for text in self.counter_examples}

    @property
    def embedded_texts(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.outline, *self.example_lines, *self.counter_lines)))


def _filled(texts: list[str]) -> tuple[str, ...]:
    return tuple(text for text in texts or () if text.strip())


def _line(text: str) -> str:
    return " ".join(both_ends(text.strip(), _TEXT_CHARACTERS).split())
