import re
import sys

from tests.support.environment import ROOT
from tests.support.upstream import refuse

WITH_ONE_REGISTRY_ENTRY = f"""
import runpy, sys
sys.path.insert(0, {str(ROOT)!r})
from sotto_app.core.dialects.client.registry import CLIENT_DIALECTS
from tests.api.v1.toy_dialect import ToyDialect

CLIENT_DIALECTS["toy"] = ToyDialect()
runpy.run_path({str(ROOT / "manage.py")!r}, run_name="__main__")
"""


def test_a_dialect_is_one_module_and_one_registry_entry(site, upstream):
    site.command = [sys.executable, "-c", WITH_ONE_REGISTRY_ENTRY]
    client = site.serve("--no-worker", UPSTREAM_BASE_URL=upstream.url).client
    body = {"model": "scripted", "ask": "What is two and two?"}

    whole = client.post("/v1/toy", json=body, headers={"X-Effort": "low"})
    assert whole.json() == {"reply": "The answer is four."}
    run = client.get(f"/api/runs/{whole.headers['X-Sotto-Run-Id']}/").json()
    assert (run["origin"], run["status"]) == ("toy", "completed")

    streamed = client.post("/v1/toy", json=body | {"stream": True})
    assert "".join(re.findall("data: (.*)", streamed.text)) == "The answer is four."

    invalid = client.post("/v1/toy", json={"model": "scripted"})
    assert (invalid.status_code, invalid.json()) == (400, {"sorry": "'ask' is required."})
    keyless = client.post("/v1/toy", json=body, headers={"Authorization": ""})
    assert (keyless.status_code, list(keyless.json())) == (401, ["sorry"])

    upstream.will(refuse("No such model.", 404))
    failed = client.post("/v1/toy", json=body | {"stream": True})
    assert (failed.status_code, failed.json()) == (404, {"sorry": "No such model."})
