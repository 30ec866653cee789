"""Optional parts cost no memory or start-up time until they are used."""

import re
from collections import Counter

from tests.support.client import user
from tests.support.environment import eventually

MESSAGES_DIALECT = {f"sotto_app.core.dialects.{side}.messages" for side in ("client", "upstream")}
OPTIONAL = {
    *MESSAGES_DIALECT,
    *("mcp", "sotto_app.tools.mcp", "authlib", "opentelemetry", "genai_prices"),
    *("pypdf", "docx", "pptx", "openpyxl", "reportlab", "PIL", "phonenumbers", "rapidfuzz"),
    *("psycopg", "redis", "limits", "cryptography", "requests", "numpy"),
}


def count_imports(server):
    """Return, by module, how many processes of a server with PYTHONVERBOSE have loaded it."""
    return Counter(re.findall(r"import '([\w.]+)' #", server.output))


def test_a_server_and_its_worker_load_no_optional_part_until_it_is_used(site, upstream):
    server = site.serve(UPSTREAM_BASE_URL=upstream.url, PYTHONVERBOSE=1)
    assert server.client.chat("Review this code for bugs: x = 1", stream=True).status == 200
    assert server.client.get("/api/runs/").is_success
    assert server.client.get("/admin/login/").is_success
    eventually(lambda: count_imports(server)["sotto_app.tasks"], 60)

    loaded = count_imports(server)
    assert loaded.keys() & OPTIONAL == set()
    needed_by_one_process = ("celery", "kombu", "aiohttp", "openai", "rest_framework")
    assert [name for name in needed_by_one_process if loaded[name] > 1] == []

    asked = {"model": "scripted", "max_tokens": 100, "messages": [user("Hello")]}
    assert server.client.post("/v1/messages", json=asked).is_success
    assert count_imports(server).keys() >= MESSAGES_DIALECT
