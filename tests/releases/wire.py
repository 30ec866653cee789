"""Playing a scenario against a served Sotto, and writing down every byte that passes.

A transcript has these lines:

    client >    a request to Sotto
    upstream >  a request that Sotto made, to a model or a tool
    client <    Sotto's reply, with a line for each line of its body
    run         /api/runs/{id}/ with sorted keys, and a line for each step

Ids, times, durations and ports are replaced. Equal ids get equal numbers.
"""

import gzip
import json
import re
import threading
from contextlib import closing, contextmanager
from dataclasses import replace

import httpx2

from tests.releases.checkout import HERE
from tests.support.client import Client, user
from tests.support.environment import eventually
from tests.support.upstream import UPSTREAM_KEY, Raw, Say, Upstream, refuse

RECORDING = HERE / "wire.txt.gz"
REQUEST_HEADERS = re.compile(
    "authorization|api-key|content-type|idempotency-key|user-agent|openai-.*"
)
REPLY_HEADERS = re.compile("content-type|cache-control|retry-after|x-sotto-.*|x-should-retry")
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
SERVER_TOOLS = {
    "weather": {"read_only": True, "retry_safe": True, "headers": {"Authorization": "tool-key"}},
    "clock": {"read_only": True},
    "broken": {},
    "archive": {"read_only": True},
    "refund": {"needs_approval": True},
}
TOOL_REPLIES = {
    "weather": Raw({"celsius": 4}),
    "clock": Raw(b"It is noon in Troms\xc3\xb8."),
    "broken": Raw(b"Out of order", status=500),
    "archive": Raw(b"page " * 400),
    "refund": Raw({"refunded": True}),
}
SKILLS = [
    {"name": "haiku", "description": "Write haiku.", "keywords": ["haiku"], "body": "Count 5-7-5."},
    {"name": "sonnet", "description": "Write sonnets.", "keywords": ["sonnet"], "body": "Rhyme."},
]

_ID = re.compile(r"[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}(?:[0-9a-f]{32})?")
_REPLACEMENTS = [
    (r"127\.0\.0\.1:\d+", "127.0.0.1:PORT"),
    (r"\d{4}-\d\d-\d\dT[\d:.]+(Z|\+00:00)", "TIME"),
    (r'("(?:created|created_at|completed_at|started)": ?)\d{10}(\.\d+)?', r"\1TIME"),
    (r'("(?:duration_ms|seconds|first_token_seconds)": )[\d.e-]+', r"\1DURATION"),
    (r"(user-agent: \w*(?:OpenAI|Python)/).*", r"\1VERSION"),
    (r"\bcall_[0-9a-f]{8,31}(?![0-9a-f])", "call_ID"),
]


def read_recording():
    """Return each scenario's recorded transcript, by name."""
    sections = re.split(
        r"^=== (.*)\n", gzip.decompress(RECORDING.read_bytes()).decode(), flags=re.M
    )
    return dict(zip(sections[1::2], sections[2::2], strict=True))


def write_recording(transcripts):
    text = "".join(f"=== {name}\n{transcript}" for name, transcript in transcripts.items())
    RECORDING.write_bytes(gzip.compress(text.encode(), mtime=0))


@contextmanager
def serve_scenarios(checkout, folder):
    """Start Sotto, and yield a function that plays a scenario and returns its transcript."""
    upstream = Upstream()
    site = checkout.make_site(folder, UPSTREAM_BASE_URL=upstream.url, UPSTREAM_API_KEY=UPSTREAM_KEY)

    def play(scenario):
        session = Session(checkout, folder, server, upstream)
        try:
            scenario(session)
        finally:
            for client in session.clients:
                client.close()
        return _replace_what_varies("".join(f"{line}\n" for line in session.lines))

    try:
        with closing(site):
            server = site.serve()
            for name, fields in SERVER_TOOLS.items():
                url = f"{upstream.origin}/tools/{name}"
                tool = {"name": name, "description": f"The {name}.", "parameters": CITY, "url": url}
                server.client.post("/api/tools/", json=tool | fields).raise_for_status()
            for skill in SKILLS:
                server.client.post("/api/skills/", json=skill).raise_for_status()
            yield play
    finally:
        upstream.stop()


def _replace_what_varies(text):
    numbers = {}

    def number_id(found):
        return f"<id {numbers.setdefault(found[0].replace('-', ''), len(numbers) + 1)}>"

    text = _ID.sub(number_id, text)
    for pattern, replacement in _REPLACEMENTS:
        text = re.sub(pattern, replacement, text)
    return text


class Session:
    """One scenario's key, scripted replies and transcript. Scenarios share no key and no model."""

    def __init__(self, checkout, folder, server, upstream):
        self.checkout, self.folder, self.upstream = checkout, folder, upstream
        self.admin = server.client
        self.lines, self.clients = [], []
        self.run_id = None
        self._noted = len(upstream.seen)
        self._awaited, self._has_arrived = b"", threading.Event()
        upstream.script = self._reply
        self.will(Say("<thinking>Hm.</thinking>Four."))
        self.use_new_key()

    def will(self, *replies):
        """Script the model's replies, of which the last repeats. A reply may be a function."""
        self._replies = list(replies)

    def _reply(self, body):
        path = self.upstream.seen[-1].path
        if path.startswith("/tools/"):
            return TOOL_REPLIES[path.removeprefix("/tools/")]
        if not body:
            return refuse("There is no such page.", 404)
        reply = self._replies.pop(0) if len(self._replies) > 1 else self._replies[0]
        if callable(reply):
            reply = reply(body)
        if isinstance(reply, Say):
            reply = reply.wire(body)
        if reply.events and not reply.hold:
            # Sotto joins the chunks that arrive together, so chance must not decide which do.
            reply = replace(reply, events=[b"".join(map(_encode_frame, reply.events))])
        # With a new connection for each call, parallel calls arrive in the order of their start.
        return replace(reply, headers=reply.headers | {"Connection": "close"})

    def will_stream_in_two_parts(self, first, second, awaited):
        """Script a stream whose second part waits until the client has received `awaited`."""
        self._awaited, self._has_arrived = awaited.encode(), threading.Event()
        parts = [b"".join(map(_encode_frame, events)) for events in (first, second)]
        self.will(Raw(events=parts, hold=self._has_arrived))

    def create(self, kind, **fields):
        return self.admin.post(f"/api/{kind}/", json=fields).raise_for_status().json()

    def use_new_key(self, **fields):
        key = self.create("keys", name="scenario", **{"allowed_tools": ["*"]} | fields)
        self.client = Client(self.admin.url, key["key"])
        self.clients.append(self.client)

    def add_upstream(self, name, provider="generic", path="/v1", **fields):
        url = f"{self.upstream.origin}/{name}{path}"
        fields = {"provider": provider, "api_key": f"key-of-{name}", "retries": 0} | fields
        self.create("upstreams", name=name, base_url=url, **fields)

    def add_model(self, name, provider="generic", upstream_model="", path="/v1", **fields):
        """Add a model with an upstream of its own, and return the model's name."""
        self.add_upstream(name, provider, path)
        route = {"upstream": name, "upstream_model": upstream_model}
        return self.create("models", name=name, routes=[route], **fields)["name"]

    def chat(self, messages="What is two and two?", model="scripted", **fields):
        if isinstance(messages, str):
            messages = [user(messages)]
        return self._start_run("/v1/chat/completions", model=model, messages=messages, **fields)

    def respond(self, input="What is two and two?", model="scripted", **fields):
        return self._start_run("/v1/responses", model=model, input=input, **fields)

    def _start_run(self, path, headers=None, parallel=False, **body):
        reply = self.send("POST", path, body, headers=headers, parallel=parallel)
        if "X-Sotto-Run-Id" in reply.headers:
            self.note_run(reply.headers["X-Sotto-Run-Id"], parallel=parallel)
        return reply

    def send(self, method, path, body=None, *, headers=None, parallel=False, client=None):
        """Send a request, and note it with its reply and the upstream requests that it caused."""
        content = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **(headers or {})}
        received = b""
        with (client or self.client).stream(
            method, path, content=content, headers=headers
        ) as reply:
            for part in reply.iter_bytes():
                received += part
                if self._awaited in received:
                    self._has_arrived.set()
        reply = httpx2.Response(reply.status_code, headers=reply.headers, content=received)
        self.lines += ["", f"client > {method} {path} {(content or b'').decode()}".rstrip()]
        shown = reply.content.decode()
        if parallel and shown.startswith("data:"):
            shown = _sort_frames_by_choice(shown)
        is_work_queued = path.startswith("/api/") or b'"background": true' in (content or b"")
        if is_work_queued and reply.is_success and shown.startswith("{"):
            # A worker may have begun the run, so only the names of the fields are certain.
            shown = " ".join(reply.json())
            reply.headers.pop("X-Sotto-Run-Status", None)
        self.lines.append(f"client < {reply.status_code} {_pick(reply.headers, REPLY_HEADERS)}")
        self.lines += [f"  {line}".rstrip(" ") for line in shown.split("\n")]
        if not is_work_queued:
            self.note_upstream_requests(parallel)
        return reply

    def note_upstream_requests(self, parallel=False):
        requests = self.upstream.seen[self._noted :]
        if parallel:
            requests.sort(key=lambda seen: seen.raw)
        for seen in requests:
            headers = _pick(seen.headers, REQUEST_HEADERS)
            self.lines.append(f"upstream > {seen.method} {seen.path} {headers}")
            self.lines.append(f"  {seen.raw.decode()}")
            self._noted += 1

    def note_run(self, run_id=None, *, parallel=False, client=None):
        """Wait until a run has ended or paused, and note what the API says of it."""
        self.run_id = run_id or self.run_id

        def read_settled_run():
            run = (client or self.client).get(f"/api/runs/{self.run_id}/").json()
            return run if run.get("status") not in (None, "queued", "running") else None

        run = eventually(read_settled_run, 60)
        self.note_upstream_requests()
        steps = run.pop("steps")
        if parallel:  # Branches take their positions in the order in which they finish.
            steps = sorted((step | {"position": None} for step in steps), key=lambda s: s["branch"])
        self.lines.append(f"run {json.dumps(run | {'key': 'KEY'}, sort_keys=True)}")
        self.lines += [f"  {json.dumps(step, sort_keys=True)}" for step in steps]
        return steps

    def run_program(self, name):
        """Run a program from this folder with the upstream's URL, and note what it prints."""
        printed = self.checkout.run_python(self.folder, HERE / name, self.upstream.url)
        self.note_upstream_requests()
        self.lines += printed.splitlines()


def _encode_frame(event):
    text = event if isinstance(event, str) else json.dumps(event)
    return f"data: {text}\n\n".encode()


def _pick(headers, pattern):
    named = sorted((name.lower(), value) for name, value in headers.items())
    return " | ".join(f"{name}: {value}" for name, value in named if pattern.fullmatch(name))


def _sort_frames_by_choice(stream):
    """Group a stream's frames by choice, since parallel choices interleave by chance."""

    def find_choice(frame):
        found = re.search(r'"choices":\[\{"index":(\d+)', frame)
        return int(found[1]) if found else float("inf")

    grouped = "\n\n".join(sorted(stream.split("\n\n"), key=find_choice))
    # The choice that is first has its role in the frame of its first text, the others apart.
    return re.sub(
        r'\{"role":"assistant"\},.*\n\ndata: .*"delta":\{', '{"role":"assistant",', grouped
    )
