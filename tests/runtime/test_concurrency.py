import asyncio
import subprocess
import sys

from sotto_app.runtime.concurrency import run_blocking
from tests.support.environment import ROOT

FORKS = """
import asyncio, os, signal
from sotto_app.runtime.concurrency import run_blocking

run_blocking(asyncio.sleep(0))
if os.fork() == 0:
    signal.alarm(20)
    print(run_blocking(asyncio.sleep(0, "child")))
"""


def test_work_that_is_waited_for_may_itself_wait():
    async def outer():
        return run_blocking(asyncio.sleep(0, "inner"))

    assert run_blocking(outer()) == "inner"


def test_waiting_works_in_a_forked_process():
    assert subprocess.check_output([sys.executable, "-c", FORKS], cwd=ROOT, text=True) == "child\n"
