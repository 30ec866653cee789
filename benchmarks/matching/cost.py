"""Measure what matching costs a server: `python -m benchmarks.matching.cost FOLDER`

The server has the starter skills. Requests with and without matching take turns in short rounds,
so that a busy machine slows both alike. Figures are the server's CPU time, traces included.
"""

import argparse
import random
from collections.abc import Iterable
from pathlib import Path
from time import sleep

from benchmarks.matching.data import STARTER_FOLDER, read_data
from benchmarks.speed.servers import Bench, Server
from benchmarks.speed.upstream import INSTANT

ROUND = 50
CONVERSATIONS = 20
CONVERSATION_CHARACTERS = 200_000


def measure_ms(server: Server, conversations: Iterable[list[str]], **fields: object) -> float:
    """Return the CPU time that the server takes to answer the conversations."""
    with server.client() as client:
        before = server.cpu_seconds()
        for texts in conversations:
            roles = ("user", "assistant") * len(texts)
            messages = [
                {"role": role, "content": text} for role, text in zip(roles, texts, strict=False)
            ]
            body = {"model": INSTANT.model, "messages": messages, **fields}
            client.post("/v1/chat/completions", json=body).raise_for_status()
        sleep(0.3)  # for the last traces to be written
        return 1000 * (server.cpu_seconds() - before)


def report_requests(server: Server, texts: list[str]) -> None:
    plain = matched = 0.0
    for start in range(0, len(texts), ROUND):
        asked = [[text] for text in texts[start : start + ROUND]]
        plain += measure_ms(server, asked, skills=[])
        matched += measure_ms(server, asked)
    print(
        f"A new request: {matched / len(texts):.2f} ms, and {plain / len(texts):.2f} ms without "
        f"skills. Matching adds {matched / plain - 1:.0%}."
    )


def report_histories(server: Server, texts: list[str], turns: int) -> None:
    rng = random.Random(turns)

    def make_message() -> str:
        return " ".join(rng.choices(texts, k=500))[: CONVERSATION_CHARACTERS // turns]

    conversations = [[make_message() for _ in range(turns)] for _ in range(CONVERSATIONS)]
    unseen, seen = (measure_ms(server, conversations) / CONVERSATIONS for _ in range(2))
    print(
        f"200 KB in {turns} messages: {unseen:.1f} ms unseen, {seen:.1f} ms seen, "
        f"ratio {unseen / seen:.1f}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    data = read_data(parser.parse_args().folder)
    texts = [query.text for query in data.held_out]
    with Bench() as bench:
        server = bench.sotto(SKILLS_DIR=STARTER_FOLDER)
        server.wait_for_matching()
        measure_ms(server, [[query.text] for query in data.tuning[:ROUND]])  # fills the caches
        report_requests(server, texts)
        for turns in (11, 101, 1001):
            report_histories(server, texts, turns)


if __name__ == "__main__":
    main()
