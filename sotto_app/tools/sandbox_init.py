"""The sandbox's first process. It fills the scratch folder, runs the script and enforces the caps.

It reads a job from stdin and writes a report to stdout, both as JSON. As process 1 it takes no
signal from the script. It is run by path, and imports only the standard library.
"""

import ctypes
import json
import os
import re
import resource
import select
import signal
import stat
import subprocess
import sys
import time
from base64 import b64decode, b64encode
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

POLL_SECONDS = 0.02
WRITABLE = ("/work", "/tmp", "/dev/shm")
_PR_SET_DUMPABLE = 4

# What a program prints when the kernel refuses it, which can happen between two polls.
_REFUSALS = {
    "memory": rb"MemoryError|[Cc]annot allocate|memory exhausted",
    "processes": rb"Resource temporarily unavailable|can't start new thread",
    "disk": rb"No space left on device|File too large",
}


def main() -> None:
    if os.getpid() != 1:  # Anywhere else, `run` would kill all of the user's processes.
        sys.exit("This runs only as the first process of a sandbox.")
    Path("/proc/self/oom_score_adj").write_text("1000")  # If memory runs out, the server survives.
    # The script has the same user, and could otherwise trace this process or write its report.
    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
        sys.exit("The sandbox's first process cannot be protected.")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    job = json.load(sys.stdin)
    for name, content in job.pop("files").items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(b64decode(content))
    report = run(job["command"], job["caps"])
    report["files"] = collect_files(job["caps"])
    if report["files"] is None:
        report["exceeded"] = report["exceeded"] or "disk"
    json.dump(report, sys.stdout)


def run(command: list[str], caps: dict[str, Any]) -> dict[str, Any]:
    (out, out_end), (err, err_end) = os.pipe(), os.pipe()
    script = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=out_end,
        stderr=err_end,
        preexec_fn=partial(set_limits, caps),
    )
    output = {out: b"", err: b""}
    deadline, status, exceeded = time.monotonic() + caps["seconds"], None, ""
    ended = os.pidfd_open(script.pid)
    while status is None and not exceeded:
        select.select([*output, ended], [], [], POLL_SECONDS)
        status = reap(script.pid, os.WNOHANG)
        exceeded = read_output(output, caps["output_bytes"]) or find_exceeded_cap(caps, deadline)
    with suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)  # From process 1 of a namespace, this reaches only the sandbox.
    killed = reap(script.pid, 0)
    if status and not exceeded:
        tail = output[err][-500:]
        exceeded = next((cap for cap, text in _REFUSALS.items() if re.search(text, tail)), "")
    return {
        "exit_code": killed if status is None else status,
        "stdout": output[out].decode(errors="replace"),
        "stderr": output[err].decode(errors="replace"),
        "exceeded": exceeded,
    }


def set_limits(caps: dict[str, Any]) -> None:
    """Set the kernel's limits above the caps, so that a poll can see which cap was passed."""
    limits = {
        resource.RLIMIT_AS: 2 * caps["memory_bytes"],
        resource.RLIMIT_NPROC: caps["processes"] + 4,
        resource.RLIMIT_NOFILE: 256,
        resource.RLIMIT_CORE: 0,
    }
    for name, value in limits.items():
        resource.setrlimit(name, (value, value))
    os.nice(3)


def reap(script: int, options: int) -> int | None:
    """Collect the processes that have ended. Return the script's exit code if it is among them."""
    code = None
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, options))[0]:
            if ended[0] == script:
                code = os.waitstatus_to_exitcode(ended[1])
    if code and code < 0:
        return 128 - code  # A shell reports a signal in this way.
    return code


def read_output(output: dict[int, bytes], limit: int) -> str:
    """Add what is waiting in the pipes. Return "output" if there is more than the limit."""
    while ready := select.select(list(output), [], [], 0)[0]:
        room = limit - sum(map(len, output.values()))
        data = os.read(ready[0], room + 1)
        output[ready[0]] += data[:room]
        if len(data) > room:
            return "output"
    return ""


def find_exceeded_cap(caps: dict[str, Any], deadline: float) -> str:
    if time.monotonic() > deadline:
        return "time"
    threads = memory = 0
    for process in Path("/proc").glob("[0-9]*"):
        if process.name != "1":
            with suppress(OSError):  # It has just ended.
                sizes = [int((t / "statm").read_text().split()[1]) for t in process.glob("task/*")]
                threads += len(sizes)
                memory += max(sizes, default=0) * resource.getpagesize()
    if threads > caps["processes"]:
        return "processes"
    if memory > caps["memory_bytes"]:
        return "memory"
    return "disk" if any(is_full(folder, caps) for folder in WRITABLE) else ""


def is_full(folder: str, caps: dict[str, Any]) -> bool:
    usage = os.statvfs(folder)
    return not usage.f_bavail or usage.f_files - usage.f_ffree - 1 > caps["files"]


def collect_files(caps: dict[str, Any]) -> dict[str, str] | None:
    """Return the scratch folder's regular files, or None if they are over the cap."""
    if is_full("/work", caps):
        return None
    files, room = {}, caps["disk_bytes"]
    for folder, _, names in os.walk("/work"):
        for path in (Path(folder, name) for name in names):
            with suppress(OSError):  # The script made it unreadable.
                if stat.S_ISREG((details := path.lstat()).st_mode):
                    room -= details.st_size  # A sparse file takes more here than in the folder.
                    if room < 0:
                        return None
                    files[str(path.relative_to("/work"))] = b64encode(path.read_bytes()).decode()
    return files


if __name__ == "__main__":
    main()
