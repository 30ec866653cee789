"""The built-in tools, with which a model reads a skill's files and loads a skill that came close.

Both reach only the skill versions in the run's plan, which its key was allowed when it began.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from sotto_app.core.equipment import NearMiss, SkillChoice, SkillUse, ToolSpec
from sotto_app.core.messages import Json
from sotto_app.core.plan import Plan
from sotto_app.models.tools import LOAD_SKILL, READ_SKILL_FILE
from sotto_app.services.database import in_thread
from sotto_app.services.skills.reading import skill_file, skill_files, skill_text
from sotto_app.skills.paths import normalised
from sotto_app.tools.python import PythonTool
from sotto_app.tools.tool import MAX_RESULT_BYTES, ToolError

LISTED_FILES = 40
DESCRIBED_CHARACTERS = 300
_NOTICE_ROOM = 100


def skill_tool_specs(skills: SkillChoice, files: Mapping[str, Sequence[str]]) -> list[ToolSpec]:
    """Each is offered only where it has something to give. `files` are by a skill's name.

    `load_skill` goes last: it changes with each message, and a provider caches what comes before.
    """
    specs = []
    if any(files.values()):
        listed = [f"{s.name}: {_listing(files[s.name])}" for s in skills.fired if files[s.name]]
        arguments = {
            "skill": {"type": "string", "description": "The skill's name."},
            "path": {"type": "string", "description": "Such as references/guide.md."},
            "start": {"type": "integer", "minimum": 0, "description": "Characters to skip."},
        }
        purpose = "Read a text file that is attached to a skill."
        specs.append(_spec(READ_SKILL_FILE, [purpose, *listed], arguments, ["skill", "path"]))
    if misses := skills.near_misses:
        listed = [f"{miss.name}: {miss.description[:DESCRIBED_CHARACTERS]}" for miss in misses]
        name = {"type": "string", "enum": [miss.name for miss in misses]}
        purpose = "Get the instructions of one of these skills, if it suits the request."
        specs.append(_spec(LOAD_SKILL, [purpose, *listed], {"name": name}, ["name"]))
    return specs


def skill_tool(spec: ToolSpec, plan: Plan) -> PythonTool:
    function: Callable[..., str] = _load if spec.name == LOAD_SKILL else _read
    return PythonTool(spec, partial(in_thread, function, plan))


def _spec(name: str, lines: list[str], properties: Json, required: list[str]) -> ToolSpec:
    parameters: Json = {"type": "object", "properties": properties, "required": required}
    parameters["additionalProperties"] = False
    return ToolSpec(name, "\n- ".join(lines), parameters, read_only=True, retry_safe=True)


def _load(plan: Plan, name: str) -> str:
    version = _in_plan(plan, name).version
    text = plan.prompts.skill.format(name=name, text=skill_text(name, version) or "")
    if plan.server_tool(READ_SKILL_FILE) and (files := skill_files(name, version)):
        return f"{text}\n\nIts files, for {READ_SKILL_FILE}: {_listing(files)}"
    return text


def _read(plan: Plan, skill: str, path: str, start: float = 0) -> str:
    version = _in_plan(plan, skill).version
    data = skill_file(skill, version, normalised(path))
    if data is None:
        files = _listing(skill_files(skill, version), 10 * LISTED_FILES)
        raise ToolError(f"{skill} has no such file. Its files: {files or 'none'}")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ToolError("This file is not UTF-8 text, so it cannot be read.") from None
    shown = plan.limits.result_characters or MAX_RESULT_BYTES
    end = int(start) + max(shown - _NOTICE_ROOM, _NOTICE_ROOM)
    more = f"\n[The file has {len(text)} characters. For more, call again with start={end}.]"
    return text[int(start) : end] + (more if end < len(text) else "")


def _in_plan(plan: Plan, name: str) -> SkillUse | NearMiss:
    skills: list[SkillUse | NearMiss] = [*plan.skills.fired, *plan.skills.near_misses]
    if found := next((skill for skill in skills if skill.name == name), None):
        return found
    raise ToolError(f"The skill must be one of: {', '.join(skill.name for skill in skills)}.")


def _listing(paths: Sequence[str], most: int = LISTED_FILES) -> str:
    rest = [f"and {len(paths) - most} more"] if len(paths) > most else []
    return ", ".join([*paths[:most], *rest])
