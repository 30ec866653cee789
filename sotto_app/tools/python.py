"""A tool that is a Python function."""

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sotto_app.core.messages import Json
from sotto_app.core.plan import ToolSpec
from sotto_app.tools.tool import MAX_RESULT_BYTES, TIMEOUT_SECONDS

KEY_PARAMETER = "idempotency_key"


@dataclass(frozen=True, slots=True)
class PythonTool:
    """Calls `function(**arguments)`, adding `idempotency_key` if it has such a parameter.

    A string that it returns is the result; anything else is sent as JSON.
    """

    spec: ToolSpec
    function: Callable[..., Any]
    timeout: float = TIMEOUT_SECONDS
    max_bytes: int = MAX_RESULT_BYTES
    secrets: tuple[str, ...] = ()

    @classmethod
    def from_function(cls, function: Callable[..., Any], **spec_fields: Any) -> "PythonTool":
        """Build a tool from a function's name, docstring and signature, or from `spec_fields`.

        Arguments reach the function as the types it declares, such as a date or a dataclass.
        """
        from pydantic import validate_call

        description = inspect.getdoc(function) or ""
        spec = ToolSpec(function.__name__, description, _build_parameter_schema(function))
        return cls(replace(spec, **spec_fields), validate_call(function))

    async def call(self, arguments: Json, idempotency_key: str) -> str:
        if KEY_PARAMETER in inspect.signature(self.function).parameters:
            arguments = arguments | {KEY_PARAMETER: idempotency_key}
        call = partial(self.function, **arguments)
        if inspect.iscoroutinefunction(self.function):
            result = call()
        else:
            result = await _run_in_own_thread(call)
        if inspect.isawaitable(result):
            result = await result
        if isinstance(result, str):
            return result
        return _dump_json(result)


def _dump_json(result: Any) -> str:
    from pydantic_core import to_json

    return to_json(result, fallback=str).decode()


def _build_parameter_schema(function: Any) -> Json:
    """Return the JSON Schema of a function's parameters, without the idempotency key."""
    from pydantic import TypeAdapter

    schema = TypeAdapter(function).json_schema()
    if schema.get("type") != "object":
        raise ValueError(f"{function.__name__} must take all of its arguments by name.")
    schema["properties"].pop(KEY_PARAMETER, None)
    schema["required"] = [name for name in schema.get("required", ()) if name != KEY_PARAMETER]
    return schema


async def _run_in_own_thread(call: Callable[[], Any]) -> Any:
    # A thread cannot be stopped. In the loop's shared pool, hung tools would block DNS lookups.
    executor = ThreadPoolExecutor(1, thread_name_prefix="sotto-tool")
    try:
        return await asyncio.get_running_loop().run_in_executor(executor, call)
    finally:
        executor.shutdown(wait=False)
