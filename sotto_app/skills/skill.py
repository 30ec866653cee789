"""A skill: instructions that a model is given when a request calls for them."""

from dataclasses import dataclass, field

from sotto_app.core.messages import Json


@dataclass
class Skill:
    name: str
    description: str
    body: str
    keywords: list[str] = field(default_factory=list)
    examples: list[str] = field(default_factory=list)
    counter_examples: list[str] = field(default_factory=list)
    always_on: bool = False
    by_name_only: bool = False  # `disable-model-invocation` in frontmatter
    frontmatter: Json = field(default_factory=dict)  # the keys that Sotto has no field for
    files: dict[str, bytes] = field(default_factory=dict, repr=False)  # by relative POSIX path
    version: int | None = None  # None unless it came from the database

    @property
    def needs_description(self) -> bool:
        """Whether it could never fire without one."""
        return not (self.keywords or self.examples or self.always_on or self.by_name_only)

    def terms(self) -> list[str]:
        """The keywords if there are any, else the description's salient words."""
        from sotto_app.skills.matching.words import salient_terms  # matching imports Skill

        if self.keywords:
            return list(self.keywords)
        return salient_terms(self.description)
