import threading

import pytest

from tests.support.upstream import Raw


@pytest.fixture
def tool(new_upstream):
    """A tool's server, which answers "found"."""
    server = new_upstream()
    server.will(Raw(b"found"))
    return server


@pytest.fixture
def hold():
    """Keeps a scripted reply waiting until it is set."""
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def short_lease(settings):
    settings.SOTTO_LEASE_SECONDS = 1
