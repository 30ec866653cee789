"""Reading one version of a skill, as a run's plan names it. Each of these may query."""

import re

from sotto_app.core.messages import Json
from sotto_app.models import SkillVersion
from sotto_app.services.skills.files import read_files
from sotto_app.skills.skill import Skill

# "Bash(git add:*)" is one entry, although it has a space in it.
_TOOL = re.compile(r"[^\s,(]+(?:\([^)]*\))?")


def skill_text(name: str, version: int | None) -> str | None:
    found = _find(name, version)
    return found.body if found else None


def skill_files(name: str, version: int | None) -> list[str]:
    found = _find(name, version)
    return sorted(found.files) if found else []


def skill_file(name: str, version: int | None, path: str) -> bytes | None:
    found = _find(name, version)
    if found is None or path not in found.files:
        return None
    return read_files({path: found.files[path]})[path]


def allowed_tools(name: str, version: int | None) -> list[str]:
    found = _find(name, version)
    return tools_in(found.frontmatter) if found else []


def tools_in(frontmatter: Json) -> list[str]:
    """`allowed-tools`, which people write as a list, or as text with spaces or commas."""
    given = frontmatter.get("allowed-tools")
    entries = given if isinstance(given, list) else [given]
    return [tool for entry in entries if isinstance(entry, str) for tool in _TOOL.findall(entry)]


def as_skill(version: SkillVersion) -> Skill:
    """The version as matching and the rules read it, without its files."""
    return Skill(
        version.name,
        version.description,
        version.body,
        version.keywords,
        version.examples,
        version.counter_examples,
        version.always_on,
        version.by_name_only,
        version.frontmatter,
        version=version.number,
    )


def _find(name: str, version: int | None) -> SkillVersion | None:
    return SkillVersion.objects.filter(name=name, number=version or 0).first()
