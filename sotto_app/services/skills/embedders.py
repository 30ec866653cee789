"""The embedding model that `SOTTO_EMBEDDING_MODEL` names."""

import asyncio
import atexit
import threading
from collections.abc import Sequence
from functools import cache

from sotto_app.core.errors import SottoError
from sotto_app.services import database
from sotto_app.services.gateway import upstreams
from sotto_app.services.gateway.keys import Caller
from sotto_app.services.gateway.routing import catalog
from sotto_app.skills.matching import Embedder, LocalEmbedder, ModelUnavailable

OFF = "off"
UPSTREAM = "upstream:"

_SECONDS_FOR_A_MESSAGE, _SECONDS_FOR_EACH_TEXT = 5, 1


def load_embedder(setting: str, *, download: bool) -> Embedder:
    """Raises ModelUnavailable."""
    if setting.startswith(UPSTREAM):
        return UpstreamEmbedder(setting.removeprefix(UPSTREAM).strip())
    return LocalEmbedder(setting, download=download)


class UpstreamEmbedder:
    """A model that Sotto serves, reached as a client's `/v1/embeddings` would reach it."""

    def __init__(self, model: str) -> None:
        self._model = model

    def __call__(self, texts: Sequence[str]) -> list[list[float]]:
        seconds = _SECONDS_FOR_A_MESSAGE + _SECONDS_FOR_EACH_TEXT * len(texts)
        call = asyncio.wait_for(self._embed(texts), seconds)
        try:
            return asyncio.run_coroutine_threadsafe(call, _loop()).result()
        except SottoError as error:
            reason = str(error)
        except TimeoutError:
            reason = f"It gave no answer in {seconds} seconds."
        except (AttributeError, LookupError, TypeError, ValueError):
            reason = "Its reply is not one embedding for each text."
        raise ModelUnavailable(f"The embedding model {self._model} failed: {reason}")

    async def _embed(self, texts: Sequence[str]) -> list[list[float]]:
        known = await database.in_thread(catalog.now)
        target = known.model(self._model, Caller()).targets()[0]
        replies = upstreams.send(
            known, target, "/embeddings", {"model": target.model, "input": list(texts)}
        )
        [reply] = [payload async for payloads in replies for payload in payloads]
        rows = sorted(reply["data"], key=lambda row: row.get("index", 0))
        return [list(map(float, row["embedding"])) for row, _ in zip(rows, texts, strict=True)]


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """Matching is not async, and also runs in commands, which have no loop to borrow."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="sotto-embeddings", daemon=True).start()
    atexit.register(lambda: asyncio.run_coroutine_threadsafe(upstreams.close(), loop).result(5))
    return loop
