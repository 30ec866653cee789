import asyncio
import subprocess
import sys

from sotto_app.runtime.concurrency import wait_for
from tests.support.environment import ROOT

FORKS = """
import asyncio, os, signal
from sotto_app.runtime.concurrency import wait_for

wait_for(asyncio.sleep(0))
if os.fork() == 0:
    signal.alarm(20)
    print(wait_for(asyncio.sleep(0, "child")))
"""


def test_work_that_is_waited_for_may_itself_wait():
    async def outer():
        return wait_for(asyncio.sleep(0, "inner"))

    assert wait_for(outer()) == "inner"


def test_waiting_works_in_a_forked_process():
    assert subprocess.check_output([sys.executable, "-c", FORKS], cwd=ROOT, text=True) == "child\n"
