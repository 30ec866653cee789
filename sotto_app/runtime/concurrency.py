"""Run the loop's jobs side by side under asyncio, or run the loop with no asyncio at all."""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Iterator, Sequence
from contextlib import aclosing
from functools import cache
from typing import TypeVar

T = TypeVar("T")

_waiting = threading.local()


async def run_concurrently(jobs: Sequence[AsyncGenerator[T, None]]) -> AsyncGenerator[T, None]:
    """Yield each job's items as they come. A job waits while its last item has not been taken."""
    pending = {asyncio.ensure_future(anext(job)): job for job in jobs}
    try:
        while pending:
            done, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                job = pending[task]
                if not isinstance(task.exception(), StopAsyncIteration):
                    yield task.result()
                    pending[asyncio.ensure_future(anext(job))] = job
                del pending[task]
    finally:
        for task in pending:
            task.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
        for job in jobs:
            await job.aclose()


async def run_in_order(jobs: Sequence[AsyncGenerator[T, None]]) -> AsyncGenerator[T, None]:
    for job in jobs:
        async with aclosing(job):
            async for item in job:
                yield item


def iterate_without_event_loop(generator: AsyncGenerator[T, None]) -> Iterator[T]:
    """Iterate an async generator that never really waits, on the caller's own thread."""
    try:
        while True:
            yield _run_without_waiting(anext(generator))
    except StopAsyncIteration:
        return
    finally:
        _run_without_waiting(generator.aclose())


def _run_without_waiting(awaitable: Awaitable[T]) -> T:
    try:
        next(awaitable.__await__())
    except StopIteration as finished:
        result: T = finished.value
        return result
    raise RuntimeError("This needs an event loop.")


def run_blocking(awaitable: Awaitable[T]) -> T:
    """Wait for async work from synchronous code, even code that runs inside an event loop."""

    async def work() -> T:
        return await awaitable

    loop = _get_background_loop(os.getpid(), getattr(_waiting, "depth", 0))
    return asyncio.run_coroutine_threadsafe(work(), loop).result()


@cache
def _get_background_loop(process: int, depth: int) -> asyncio.AbstractEventLoop:
    """Return a lasting loop, since an async client's connections belong to their loop.

    A forked process has lost its thread, and work that itself waits would block it. Each of those
    gets another.
    """
    loop = asyncio.new_event_loop()
    loop.call_soon(setattr, _waiting, "depth", depth + 1)
    threading.Thread(target=loop.run_forever, name="sotto-async", daemon=True).start()
    return loop
