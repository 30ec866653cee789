import asyncio
import json
import sys
import threading
from datetime import date

import pytest

from sotto_app.tools.python import PythonTool
from sotto_app.tools.running import run_tool
from sotto_app.tools.schemas import check_parameters


def book(day: date, idempotency_key: str, seats: int = 2):
    """Book a table."""
    return {"weekday": day.isoweekday(), "day": day, "seats": seats, "key": idempotency_key}


def test_the_spec_comes_from_the_signature_and_the_docstring():
    spec = PythonTool.from_function(book, retry_safe=True).spec
    check_parameters(spec.parameters)
    assert (spec.name, spec.description, spec.retry_safe) == ("book", "Book a table.", True)
    assert list(spec.parameters["properties"]) == ["day", "seats"]
    assert spec.parameters["required"] == ["day"]


def test_a_function_gets_its_declared_types_and_the_idempotency_key(run):
    result = run(PythonTool.from_function(book), {"day": "2030-01-01"})
    assert json.loads(result.text) == {
        "weekday": 2,
        "day": "2030-01-01",
        "seats": 2,
        "key": "key-1",
    }


def test_an_async_function_is_awaited(run):
    async def greet():
        return "hello"

    assert run(PythonTool.from_function(greet)).text == "hello"


def test_blocking_functions_run_side_by_side():
    barrier = threading.Barrier(40, timeout=5)
    tool = PythonTool.from_function(lambda: barrier.wait(), name="meet")

    async def meet():
        return await asyncio.gather(*(run_tool(tool, "{}", "key") for _ in range(40)))

    assert {int(result.text) for result in asyncio.run(meet())} == set(range(40))


def test_an_exception_reaches_the_model_without_url_credentials(run, caplog):
    def look_up():
        raise TimeoutError("no answer from postgres://app:hunter22@db/shop")

    error = json.loads(run(PythonTool.from_function(look_up)).text)["error"]
    assert error == "TimeoutError: no answer from postgres://[redacted]@db/shop"
    assert "hunter22" not in caplog.text


def test_a_function_cannot_end_the_process(run):
    assert run(PythonTool.from_function(lambda: sys.exit(1), name="leave")).failed


def test_cancelling_a_call_is_not_turned_into_a_result():
    async def wait():
        await asyncio.Event().wait()

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(run_tool(PythonTool.from_function(wait), "{}", "key"), 0.02))
