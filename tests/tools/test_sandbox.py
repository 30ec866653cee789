"""Each wall and each cap, against files, variables, processes and servers that the test made."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

import psutil
import pytest

from sotto_app.tools.sandbox import Caps, Sandbox
from sotto_app.tools.tool import ToolError
from tests.support.environment import eventually
from tests.support.scripts import require_sandbox

CAPS = Caps(20, memory_bytes=64 * 2**20, disk_bytes=2**20, processes=8, files=50, output_bytes=9000)
HOLD_30_MB = 'x = b"x" * 30_000_000; import time; time.sleep(9)'


@pytest.fixture(autouse=True)
def sandbox():
    require_sandbox()


def shell(code, packages=(), hidden=(), **caps):
    sandbox = Sandbox(replace(CAPS, **caps), packages, hidden)
    return sandbox.run(["bash", "/skill/run.sh"], {"run.sh": code.encode()}, {"given": b"in"})


def python(code, **options):
    return shell(f"exec python3 - <<'END'\n{code}\nEND", **options)


def find_processes(marker):
    return [p for p in psutil.process_iter(["cmdline"]) if marker in (p.info["cmdline"] or ())]


def test_a_script_gives_its_exit_code_output_and_files():
    report = shell("cat given; echo bad >&2; mkdir d; echo out > d/made; exit 3")
    assert (report.exit_code, report.stdout, report.stderr) == (3, "in", "bad\n")
    assert (report.files, report.exceeded) == ({"given": b"in", "d/made": b"out\n"}, "")


def test_a_server_on_loopback_is_out_of_reach():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        socket.create_connection(address).close()
        report = python(
            f"import socket\nprint(socket.if_nameindex())\nsocket.create_connection({address})"
        )
    assert "ConnectionRefusedError" in report.stderr and "'lo'" in report.stdout
    assert "eth" not in report.stdout


def test_the_hosts_files_variables_and_processes_are_out_of_sight(tmp_path, monkeypatch):
    marker = uuid4().hex
    (tmp_path / "note").write_text(marker)
    monkeypatch.setenv("MADE_BY_THE_TEST", marker)
    with subprocess.Popen([marker, "60"], executable="sleep") as neighbour:
        report = shell(f"cat {tmp_path}/note; env; cat /proc/*/environ /proc/*/cmdline")
        assert find_processes(marker)
        neighbour.kill()
    assert "HOME=/tmp" in report.stdout and "note: No such file" in report.stderr
    assert marker not in report.stdout


def test_a_hidden_folder_is_empty_even_inside_a_mounted_one():
    folder = Path(sys.base_prefix, "lib").resolve() / f"python3.{sys.version_info.minor}/wsgiref"
    assert "util.py" in shell(f"ls {folder}").stdout
    assert shell(f"ls {folder}", hidden=[folder]).stdout == ""


def test_the_skills_files_are_read_only():
    report = shell("rm -f /skill/run.sh; touch /skill/new /new")
    assert report.stderr.count("Read-only file system") == 3


def test_only_the_listed_packages_can_be_imported():
    assert "No module named 'yarl'" in python("import yarl").stderr
    assert python("import yarl", packages=["yarl"]).exit_code == 0
    with pytest.raises(ToolError, match="no-such-package is missing"):
        python("", packages=["no-such-package"])


def test_links_and_special_files_do_not_come_out(tmp_path):
    (tmp_path / "note").write_text("host")
    report = shell(f"ln -s {tmp_path}/note a; ln -s {tmp_path} b; ln -s /skill c; mkfifo d")
    assert (report.exit_code, report.files) == (0, {"given": b"in"})


def test_a_script_cannot_stop_its_supervisor_or_write_its_report():
    report = shell("kill -KILL $PPID; kill -INT $PPID; echo x > /proc/$PPID/fd/1; echo $PPID")
    assert report.stdout == "1\n" and "Permission denied" in report.stderr


def test_memory_that_no_process_is_charged_for_is_refused():
    assert "not implemented" in python("import os\nos.memfd_create('x')").stderr


@pytest.mark.parametrize(
    ("cap", "code"),
    [
        ("memory", "python3 -c 'bytearray(200 * 2**20)'"),
        ("memory", f"for i in 1 2 3; do python3 -c '{HOLD_30_MB}' & done; wait"),
        ("processes", "for i in {1..20}; do sleep 9 & done; wait"),
        ("output", "seq 100000"),
        ("disk", "head -c 2000000 /dev/zero > large"),
        ("disk", "head -c 2000000 /dev/zero > /tmp/large"),
        ("disk", "truncate -s 2000000 sparse"),
        ("disk", "touch {1..60}"),
    ],
)  # fmt: skip
def test_the_report_names_the_cap_that_was_passed(cap, code):
    report = shell(code)
    assert report.exceeded == cap
    assert len(report.stdout) <= CAPS.output_bytes


def test_a_script_is_never_root_so_the_kernels_limit_on_processes_applies():
    report = python("import os, resource as r\nprint(r.getrlimit(r.RLIMIT_NPROC), os.getuid() > 0)")
    assert report.stdout == "(12, 12) True\n"


def test_a_slow_script_is_ended_with_its_children_and_keeps_its_files():
    marker = uuid4().hex
    report = shell(f"echo so far | tee made; (exec -a {marker} sleep 30) & wait", seconds=1)
    assert (report.exceeded, report.exit_code, report.stdout) == ("time", 137, "so far\n")
    assert "made" in report.files and not find_processes(marker)


def test_two_sandboxes_do_not_see_each_other_and_stopping_one_ends_it():
    marker, first = uuid4().hex, Sandbox(CAPS, (), ())
    code = f"touch /work/{marker} /tmp/{marker} /dev/shm/{marker}; exec -a {marker} sleep 30"
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(first.run, ["bash", "-c", code], {marker: b""}, {})
        eventually(lambda: find_processes(marker))
        second = shell("ls /work /tmp /dev/shm /skill; cat /proc/*/cmdline")
        first.stop()
    assert "given" in second.stdout and marker not in second.stdout
    assert running.result().files is None
    eventually(lambda: not find_processes(marker), 5)
