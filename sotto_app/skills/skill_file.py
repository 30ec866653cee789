"""Reading and writing one SKILL.md."""

import json
import re
from pathlib import PurePosixPath
from typing import Any

import yaml

from sotto_app.core.messages import Json
from sotto_app.skills.frontmatter import (
    BOOLEANS,
    Frontmatter,
    Unquoted,
    convert_to_json,
    read_frontmatter,
)
from sotto_app.skills.skill import (
    MAX_NAME_LENGTH,
    MAX_PART_BYTES,
    SKILL_FILE,
    UNSTORABLE,
    Problem,
    ReadError,
    Skill,
    check_skill,
    standardize_name,
)

# The specification has no keys for these, and keeps `metadata` for a client's own settings.
# They are read there, with the prefix, or at the top level, without it.
_PREFIX = "sotto-"
_EXTENSIONS = ("keywords", "examples", "counter-examples", "always-on")
_BY_NAME_ONLY = "disable-model-invocation"
_OWN_KEYS = ("name", "description", _BY_NAME_ONLY, *_EXTENSIONS)

_OPENING = re.compile(r"\s*?^([ \t]*)-{3,}[ \t]*(?:#.*)?$", re.MULTILINE)


def parse_skill(
    data: bytes, path: str = SKILL_FILE, default_name: str = ""
) -> tuple[Skill | None, list[Problem]]:
    """Return the skill and its warnings, or None and the reason for refusing it.

    A skill without a name takes its folder's in `path`, else `default_name`, else its heading.
    """
    try:
        frontmatter, body = _split_frontmatter(_decode(data))
        fields = _FieldReader(frontmatter)
        skill = fields.read_skill(body)
    except ReadError as error:
        return None, [error.to_problem(path)]
    folder = PurePosixPath(path).parent.name
    if not skill.name:
        skill.name = " ".join((folder or default_name).split()) or _derive_name(skill)
        fields.warn("name", f"There is no `name`, so the skill is called {skill.name}.")
    elif folder and folder not in (skill.name, standardize_name(skill.name)):
        fields.warn("name", f"The name differs from the folder's, {folder}. The name is used.")
    for finding in check_skill(skill):
        if not finding.advice:
            fields.warn(finding.key or finding.field, finding.message)
    return skill, [Problem(path, message, line) for line, message in sorted(frontmatter.warnings)]


def render_skill(skill: Skill) -> str:
    """Return the SKILL.md that `parse_skill` reads back as this skill."""
    keys: Json = {"name": skill.name, "description": skill.description}
    keys |= {key: value for key, value in skill.frontmatter.items() if key not in keys}
    if skill.by_name_only:
        keys[_BY_NAME_ONLY] = True  # at the top level, where other clients look for it
    texts = (
        _render_list(skill.keywords),
        _render_list(skill.examples),
        _render_list(skill.counter_examples),
        "true" if skill.always_on else "",
    )
    own = {_PREFIX + key: text for key, text in zip(_EXTENSIONS, texts, strict=True) if text}
    metadata = keys.get("metadata") or {}
    if own:
        keys |= {"metadata": metadata | own} if isinstance(metadata, dict) else own
    return f"---\n{render_keys(keys)}---\n\n{skill.body.strip()}\n"


def render_keys(keys: Json) -> str:
    if not keys:
        return ""
    # An endless width keeps a value on one line, for readers that go line by line.
    return yaml.dump(keys, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=2**31)


def _decode(data: bytes) -> str:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ReadError("The file is not UTF-8 text. Save it as UTF-8.", line) from None
    text = re.sub(r"\r+\n?", lambda end: "\n" if "\n" in end[0] else "\n" * len(end[0]), text)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ReadError("The file has a NUL character. Remove it, or save the file as UTF-8.", line)
    return text


def _split_frontmatter(text: str) -> tuple[Frontmatter, str]:
    if not text.strip():
        raise ReadError("The file is empty. Check that it was saved.", 1)
    opening = _OPENING.match(text)
    if not opening:
        raise ReadError(
            "The file does not start with frontmatter. Begin it with a `---` line, "
            "then `name:` and `description:` lines, then another `---` line.",
            1,
        )
    line = text.count("\n", 0, opening.end()) + 1
    fence = re.compile(rf"^[ \t]{{0,{len(opening[1])}}}(-{{3,}}|\.\.\.)[ \t]*$", re.MULTILINE)
    closing = fence.search(text, opening.end())
    if not closing:
        raise ReadError("The frontmatter never ends. Put a `---` line after its last key.", line)
    frontmatter = read_frontmatter(text[opening.end() + 1 : closing.start()], line + 1)
    return frontmatter, text[closing.end() :].strip()


class _FieldReader:
    """Takes Sotto's keys out of the frontmatter, however they are spelled, and leaves the rest."""

    def __init__(self, frontmatter: Frontmatter) -> None:
        self.frontmatter = frontmatter
        self.rest = dict(frontmatter.values)
        self.spellings: dict[str, str] = {}
        for spelling in frontmatter.values:
            key = re.sub(r"[_ ]", "-", spelling.lower())
            if key in self.spellings:
                del self.rest[self.spellings[key]]
                self.warn(key, f"`{key}` is given twice; the last one is used.")
            if key in _OWN_KEYS:
                self.spellings[key] = spelling

    def read_skill(self, body: str) -> Skill:
        own = self._take_own_metadata()
        skill = Skill(
            name=" ".join(self._read_text("name").split()),
            description=self._read_text("description"),
            body=body,
            keywords=self._read_keywords() or _parse_list(own.get("keywords")),
            examples=self._read_list("examples") or _parse_list(own.get("examples")),
            counter_examples=self._read_list("counter-examples")
            or _parse_list(own.get("counter-examples")),
            always_on=self._read_flag("always-on") or _parse_boolean(own.get("always-on")) is True,
            by_name_only=self._read_flag(_BY_NAME_ONLY),
        )
        skill.frontmatter = convert_to_json(self.rest)
        if len(skill.name) > MAX_PART_BYTES:
            message = (
                f"The name has over {MAX_PART_BYTES} characters. Shorten it to {MAX_NAME_LENGTH}."
            )
            raise ReadError(message, self.find_line("name"))
        if not skill.description and skill.needs_description:
            raise ReadError(
                "There is no description, so the skill could never fire. "
                "Add a `description:` line that says what it does and when to use it.",
                self.find_line("description"),
            )
        return skill

    def find_line(self, key: str) -> int:
        entry = self.frontmatter.entries.get(self.spellings.get(key, key))
        return entry.line if entry else 1

    def warn(self, key: str, message: str) -> None:
        self.frontmatter.warnings.append((self.find_line(key), message))

    def _take_own_metadata(self) -> Json:
        metadata = self.rest.get("metadata")
        # Where `metadata` is not a mapping, `render_skill` puts the same keys at the top level.
        own = {
            key: holder.pop(_PREFIX + key)
            for holder in (self.rest, metadata)
            for key in _EXTENSIONS
            if isinstance(holder, dict) and _PREFIX + key in holder
        }
        if not convert_to_json(metadata):
            self.rest.pop("metadata", None)
        return own

    def _take(self, key: str) -> Any:
        return self.rest.pop(self.spellings.get(key, key), "")

    def _read_text(self, key: str) -> str:
        value = self._take(key)
        entry = self.frontmatter.entries.get(self.spellings.get(key, key))
        written = entry.written if entry else ""
        if not isinstance(value, str):
            self.warn(key, f"`{key}` should be text, and was read as written. Put it in quotes.")
            return written
        if isinstance(value, Unquoted) and written.removeprefix(value).lstrip().startswith("#"):
            self.warn(key, f"`#` starts a comment, which ends `{key}`. Quote it to keep the rest.")
        if convert_to_json(value) is None:
            return ""
        return str(value).strip()

    def _read_keywords(self) -> list[str]:
        value = self._take("keywords")
        if isinstance(value, str) and convert_to_json(value) is not None:
            value = [word.strip().strip("\"'") for word in re.split(r"[,;\n，、]", value)]  # noqa: RUF001
        words = (" ".join(word.lower().split()) for word in self._read_items("keywords", value))
        return list(dict.fromkeys(words))

    def _read_list(self, key: str) -> list[str]:
        return self._read_items(key, self._take(key))

    def _read_items(self, key: str, value: Any) -> list[str]:
        items = _parse_texts(value)
        if items is None:  # such as examples with inputs and outputs, meant for another tool
            self.warn(key, f"`{key}` is not a list of texts, so it is kept but not used.")
            self.rest[self.spellings[key]] = value
        return items or []

    def _read_flag(self, key: str) -> bool:
        value = self._take(key)
        flag = _parse_boolean(value)
        if flag is None and convert_to_json(value):
            raise ReadError(f"Set `{key}` to true or false.", self.find_line(key))
        return bool(flag)


def _derive_name(skill: Skill) -> str:
    heading = re.match(r"#+ (.+)", skill.body)
    return standardize_name(heading[1] if heading else " ".join(skill.description.split()[:4]))


def _parse_boolean(value: Any) -> bool | None:
    return (BOOLEANS | {"1": True, "0": False}).get(str(value).strip().lower())


def _parse_texts(value: Any) -> list[str] | None:
    """Return a list's items or a text's lines, or None for any other value."""
    if isinstance(value, str):
        value = [] if convert_to_json(value) is None else value.split("\n")
    if not isinstance(value, list):
        return None
    items = [_rejoin_sentence(item) for item in value]
    if not all(isinstance(item, str) for item in items):
        return None
    return [str(item).strip() for item in items if item.strip()]


def _rejoin_sentence(item: Any) -> Any:
    """Turn `- Fix this: it crashes`, which YAML reads as a mapping, back into a sentence."""
    if isinstance(item, dict) and len(item) == 1:
        [(key, value)] = item.items()
        if isinstance(value, str) and (" " in key or key[:1].isupper()):
            return f"{key}: {value}"
    return item


def _render_list(items: list[str]) -> str:
    """Write one item to a line, or JSON where lines would lose something."""
    lines = "".join(f"{item}\n" for item in items)
    if not lines.startswith("[") and _parse_texts(lines) == items:
        return lines
    return json.dumps(items, ensure_ascii=False)


def _parse_list(value: Any) -> list[str]:
    if isinstance(value, str) and re.match(r'\["[^\n]*"\]$', value):
        try:
            items = json.loads(value)
        except (ValueError, RecursionError):
            return _parse_texts(value) or []
        if all(isinstance(item, str) and not UNSTORABLE.search(item) for item in items):
            return items
    return _parse_texts(value) or []


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style: str | None
        # YAML counts these three as line breaks, and keeps them only when they are escaped.
        if re.search("[\x85\u2028\u2029]", text):
            style = '"'
        elif "\n" in text:
            style = "|"
        else:
            style = "'" if text.lower() in BOOLEANS else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)
