"""Running a command in a sandbox. Only this module knows that the sandbox is bubblewrap.

Files go in and out through pipes, and the scratch folder exists only in the sandbox's memory. So no
path or link that a script makes is ever resolved on the host.
"""

import json
import os
import platform
import re
import shutil
import signal
import stat
import struct
import subprocess
import sys
import sysconfig
import tempfile
import threading
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from sotto_app.tools.tool import ToolError

SKILL_FOLDER = "/skill"
GRACE_SECONDS = 10  # Beyond a script's own time, for the sandbox to start and to report.
NOBODY = 65534

_INIT, _PACKAGES = "/opt/init.py", "/opt/packages"
_PYTHON = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
_SYSTEM = (
    *("/usr/bin", "/usr/lib", "/usr/lib64", "/usr/libexec", "/usr/share", "/bin", "/lib", "/lib64"),
    *("/etc/alternatives", "/etc/fonts", "/etc/ld.so.cache"),
)
_ENVIRONMENT = {
    "PATH": "/opt/bin:/usr/bin:/bin",
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    "PYTHONPATH": f"{_PACKAGES}:{SKILL_FOLDER}",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONUNBUFFERED": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
# By machine: its audit code, then the numbers of memfd_create, shmget, semget and msgget, whose
# memory no process is charged for, and of add_key, request_key and keyctl, which reach the
# server's keyring.
_REFUSED_CALLS = {
    "x86_64": (0xC000003E, (319, 29, 64, 68, 248, 249, 250)),
    "aarch64": (0xC00000B7, (279, 194, 190, 186, 217, 218, 219)),
}


@dataclass(frozen=True, slots=True)
class Caps:
    seconds: float
    memory_bytes: int
    disk_bytes: int
    processes: int = 32  # Threads count too.
    files: int = 1000
    output_bytes: int = 128 * 1024


@dataclass(frozen=True, slots=True)
class Report:
    exit_code: int
    stdout: str
    stderr: str
    exceeded: str  # "time", "memory", "processes", "output", "disk" or ""
    files: dict[str, bytes] | None  # The scratch folder at the end, or None if it is lost.


class Sandbox:
    """Runs one command. `hidden` folders stay out of sight even if they are inside `/usr`."""

    def __init__(self, caps: Caps, packages: Sequence[str], hidden: Sequence[Path]) -> None:
        self._caps, self._packages, self._hidden = caps, tuple(packages), hidden
        self._process: subprocess.Popen[bytes] | None = None
        self._is_stopped = False

    def run(
        self, command: Sequence[str], skill: Mapping[str, bytes], scratch: Mapping[str, bytes]
    ) -> Report:
        """Block until the command ends or passes a cap. Raise ToolError if the sandbox fails."""
        files = {name: b64encode(data).decode() for name, data in scratch.items()}
        job = json.dumps({"command": command, "caps": asdict(self._caps), "files": files})
        with tempfile.TemporaryDirectory(prefix="sotto-script-") as folder:
            _write_skill(Path(folder), skill)
            output, errors = self._communicate(folder, job.encode())
        if self._is_stopped:
            return Report(128 + signal.SIGKILL, "", "", "time", None)
        try:
            report = json.loads(output)
        except ValueError:
            reason = errors.decode(errors="replace").strip().rpartition("\n")[2][:300]
            raise ToolError(f"The sandbox failed. {reason}".strip()) from None
        if report["files"] is not None:
            report["files"] = {name: b64decode(data) for name, data in report["files"].items()}
        return Report(**report)

    def stop(self) -> None:
        """End the command and all that it started. Any thread may call this."""
        self._is_stopped = True
        if self._process and self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _communicate(self, skill_folder: str, job: bytes) -> tuple[bytes, bytes]:
        with tempfile.TemporaryFile(buffering=0) as rules:
            rules.write(_compile_seccomp_filter())
            rules.seek(0)
            self._process = subprocess.Popen(
                self._build_command(skill_folder, rules.fileno()),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=_ENVIRONMENT,  # bubblewrap's --clearenv would leave ours in /proc.
                cwd="/",
                pass_fds=[rules.fileno()],
                start_new_session=True,
            )
        timer = threading.Timer(self._caps.seconds + GRACE_SECONDS, self.stop)
        timer.start()
        try:
            if self._is_stopped:
                self.stop()
            return self._process.communicate(job)
        finally:
            timer.cancel()

    def _build_command(self, skill_folder: str, rules: int) -> list[str]:
        bwrap = _find_program("bwrap", "bubblewrap")
        mounts = _list_mounts(self._packages) | {SKILL_FOLDER: skill_folder}
        command = []
        if os.geteuid() == 0:  # The kernel does not limit root's processes.
            if not all(map(_is_reachable_by_all, mounts.values())):
                # Such as a Python under /root: an outer sandbox puts it within nobody's reach.
                command = [bwrap, "--die-with-parent", "--cap-add", "ALL", *_bind(mounts)]
                command += ["--dev", "/dev", "--bind", "/proc", "/proc", "--dir", "/tmp"]
                command += ["--ro-bind", bwrap, "/opt/bwrap"]
                bwrap, mounts = "/opt/bwrap", {inside: inside for inside in mounts}
            command += [_find_program("setpriv", "util-linux"), "--clear-groups"]
            command += [f"--reuid={NOBODY}", f"--regid={NOBODY}"]
        command += [bwrap, "--unshare-all", "--unshare-user", "--disable-userns", "--as-pid-1"]
        command += ["--die-with-parent", "--new-session", "--cap-drop", "ALL"]
        command += ["--seccomp", str(rules), "--hostname", "sandbox", *_bind(mounts)]
        for folder in self._list_covered(mounts):
            command += ["--tmpfs", folder, "--remount-ro", folder]
        for name in ("python", "python3"):
            command += ["--symlink", str(_PYTHON), f"/opt/bin/{name}"]
        command += ["--proc", "/proc", "--dev", "/dev"]
        for folder in ("/work", "/tmp", "/dev/shm"):
            command += ["--size", str(self._caps.disk_bytes), "--tmpfs", folder]
        command += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/work"]
        return [*command, str(_PYTHON), "-I", "-S", _INIT]

    def _list_covered(self, mounts: Mapping[str, str]) -> Iterator[str]:
        """Yield the server's own folders that a mount would show, under each name they have."""
        base = sysconfig.get_path("purelib", vars={"base": sys.base_prefix})
        installed = [Path(base), Path(sysconfig.get_path("purelib"))]
        own = {folder.resolve() for folder in (*self._hidden, *installed)}
        for inside in mounts:
            source = Path(inside).resolve()
            for folder in own:
                is_outermost = not any(source in o.parents for o in own & set(folder.parents))
                if source in folder.parents and folder.is_dir() and is_outermost:
                    yield str(inside / folder.relative_to(source))


def _find_program(name: str, package: str) -> str:
    if path := shutil.which(name):
        return path
    raise ToolError(f"There is no program '{name}'. On Linux, install the package {package}.")


def _write_skill(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    for path in folder.rglob("*"):
        path.chmod(0o755)
    if os.geteuid() == 0:
        os.chown(folder, NOBODY, NOBODY)


def _bind(mounts: Mapping[str, str]) -> list[str]:
    words = []
    for inside, source in mounts.items():
        # bubblewrap would give the folders that it makes on the way a mode that shuts others out.
        words += ["--dir", str(Path(inside).parent), "--ro-bind", source, inside]
    return words


def _is_reachable_by_all(path: str) -> bool:
    return all(folder.stat().st_mode & stat.S_IXOTH for folder in Path(path).resolve().parents)


@cache
def _list_mounts(packages: tuple[str, ...]) -> dict[str, str]:
    """Return the source of each read-only path in the sandbox."""
    paths = [*_SYSTEM, str(Path(sys.base_prefix, "lib").resolve()), str(_PYTHON)]
    mounts = {path: path for path in paths if Path(path).exists()}
    mounts[_INIT] = str(Path(__file__).with_name("sandbox_init.py"))
    for package in _find_packages(packages):
        for name in {file.parts[0] for file in package.files or ()} - {"..", "__pycache__"}:
            mounts[f"{_PACKAGES}/{name}"] = str(package.locate_file(name))
    return mounts


def _find_packages(names: Sequence[str]) -> list[metadata.Distribution]:
    """Return the installed packages of these names, and the packages that they require."""
    found: dict[str, metadata.Distribution] = {}
    waiting = list(names)
    while waiting:
        name = waiting.pop()
        try:
            package = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            if name in names:
                message = f"The package {name} is missing. Install it beside Sotto, with pip."
                raise ToolError(message) from None
            continue  # Only another platform or Python version requires it.
        if package.name not in found:
            found[package.name] = package
            required = [each for each in package.requires or () if "extra ==" not in each]
            waiting += [re.split(r"[^\w.-]", each)[0] for each in required]
    return list(found.values())


def _compile_seccomp_filter() -> bytes:
    """Return a BPF program that fails the refused calls, and any call of another architecture."""
    if sys.platform != "linux" or platform.machine() not in _REFUSED_CALLS:
        raise ToolError("The sandbox, bubblewrap, needs Linux on x86-64 or ARM64.")
    architecture, calls = _REFUSED_CALLS[platform.machine()]
    load, if_equal, if_at_least, finish = 0x20, 0x15, 0x35, 0x06
    allow, fail_with_enosys, first_x32_call = 0x7FFF0000, 0x00050026, 0x40000000
    program = [
        (load, 0, 0, 4),
        (if_equal, 0, len(calls) + 3, architecture),
        (load, 0, 0, 0),
        (if_at_least, len(calls) + 1, 0, first_x32_call),
        *((if_equal, len(calls) - at, 0, call) for at, call in enumerate(calls)),
        (finish, 0, 0, allow),
        (finish, 0, 0, fail_with_enosys),
    ]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
