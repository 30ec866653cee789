"""A newcomer who follows one request should not have to open many files."""

import os
import signal
import sys

from tests.support.environment import ROOT, eventually

MAX_FILES = 50

# After SIGUSR1, the server logs each of Sotto's files in which any thread runs a function.
# Its periodic timers, which run with or without a request, work once and then sleep.
WITH_TRACING = """
import django, runpy, signal, sys, threading
sys.path.insert(0, {root!r})
seen = None

def start(*_):
    global seen
    seen = set()
    open({log!r}, "w").close()

def trace(frame, event, argument):
    name = frame.f_code.co_filename
    if seen is not None and name not in seen:
        seen.add(name)
        if name.startswith({root!r} + "/sotto_"):
            with open({log!r}, "a") as log:
                print(name, file=log)

def set_up(set_up=django.setup, **options):
    set_up(**options)
    from sotto_app.services.platform.process import PeriodicTimer
    create = PeriodicTimer.__init__
    PeriodicTimer.__init__ = lambda self, subject, work, pause: create(self, subject, work, 3600)

django.setup = set_up
signal.signal(signal.SIGUSR1, start)
threading.settrace(trace)
sys.settrace(trace)
runpy.run_path({root!r} + "/manage.py", run_name="__main__")
"""


def test_a_streamed_chat_with_a_skill_runs_few_files(site, upstream, tmp_path):
    log = tmp_path / "files.log"
    site.command = [sys.executable, "-c", WITH_TRACING.format(root=str(ROOT), log=str(log))]
    server = site.serve("--no-worker", UPSTREAM_BASE_URL=upstream.url)
    server.client.chat("Review this code for bugs: print(1)", stream=True)  # fills the caches
    os.kill(server.popen.pid, signal.SIGUSR1)
    eventually(log.exists)

    server.client.chat("Please review this pull request for bugs: x = 1", stream=True)

    assert "## Skill:" in str(upstream.bodies[-1])
    files = sorted(set(log.read_text().replace(f"{ROOT}/", "").split()))
    assert "sotto_app/core/decide.py" in files
    assert len(files) <= MAX_FILES, "\n".join(files)
