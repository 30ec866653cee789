"""The Agent Skills rules (agentskills.io), in words for a skill's author."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from sotto_app.core.tokens import first_tokens
from sotto_app.skills.paths import SKILL_FILE, attachment_fault
from sotto_app.skills.problems import UNSTORABLE
from sotto_app.skills.skill import Skill

MAX_NAME = 64
MAX_DESCRIPTION = 1024
MAX_COMPATIBILITY = 500
ADVISED_TOKENS = 5000
ADVISED_LINES = 500

_STANDARD_KEYS = ("license", "compatibility", "metadata", "allowed-tools")
_TEXT_FIELDS = ("name", "description", "body", "keywords", "examples", "counter_examples")


@dataclass(frozen=True, slots=True)
class Finding:
    field: str  # an attribute of Skill
    message: str
    advice: bool = False  # False: a rule is broken
    key: str = ""  # which one, where the field is `frontmatter`


def check_skill(skill: Skill) -> list[Finding]:
    checks = (_name, _description, _body, _frontmatter, _files, _characters)
    return [finding for check in checks for finding in check(skill)]


def standard_name(text: str) -> str:
    """The nearest name that keeps the rules: "Code Review" gives "code-review"."""
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).lower())
    # Cut by bytes as well, because the name is also that of a folder.
    name = "-".join(words)[:MAX_NAME].encode()[:240].decode(errors="ignore")
    return name.strip("-") or "skill"


def _name(skill: Skill) -> Iterator[Finding]:
    if not skill.name:
        yield Finding("name", "Give the skill a name, such as code-review.")
    elif len(skill.name) > MAX_NAME:
        yield Finding("name", _too_long("name", skill.name, MAX_NAME))
    elif (standard := standard_name(skill.name)) != skill.name:
        rule = "A name is lowercase letters and digits, with single hyphens between words."
        yield Finding("name", f"{rule} Try {standard}.")


def _description(skill: Skill) -> Iterator[Finding]:
    if not skill.description.strip():
        yield Finding("description", "Add a description: what the skill does, and when to use it.")
    elif len(skill.description) > MAX_DESCRIPTION:
        yield Finding("description", _too_long("description", skill.description, MAX_DESCRIPTION))


def _body(skill: Skill) -> Iterator[Finding]:
    body = skill.body.strip()
    if not body:
        message = "There are no instructions, so the skill tells the model nothing."
        yield Finding("body", message, advice=True)
    elif body.count("\n") >= ADVISED_LINES or first_tokens(body, ADVISED_TOKENS) != body:
        advised = f"{ADVISED_TOKENS:,} tokens or {ADVISED_LINES} lines"
        message = f"The instructions are over the advised {advised}. Move detail to attached files."
        yield Finding("body", message, advice=True)


def _frontmatter(skill: Skill) -> Iterator[Finding]:
    keys = skill.frontmatter
    for key in ("license", "compatibility", "allowed-tools"):
        if not isinstance(keys.get(key, ""), str):
            yield Finding("frontmatter", f"`{key}` should be one piece of text.", key=key)
    if "compatibility" in keys and not 0 < len(str(keys["compatibility"])) <= MAX_COMPATIBILITY:
        message = f"`compatibility` should have 1 to {MAX_COMPATIBILITY} characters."
        yield Finding("frontmatter", message, key="compatibility")
    metadata = keys.get("metadata", {})
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        yield Finding(
            "frontmatter", "`metadata` should hold only `key: text` pairs.", key="metadata"
        )
    if others := ", ".join(f"`{key}`" for key in keys if key not in _STANDARD_KEYS):
        message = f"Sotto keeps {others}, but strict tools accept extra keys only under `metadata`."
        yield Finding("frontmatter", message, advice=True)


def _files(skill: Skill) -> Iterator[Finding]:
    for path in skill.files:
        if fault := attachment_fault(path, skill.files):
            yield Finding("files", f"{path!r}: {fault}")
        elif path.lower().endswith(f"/{SKILL_FILE.lower()}"):
            message = f"{path!r} may be imported as a skill of its own. Rename it."
            yield Finding("files", message, advice=True)


def _characters(skill: Skill) -> Iterator[Finding]:
    for name in _TEXT_FIELDS:
        value = getattr(skill, name)
        if UNSTORABLE.search(value if isinstance(value, str) else "".join(value)):
            yield Finding(name, "This has a NUL or half a character in it. Remove that.")


def _too_long(what: str, text: str, limit: int) -> str:
    return f"The {what} has {len(text):,} characters. Shorten it to {limit:,} or fewer."
