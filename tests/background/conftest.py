import pytest

from tests.support.upstream import Raw


@pytest.fixture
def tool(new_upstream):
    """A tool's server, which answers "found"."""
    server = new_upstream()
    server.will(Raw(b"found"))
    return server
