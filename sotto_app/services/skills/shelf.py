"""The skills that are in force, as this process holds them."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache

from sotto_app import models
from sotto_app.services.cache import Cached
from sotto_app.services.skills.reading import as_skill, tools_in
from sotto_app.skills.skill import Skill


@dataclass(frozen=True, slots=True)
class Entry:
    skill: Skill
    only_models: tuple[str, ...]
    only_keys: frozenset[int]

    @classmethod
    def of(cls, version: models.SkillVersion) -> "Entry":
        return cls(as_skill(version), tuple(version.only_models), frozenset(version.only_keys))

    def admits(self, model: str | None, key_id: int | None) -> bool:
        """Someone who tries a request in the admin has no key, and may have no model."""
        if self.only_keys and key_id is not None and key_id not in self.only_keys:
            return False
        if not self.only_models or model is None:
            return True
        return any(model == each or fnmatchcase(model, each) for each in self.only_models)


class Shelf:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self.entries = {entry.skill.name: entry for entry in entries}
        self.matchable = [e.skill for e in self.entries.values() if not lacks_memory(e.skill)]
        self._limited = [e for e in self.entries.values() if e.only_models or e.only_keys]
        self._all_but = lru_cache(64)(frozenset(self.entries).difference)
        self.allowed = lru_cache(256)(self._allowed)

    @cached_property
    def by_tool(self) -> dict[str, list[str]]:
        """The skills whose `allowed-tools` names each tool."""
        skills: dict[str, list[str]] = {}
        for name, entry in self.entries.items():
            for tool in tools_in(entry.skill.frontmatter):
                skills.setdefault(tool, []).append(name)
        return skills

    def _allowed(self, model: str | None, key_id: int | None) -> frozenset[str] | None:
        """The names that may fire, or None for all. Callers with the same limits share one set."""
        barred = tuple(e.skill.name for e in self._limited if not e.admits(model, key_id))
        return self._all_but(barred) if barred else None


def lacks_memory(skill: Skill) -> bool:
    """Whether this is the starter skill for the memory tools, where those are not set up."""
    is_starter = skill.name == "memory" and "assert_fact" in tools_in(skill.frontmatter)
    return is_starter and not models.Memory.is_on()


class _Loader:
    """Versions never change, so after an edit only the new one is read."""

    def __init__(self) -> None:
        self._held: dict[tuple[int, object], Entry] = {}

    def __call__(self) -> Shelf:
        in_force = models.Skill.objects.filter(current__enabled=True, current__draft=False)
        # A database that is restored from a backup gives out the same ids again.
        wanted = list(in_force.values_list("current", "current__created_at"))
        new = models.SkillVersion.objects.in_bulk([k[0] for k in wanted if k not in self._held])
        self._held = {key: self._held.get(key) or Entry.of(new[key[0]]) for key in wanted}
        return Shelf(self._held.values())


shelf = Cached(_Loader(), "skills")
