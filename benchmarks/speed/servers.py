"""Starting what is measured: the scripted upstream, two other gateways and Sotto."""

import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from time import sleep

import psutil
import yaml

from benchmarks.speed.upstream import SCRIPTS
from tests.support.client import Client
from tests.support.databases import Postgres, Redis
from tests.support.environment import ROOT, clean_environment, free_port
from tests.support.servers import KEY, Process, Site

OUTPUT = ROOT / "build" / "bench"
LITELLM = "litellm[proxy]==1.108.22"
LITELLM_OFFLINE = (
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
)
# With the newest @hono/node-server that it allows, Portkey fails every stream.
PORTKEY = ("@portkey-ai/gateway@1.15.2", "@hono/node-server@1.13.5")
# Portkey has no option for its address, and would relay calls for anyone on the network.
LISTEN_ON_LOOPBACK = """
const { prototype } = require("node:net").Server, { listen } = prototype;
prototype.listen = function (port, host, done) {
  return listen.call(this, port, "127.0.0.1", done);
};
"""


@dataclass
class Server:
    url: str
    process: psutil.Process
    site: Site | None = None
    headers: dict[str, str] = field(default_factory=lambda: {"Authorization": f"Bearer {KEY}"})

    @property
    def tree(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:4]) for process in self.tree)

    def client(self) -> Client:
        return Client(self.url, KEY)

    def wait_for_matching(self) -> None:
        """Wait until the embedding model is loaded, and every skill has its vector."""
        with self.client() as client:
            while "hybrid" not in client.post("/api/skills/match/", json={"text": "Hello"}).text:
                sleep(1)

    def finish_indexing(self) -> None:
        """Have Sotto index the runs that wait for a full batch, as a search does first."""
        if self.site:
            with self.client() as client:
                client.get("/api/runs/?search=unheard").raise_for_status()

    def connections(self) -> int:
        """Count SQLite's connections, each of which holds the write-ahead log open."""
        return sum(file.path.endswith("-wal") for file in self.process.open_files())

    def megabytes(self, whole_tree: bool = False) -> float:
        processes = self.tree if whole_tree else [self.process]
        return sum(process.memory_info().rss for process in processes) / 2**20


class Bench(ExitStack):
    """Starts servers on loopback, in front of one upstream, and ends them all on exit."""

    def __init__(self) -> None:
        super().__init__()
        port = free_port()
        command = [sys.executable, "-m", "benchmarks.speed.upstream", str(port)]
        self.upstream = self._start(command, port, "/health", cwd=ROOT)

    def folder(self) -> Path:
        return Path(self.enter_context(TemporaryDirectory(prefix="sotto-bench-")))

    def _start(self, command: list, port: int, probe: str, **options: object) -> Server:
        process, url = (
            Process(command, self.folder() / "log", **options),
            f"http://127.0.0.1:{port}",
        )
        self.callback(process.kill)
        process.wait_for(url + probe, seconds=180)
        return Server(url, psutil.Process(process.pid))

    def litellm(self) -> Server:
        home, port = OUTPUT / "litellm", free_port()
        if not (home / "bin" / "litellm").exists():
            uv = [sys.executable, "-m", "uv", "--quiet"]
            into = ["--python", home, "--compile-bytecode"]  # as pip would
            subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, home], check=True)
            subprocess.run([*uv, "pip", "install", *into, LITELLM], check=True)
        behind = {"api_base": f"{self.upstream.url}/v1", "api_key": "unused"}
        behind["use_chat_completions_api"] = True  # The upstream speaks nothing else.
        config = {
            "model_list": [
                {"model_name": name, "litellm_params": {"model": f"openai/{name}", **behind}}
                for name in SCRIPTS
            ],
            "litellm_settings": {
                "num_retries": 0,
                "use_chat_completions_url_for_anthropic_messages": True,
            },
            "general_settings": {"master_key": KEY},
        }
        file = self.folder() / "litellm.yaml"
        file.write_text(yaml.safe_dump(config))
        variables = clean_environment(
            LITELLM_MODE="PRODUCTION",
            LITELLM_LOG="ERROR",
            LITELLM_TELEMETRY_DISABLED="true",
            **{f"LITELLM_LOCAL_{name}": "True" for name in LITELLM_OFFLINE},
        )
        address = ["--host", "127.0.0.1", "--port", str(port)]
        command = [home / "bin" / "litellm", "--config", file, *address, "--num_workers", "1"]
        return self._start(command, port, "/health/liveliness", env=variables)

    def portkey(self) -> Server:
        home, port = OUTPUT / "portkey", free_port()
        program = home / "node_modules/@portkey-ai/gateway/build/start-server.js"
        if not program.exists():
            npm = ["npm", "--silent", "--ignore-scripts", "--prefix", home]
            subprocess.run([*npm, "install", *PORTKEY], check=True)
        preload = self.folder() / "loopback.cjs"
        preload.write_text(LISTEN_ON_LOOPBACK)
        command = ["node", "--require", preload, program, f"--port={port}", "--headless"]
        server = self._start(command, port, "/", env=clean_environment(NODE_ENV="production"))
        server.headers["x-portkey-provider"] = "openai"
        server.headers["x-portkey-custom-host"] = f"{self.upstream.url}/v1"
        return server

    def default_sotto(self) -> Server:
        """Start `sotto serve` with the starter skills, priced models and a key with a budget."""
        server = self.sotto(SKILLS_DIR="")
        with server.client() as client:
            for name in SCRIPTS:
                model = {"name": name, "input_price": 1, "output_price": 4}
                client.post("/api/models/", json=model).raise_for_status()
            made = client.post("/api/keys/", json={"name": "bench", "monthly_budget": 10_000})
        server.headers["Authorization"] = f"Bearer {made.raise_for_status().json()['key']}"
        server.wait_for_matching()
        return server

    def sotto(self, command: list[str] | None = None, **variables: object) -> Server:
        """Start `sotto serve` with its defaults and, unless SKILLS_DIR is given, no skills."""
        site = Site(self.folder())
        self.callback(site.close)
        site.command = command or site.command
        site.variables |= {
            "UPSTREAM_BASE_URL": f"{self.upstream.url}/v1",
            "SKILLS_DIR": self.folder(),
            "SOTTO_EMBEDDING_MODEL": "",
            **variables,
        }
        site.run("migrate").check_returncode()  # A process that migrates keeps more memory.
        process = site.serve()
        return Server(process.url, psutil.Process(process.pid), site)

    def postgres_and_redis(self) -> dict[str, str]:
        postgres = Postgres()
        self.callback(postgres.close)
        redis = Redis(self.folder())
        self.callback(redis.stop)
        return {"DATABASE_URL": postgres.new_database(), "REDIS_URL": redis.url}
