import os

import pytest

from tests.support.environment import SHARED, free_port
from tests.support.servers import Process


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    """The base URL of SmolLM2 on llama.cpp, named "smol". TEST_MODEL_URL names a running one."""
    if url := os.environ.get("TEST_MODEL_URL"):
        yield url
        return
    port, log = free_port(), tmp_path_factory.mktemp("smol") / "log"
    server = Process([SHARED / "real" / "model-server", str(port)], log)
    try:
        server.wait_for(f"http://127.0.0.1:{port}/health", seconds=600)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.kill()
