import os
import socket
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"

_PRODUCT = (
    "ALLOWED_HOSTS",
    "OTEL_",
    "SOTTO_",
    "UPSTREAM_",
    "STIGMEM_",
    "SKILLS_",
    "DATABASE_URL",
    "REDIS_URL",
    "SECRET_KEY",
)
_OFFLINE = {"PYTHON_DOTENV_DISABLED": "1", "SOTTO_EMBEDDING_MODEL": "off"}


def clean_environment(**variables):
    """Return this process's environment without Sotto's settings, plus `variables`."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(_PRODUCT)}
    return kept | _OFFLINE | {k: str(v) for k, v in variables.items()}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(check, seconds=15):
    """Poll `check`, and return its first truthy result."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return result


def missing(what):
    """Skip the test for a missing program, or fail it in CI."""
    if os.environ.get("CI") == "true":
        pytest.fail(f"{what} is missing")
    pytest.skip(f"{what} is missing")
