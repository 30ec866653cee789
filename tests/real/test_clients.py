"""Real clients, each in its default configuration, through Sotto to a scripted model."""

import shutil
import subprocess
import sys

import pytest

from tests.support.environment import SHARED, clean_environment, free_port, missing
from tests.support.servers import Process

pytestmark = pytest.mark.shared

REAL = SHARED / "real"


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """Its first start installs the Python clients into the user's cache."""
    port, log = free_port(), tmp_path_factory.mktemp("scripted") / "log"
    server = Process([sys.executable, REAL / "upstream.py", str(port)], log)
    try:
        server.wait_for(f"http://127.0.0.1:{port}/v1/models", seconds=600)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.kill()


@pytest.mark.parametrize(
    ("program", "script", "checks"),
    [(sys.executable, "clients.py", 27), ("node", "clients.mjs", 17)],
    ids=["python", "javascript"],
)
def test_every_client_check_passes(scripted, new_client, configure, program, script, checks):
    configure(UPSTREAM_BASE_URL=scripted)
    client = new_client()
    command = [shutil.which(program) or missing(program), REAL / script]
    command += [f"{client.url}/v1", client.key, "scripted"]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=600, env=clean_environment()
    )
    assert done.stdout.endswith(f"{checks} passed, 0 failed\n"), done.stdout + done.stderr
