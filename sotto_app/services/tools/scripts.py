"""The tool kind that runs a skill's scripts, and the files that they keep between a run's calls.

Each call gets a new scratch folder, filled from the request's attachments and the run's stored
files. What it changes is stored before its result, so any worker can make the next call.
"""

import asyncio
import codecs
import json
from base64 import b64decode, b64encode
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import UUID
from weakref import WeakValueDictionary

from django.conf import settings
from django.db import transaction

from sotto_app.core.attachments import RUN_SKILL_SCRIPT, read_attachments
from sotto_app.core.messages import Json
from sotto_app.core.plan import ToolSpec
from sotto_app.models import Run, RunFile, Skill, SkillVersion
from sotto_app.models.fields import decrypt_secret, encrypt_secret
from sotto_app.models.skills import INTERPRETERS
from sotto_app.services.platform.database import in_thread
from sotto_app.services.skills.catalog import find_version, read_files, to_skill
from sotto_app.services.tools.kinds import format_paths
from sotto_app.skills.skill import (
    SKILL_FILE,
    check_path,
    format_size,
    make_printable,
    normalize_path,
)
from sotto_app.tools.addresses import AddressPolicy
from sotto_app.tools.tool import MAX_RESULT_BYTES, ToolContext, ToolError, ToolKind, ToolListing

if TYPE_CHECKING:
    from sotto_app.tools.sandbox import Caps, Report, Sandbox

SCRIPT_KIND = "scripts"
PACKAGES = (
    *("defusedxml", "lxml", "numpy", "openpyxl", "pillow", "pypdf"),
    *("python-docx", "python-pptx", "pyyaml", "reportlab"),
)
MAX_QUEUE_SECONDS = 600
MAX_LISTED_FILES = 100

SPEC = ToolSpec(
    RUN_SKILL_SCRIPT,
    "Run one of a skill's scripts. It has no network. Its working folder holds the user's attached "
    "files, and what it writes there is kept for later calls and given to the user. The skill's "
    "own files are under /skill.",
    {
        "type": "object",
        "properties": {
            "skill": {"type": "string", "description": "The skill's name."},
            "script": {"type": "string", "description": "Such as scripts/report.py."},
            "args": {"type": "array", "items": {"type": "string"}, "maxItems": 1000},
            "write_files": {
                "type": "object",
                "additionalProperties": {"type": "string"},
                "description": "Text files to put in the working folder first, by name.",
            },
        },
        "required": ["skill", "script"],
        "additionalProperties": False,
    },
    retry_safe=True,  # A call changes only the run's files, and those all at once.
)

_turns: WeakValueDictionary[UUID, asyncio.Lock] = WeakValueDictionary()
_working_sandboxes: set[tuple[str, ...]] = set()  # By their packages.


class ScriptKind(ToolKind):
    """One registered tool, so that it has the flags of any tool. It comes with its skills."""

    label = "Skill scripts"
    needs_grant = False  # An administrator has allowed the scripts to whoever may use the skill.
    has_own_limits = True

    def bind(self, spec: ToolSpec, context: ToolContext) -> "ScriptTool":
        if context.run_id is None:
            raise ToolError("Scripts run only in a run. Try their skill in the playground.")
        if problem := explain_no_sandbox():
            raise ToolError(problem)
        timeout = settings.SOTTO_SCRIPT_SECONDS + MAX_QUEUE_SECONDS
        return ScriptTool(spec, context, context.run_id, timeout)

    def list_tools(self, policy: AddressPolicy) -> list[ToolListing]:
        return [ToolListing({SPEC.name: SPEC} if are_scripts_in_use() else {})]

    def explain_withdrawn(self, source: object) -> str:
        return "No skill has its scripts enabled."


def are_scripts_in_use() -> bool:
    return Skill.with_deleted.exclude(approved_files=[]).exists()


def describe_scripts(spec: ToolSpec, scripts: Mapping[str, Sequence[str]]) -> ToolSpec:
    """Return the tool's spec with a list of the scripts, which are given by skill name."""
    lines = [f"{name}: {format_paths(paths)}" for name, paths in scripts.items()]
    return replace(spec, description="\n- ".join([spec.description, *lines]))


def explain_no_sandbox() -> str:
    """Return why scripts cannot run in this process, or "". Only a success is remembered."""
    packages = tuple(settings.SOTTO_SCRIPT_PACKAGES)
    if packages not in _working_sandboxes:
        try:
            _build_sandbox(_read_caps()).run(["true"], {}, {})
        except (ToolError, OSError) as error:
            return (
                f"Scripts cannot run here. {error} They need bubblewrap 0.8 or later, allowed to "
                "make user namespaces. With Compose, add docker-compose.scripts.yml."
            )
        _working_sandboxes.add(packages)
    return ""


def _read_caps() -> "Caps":
    from sotto_app.tools.sandbox import Caps  # Most processes never run a script.

    return Caps(
        settings.SOTTO_SCRIPT_SECONDS,
        settings.SOTTO_SCRIPT_MEMORY_BYTES,
        settings.SOTTO_SCRIPT_DISK_BYTES,
    )


def _build_sandbox(caps: "Caps") -> "Sandbox":
    from sotto_app.tools.sandbox import Sandbox

    packages = [*PACKAGES, *settings.SOTTO_SCRIPT_PACKAGES]
    return Sandbox(caps, packages, hidden=[settings.SOTTO_DATA_DIR, Path.cwd()])


@cache
def _get_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(settings.SOTTO_MAX_SCRIPTS, thread_name_prefix="sotto-script")


@cache
def _get_slots(loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    """Make calls wait before they load their files, so that a queue of them takes no memory."""
    return asyncio.Semaphore(settings.SOTTO_MAX_SCRIPTS)


@dataclass(frozen=True, slots=True)
class ScriptTool:
    spec: ToolSpec
    context: ToolContext
    run_id: UUID
    timeout: float
    max_bytes: int = MAX_RESULT_BYTES
    secrets: Collection[str] = ()

    async def call(self, arguments: Json, idempotency_key: str) -> str:
        loop, caps = asyncio.get_running_loop(), _read_caps()
        async with _turns.setdefault(self.run_id, asyncio.Lock()), _get_slots(loop):
            command, skill = await in_thread(self._load_script, arguments)
            stored = await in_thread(_load_files, self.run_id, idempotency_key)
            before = await asyncio.to_thread(read_attachments, self.context.messages) | stored
            scratch = _fill_scratch(before, arguments.get("write_files", {}), caps)
            sandbox = _build_sandbox(caps)
            try:
                report = await loop.run_in_executor(
                    _get_threads(), sandbox.run, command, skill, scratch
                )
            except asyncio.CancelledError:
                sandbox.stop()
                raise
            after = before if report.files is None else report.files
            written = {name: data for name, data in after.items() if before.get(name) != data}
            unusable = [name for name in written if check_path(name)]
            kept = {name: written[name] for name in sorted(written.keys() - set(unusable))}
            if (deleted := stored.keys() - after.keys()) or kept:
                await in_thread(_save_files, self.run_id, kept, deleted, idempotency_key)
        return _render_result(report, caps, list(kept), unusable, self.context.result_characters)

    def _load_script(self, arguments: Json) -> tuple[list[str], dict[str, bytes]]:
        """Return the command and the skill's files, if the script is allowed to run now."""
        from sotto_app.skills.skill_file import render_skill
        from sotto_app.tools.sandbox import SKILL_FOLDER

        version = self._find_version(arguments["skill"])
        script = normalize_path(arguments["script"]).removeprefix(f"{SKILL_FOLDER}/")
        if script not in version.scripts:
            scripts = format_paths(version.scripts)
            raise ToolError(f"{version.name} has no such script. Its scripts: {scripts}")
        given = arguments.get("args", [])
        if any("\0" in each for each in given) or sum(map(len, given)) > 30_000:
            raise ToolError("`args` is too long or has a NUL. Pass long text by `write_files`.")
        files = read_files(version.files) | {SKILL_FILE: render_skill(to_skill(version)).encode()}
        for path in version.scripts:
            if _get_interpreter(path) == "bash":  # It cannot read a file as Windows saves it.
                files[path] = files[path].removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
        return [_get_interpreter(script), f"{SKILL_FOLDER}/{script}", *given], files

    def _find_version(self, name: str) -> SkillVersion:
        fired = {skill.name: skill.version for skill in self.context.skills.fired}
        if name not in fired:
            raise ToolError(f"The skill must be one of: {', '.join(fired)}.")
        version = find_version(name, fired[name])
        if version is None or not version.scripts_enabled:
            raise ToolError(f"The scripts of {name} are not enabled. An administrator can do that.")
        return version


def _get_interpreter(script: str) -> str:
    return INTERPRETERS[script.rpartition(".")[2].lower()]


def _fill_scratch(
    files: Mapping[str, bytes], texts: Mapping[str, str], caps: "Caps"
) -> dict[str, bytes]:
    """Return the files with the texts that the model wrote, if all of them fit."""
    scratch = dict(files)
    scratch |= {normalize_path(name): text.encode(errors="replace") for name, text in texts.items()}
    if len(scratch) > caps.files or sum(map(len, scratch.values())) > caps.disk_bytes:
        raise ToolError(
            f"The script was not run. Its files are over {_describe_cap('disk', caps)}."
        )
    for name in scratch:
        if fault := check_path(name, scratch):
            raise ToolError(f"The file {make_printable(name)} cannot be written. {fault}")
    return scratch


def _describe_cap(name: str, caps: "Caps") -> str:
    disk = f"{format_size(caps.disk_bytes)} (SOTTO_SCRIPT_DISK_BYTES) or {caps.files:,} files"
    amounts = {
        "time": f"{caps.seconds:g} seconds (SOTTO_SCRIPT_SECONDS)",
        "memory": f"{format_size(caps.memory_bytes)} (SOTTO_SCRIPT_MEMORY_BYTES)",
        "disk": disk,
        "processes": f"{caps.processes}, counting threads",
        "output": format_size(caps.output_bytes),
    }
    return f"the {name} limit of {amounts[name]}"


def _render_result(
    report: "Report", caps: "Caps", files: list[str], unusable: list[str], room: int | None
) -> str:
    """Return the result as JSON, with the output cut so that the model is shown all the rest."""
    problems = []
    if report.exceeded:
        problems.append(f"The script passed {_describe_cap(report.exceeded, caps)}.")
    if report.files is None:
        problems.append("The files that it wrote in this call were not kept.")
    if unusable:
        problems.append(f"{make_printable(unusable[0])} was not kept: the name is not usable.")
    result: Json = {"exit_code": report.exit_code, "files": files[:MAX_LISTED_FILES]}
    if problems:
        result["error"] = " ".join(problems)
    length = caps.output_bytes
    while True:
        output = {
            "stdout": _shorten(report.stdout, length),
            "stderr": _shorten(report.stderr, length),
        }
        text = json.dumps(result | output, ensure_ascii=False)
        if not room or len(text) <= room or length < 200:
            return text
        length = length * 3 // 4


def _shorten(text: str, length: int) -> str:
    if len(text) <= length:
        return text
    half = length // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters are left out.]\n{text[-half:]}"


def _load_files(run_id: UUID, call_key: str) -> dict[str, bytes]:
    """Return a run's files. Raise ToolError if this very call stored some before a crash."""
    files, own = {}, []
    for row in RunFile.objects.filter(run=run_id):
        name, data = row.name, bytes(row.data)
        if row.sealed_file:
            name, encoded = json.loads(decrypt_secret(row.sealed_file))
            data = b64decode(encoded)
        files[name] = data
        if row.call_key == call_key:
            own.append(name)
    if own:
        raise ToolError(
            f"The script ran, but a crash lost its output. It wrote {format_paths(own)}."
        )
    return files


@transaction.atomic
def _save_files(
    run_id: UUID, written: Mapping[str, bytes], deleted: Collection[str], call_key: str
) -> None:
    """Store a call's changes, unless its run has ended or been erased meanwhile."""
    running = Run.objects.select_for_update().filter(pk=run_id, status=Run.Status.RUNNING)
    run = running.only("keeps_text").first()
    if run is None:
        raise ToolError("The run has ended, so the script's files were not kept.")

    def get_stored_name(name: str) -> str:
        if run.keeps_text:
            return name
        return sha256(run_id.bytes + name.encode()).hexdigest()

    run.files.filter(name__in=[get_stored_name(name) for name in (*written, *deleted)]).delete()
    rows = []
    for name, data in written.items():
        row = RunFile(run=run, name=get_stored_name(name), size=len(data), call_key=call_key)
        if run.keeps_text:
            row.data = data
        else:
            row.sealed_file = encrypt_secret(json.dumps([name, b64encode(data).decode()]))
        rows.append(row)
    RunFile.objects.bulk_create(rows, batch_size=20)
