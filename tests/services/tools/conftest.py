import pytest

from tests.support.tools import add_tool
from tests.support.upstream import Raw


@pytest.fixture
def service(sotto, new_upstream):
    """The server behind the HTTP tool `look`, which echoes its arguments."""
    service = new_upstream()
    service.script = Raw
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    add_tool(sotto, service, description="Look outside.", parameters=schema)
    return service
