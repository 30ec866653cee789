"""A proxy that keeps a model's replies on disk, so that no request is paid for twice."""

import json
import threading
from collections import Counter, defaultdict
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from time import monotonic

import httpx2

# Sotto passes a field that it does not know on to every call, so this one says whom to charge.
ACCOUNT_FIELD = "benchmark_account"


class CachingProxy(ThreadingHTTPServer):
    """Serves whole chat completions. Samples differ by their `seed`, so a request is its own key.

    `spent` has each account's calls, tokens and seconds, as they were when the model was asked.
    """

    request_queue_size = 1024

    def __init__(self, model_url: str, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.spent: dict[str, Counter] = defaultdict(Counter)
        self._model = httpx2.Client(base_url=model_url, timeout=None, trust_env=False)
        self._folder = folder
        self._locks: dict[str, threading.Lock] = {}
        self._spending = threading.Lock()
        folder.mkdir(parents=True, exist_ok=True)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def server_close(self) -> None:
        self.shutdown()
        super().server_close()
        self._model.close()

    def fetch_reply(self, body: dict) -> dict:
        account = body.pop(ACCOUNT_FIELD, "")
        key = sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
        file = self._folder / f"{key}.json"
        with self._locks.setdefault(key, threading.Lock()):
            if not file.exists():
                draft = file.with_suffix(".part")
                draft.write_text(json.dumps(self._call_model(body)))
                draft.replace(file)
        kept = json.loads(file.read_text())
        usage = kept["reply"]["usage"]
        with self._spending:
            self.spent[account].update(
                calls=1,
                prompt=usage["prompt_tokens"],
                completion=usage["completion_tokens"],
                seconds=kept["seconds"],
            )
        return kept["reply"]

    def _call_model(self, body: dict) -> dict:
        start = monotonic()
        reply = self._model.post("/chat/completions", json=body).raise_for_status().json()
        return {"request": body, "reply": reply, "seconds": monotonic() - start}


class _Handler(BaseHTTPRequestHandler):
    server: CachingProxy

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            status, reply = 200, json.dumps(self.server.fetch_reply(body)).encode()
        except httpx2.HTTPStatusError as error:
            status, reply = error.response.status_code, error.response.content
        except httpx2.TransportError as error:
            problem = {"message": f"The model could not be reached: {error}"}
            status, reply = 502, json.dumps({"error": problem}).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *arguments: object) -> None:
        pass
