"""Measure what a script's call adds to a request: `python -m benchmarks.scripts`

Requests that run a trivial script take turns with requests that read the same file.
"""

import argparse
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import psutil

from tests.support.scripts import enable_scripts, import_skill, run_script
from tests.support.servers import Site
from tests.support.tools import results
from tests.support.upstream import Say, Upstream, call

FILES = {"hello.py": "print('hello')", "large.py": "x = b'x' * 2**28; print('hello')"}
CALLS = {
    "reading a file": Say(tool_calls=[call("read_skill_file", skill="kit", path="hello.py")]),
    "a trivial script": run_script("hello.py"),
    "a script that uses 256 MB": run_script("large.py"),
}


def measure(site: Site, upstream: Upstream, rounds: int) -> None:
    server = site.serve("--no-worker", UPSTREAM_BASE_URL=upstream.url)
    import_skill(server.client, FILES)
    enable_scripts(server.client)
    process = psutil.Process(server.pid)
    times: dict[str, list[float]] = {kind: [] for kind in CALLS}
    memory = []
    for _ in range(rounds):
        for kind, reply in CALLS.items():
            upstream.will(reply, Say("Done."))
            began = perf_counter()
            server.client.chat(skills=["kit"])
            times[kind].append((perf_counter() - began) * 1000)
            assert "hello" in results(upstream.bodies[-1])[0]
        family = [process, *process.children(recursive=True)]
        memory.append(sum(each.memory_info().rss for each in family) / 2**20)
    for kind, samples in times.items():
        print(f"{kind}: median {median(samples):.0f} ms, slowest {max(samples):.0f} ms")
    print(f"Memory: {memory[0]:.0f} MB after the first round, {memory[-1]:.0f} MB after the last")
    print(f"Processes left: {len(process.children(recursive=True))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    rounds, upstream = parser.parse_args().rounds, Upstream()
    with TemporaryDirectory() as folder:
        site = Site(Path(folder))
        try:
            measure(site, upstream, rounds)
        finally:
            site.close()
            upstream.stop()


if __name__ == "__main__":
    main()
