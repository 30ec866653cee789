"""Starting what is measured: the scripted upstream, the LiteLLM proxy and Sotto."""

import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass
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


@dataclass
class Server:
    url: str
    process: psutil.Process
    site: Site | None = None

    @property
    def tree(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:4]) for process in self.tree)

    def client(self) -> Client:
        return Client(self.url, KEY)

    def wait_for_matching(self) -> None:
        """Until the embedding model is there, and every skill has its vector."""
        with self.client() as client:
            while "hybrid" not in client.post("/api/skills/match/", json={"text": "Hello"}).text:
                sleep(1)

    def connections(self) -> int:
        """Each of SQLite's connections holds the database's write-ahead log open."""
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
        config = {
            "model_list": [
                {"model_name": name, "litellm_params": {"model": f"openai/{name}", **behind}}
                for name in SCRIPTS
            ],
            "litellm_settings": {"num_retries": 0},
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

    def sotto(self, **variables: object) -> Server:
        """`sotto serve` with its defaults and, unless SKILLS_DIR is given, no skills."""
        site = Site(self.folder())
        self.callback(site.close)
        site.variables |= {
            "UPSTREAM_BASE_URL": f"{self.upstream.url}/v1",
            "SKILLS_DIR": self.folder(),
            "SOTTO_EMBEDDING_MODEL": "",
            **variables,
        }
        process = site.serve()
        return Server(process.url, psutil.Process(process.pid), site)

    def postgres_and_redis(self) -> dict[str, str]:
        postgres = Postgres()
        self.callback(postgres.close)
        redis = Redis(self.folder())
        self.callback(redis.stop)
        return {"DATABASE_URL": postgres.new_database(), "REDIS_URL": redis.url}
