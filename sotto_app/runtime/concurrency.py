"""Running a loop's jobs side by side under asyncio, and running the loop with no asyncio at all."""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Iterator, Sequence
from contextlib import aclosing
from functools import cache
from typing import TypeVar

T = TypeVar("T")

_waiting = threading.local()


async def side_by_side(jobs: Sequence[AsyncGenerator[T, None]]) -> AsyncGenerator[T, None]:
    """Each job's items as they come. A job waits while its last item has not been taken."""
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


async def one_by_one(jobs: Sequence[AsyncGenerator[T, None]]) -> AsyncGenerator[T, None]:
    for job in jobs:
        async with aclosing(job):
            async for item in job:
                yield item


def without_event_loop(generator: AsyncGenerator[T, None]) -> Iterator[T]:
    """Iterate an async generator that never really waits, on the caller's own thread."""
    try:
        while True:
            yield _at_once(anext(generator))
    except StopAsyncIteration:
        return
    finally:
        _at_once(generator.aclose())


def _at_once(awaitable: Awaitable[T]) -> T:
    try:
        next(awaitable.__await__())
    except StopIteration as finished:
        result: T = finished.value
        return result
    raise RuntimeError("This needs an event loop.")


def wait_for(awaitable: Awaitable[T]) -> T:
    """Wait for async work from synchronous code, even code that runs inside an event loop."""

    async def work() -> T:
        return await awaitable

    loop = _background_loop(os.getpid(), getattr(_waiting, "depth", 0))
    return asyncio.run_coroutine_threadsafe(work(), loop).result()


@cache
def _background_loop(process: int, depth: int) -> asyncio.AbstractEventLoop:
    """A lasting loop, since an async client's connections belong to their loop.

    A forked process has lost its thread, and work that itself waits would block it. Each of those
    gets another.
    """
    loop = asyncio.new_event_loop()
    loop.call_soon(setattr, _waiting, "depth", depth + 1)
    threading.Thread(target=loop.run_forever, name="sotto-async", daemon=True).start()
    return loop
