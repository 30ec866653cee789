"""What matching reads from one skill."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from sotto_app.skills.matching.pieces import both_ends
from sotto_app.skills.matching.words import stems_of
from sotto_app.skills.skill import Skill

_TEXT_CHARACTERS = 2_000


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
    def texts(self) -> tuple[str, ...]:
        """What a fitting request is like. Keywords take the place of name and description."""
        title = self.name.replace("-", " ").replace("_", " ")
        described = () if self.keywords else (f"{title}: {self.description}",)
        return tuple(both_ends(text, _TEXT_CHARACTERS) for text in described + self.examples)

    @cached_property
    def counter_texts(self) -> tuple[str, ...]:
        return tuple(both_ends(text, _TEXT_CHARACTERS) for text in self.counter_examples)

    @cached_property
    def term_counts(self) -> Counter[str]:
        return Counter(term for text in self.texts for term in stems_of(text))


def _filled(texts: list[str]) -> tuple[str, ...]:
    return tuple(text for text in texts or () if text.strip())
