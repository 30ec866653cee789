"""Compare a model alone with the same model behind `sotto serve`, on the same questions."""

import argparse
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from time import sleep

import django
from openai import OpenAI

from benchmarks.answers.cache import ACCOUNT_FIELD, CachingProxy
from benchmarks.answers.cases import (
    RULE_SKILLS,
    Case,
    list_everyday_cases,
    list_rule_cases,
    read_questions,
)
from benchmarks.answers.settings import EVERYDAY, RULES, SETTINGS, Result
from tests.support.client import Client, user
from tests.support.environment import ROOT
from tests.support.servers import Site

OUTPUT = ROOT / "build" / "bench"
SEED = 1
WARM_UP_QUESTIONS = 3  # A small model follows the tags by chance now and then.
TIMEOUT_SECONDS = 3600  # A call may wait for all the others on a slow model.


class Comparison:
    def __init__(self, proxy: CachingProxy, sotto: Client, model: str, concurrency: int) -> None:
        self._proxy, self._sotto, self._model, self._concurrency = proxy, sotto, model, concurrency
        self._alone = OpenAI(base_url=proxy.url, api_key="unused", max_retries=0)
        self._behind_sotto = sotto.sdk()

    def run(self, cases: dict[str, list[Case]], log: Path) -> dict[str, Result]:
        """Ask each setting's cases, and write every reply to the log."""
        for name, skill in RULE_SKILLS.items():
            fields = {"name": name, "description": name, "body": skill.body}
            self._sotto.post(
                "/api/skills/", json=fields | {"by_name_only": True}
            ).raise_for_status()
        self._warm_up()
        log.write_text("")
        results = {}
        with ThreadPoolExecutor(self._concurrency) as pool:
            asked = {n: [pool.submit(self._ask, n, c, n) for c in cases[n]] for n in cases}
            try:
                for name, replies in asked.items():
                    texts = [reply.result() for reply in replies]
                    results[name] = self._grade(name, cases[name], texts, log)
            finally:
                pool.shutdown(cancel_futures=True)
        return results

    def _warm_up(self) -> None:
        """Let Sotto learn whether to begin the thinking, so that no question pays for that."""
        for number in range(WARM_UP_QUESTIONS):
            self._ask("default", Case(f"What is {number} and two?", bool), account="")

    def _ask(self, name: str, case: Case, account: str) -> str:
        setting, client = SETTINGS[name], self._alone
        fields: dict = {ACCOUNT_FIELD: account}
        if setting.thinking is not None:
            client, fields["thinking"] = self._behind_sotto, setting.thinking
        if case.skill:
            fields["skills"] = [case.skill]
        completion = client.chat.completions.create(
            model=self._model,
            messages=[user(f"{case.text}\n\n{setting.instruction}".rstrip())],
            seed=SEED,
            extra_body=fields,
            timeout=TIMEOUT_SECONDS,
        )
        return completion.choices[0].message.content or ""

    def _grade(self, name: str, cases: list[Case], replies: list[str], log: Path) -> Result:
        correct, only_answers = [], 0
        with log.open("a") as lines:
            for case, reply in zip(cases, replies, strict=True):
                correct.append(case.check(reply))
                only_answers += case.is_only_answer(reply)
                row = {"setting": name, "case": case.text, "answer": case.answer, "reply": reply}
                print(json.dumps(row | {"correct": correct[-1]}), file=lines)
        print(f"{name}: {sum(correct)} of {len(correct)}", file=sys.stderr)
        return Result(SETTINGS[name], correct, only_answers, self._proxy.spent[name])


def choose_cases(chosen: list[str], questions: list[Case]) -> dict[str, list[Case]]:
    """Return the cases of each setting. NAME:COUNT takes only the first COUNT."""
    cases = {}
    built_in = {RULES: list_rule_cases(), EVERYDAY: list_everyday_cases()}
    for each in chosen:
        name, _, count = each.partition(":")
        if name not in SETTINGS:
            raise ValueError(f"There is no setting '{name}'. There are: {', '.join(SETTINGS)}.")
        available = built_in.get(SETTINGS[name].request, questions)
        cases[name] = available[: int(count or len(available))]
        if not cases[name]:
            raise ValueError(f"No question is left for '{each}'.")
    return cases


def start_sotto(stack: ExitStack, model_url: str, provider: str) -> Client:
    """Start `sotto serve` with its defaults and starter skills, and wait until they can match."""
    site = Site(Path(stack.enter_context(TemporaryDirectory(prefix="sotto-bench-"))))
    stack.callback(site.close)
    client = site.serve(
        UPSTREAM_BASE_URL=model_url,
        UPSTREAM_PROVIDER=provider,
        UPSTREAM_TIMEOUT_SECONDS=TIMEOUT_SECONDS,
        SOTTO_EMBEDDING_MODEL="",
    ).client
    for _ in range(300):
        if "hybrid" in client.post("/api/skills/match/", json={"text": "Hello"}).text:
            return client
        sleep(1)
    sys.exit("Sotto did not load its model for matching skills.")


def build_parser() -> argparse.ArgumentParser:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sotto-bench"
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("url", help="the model's address, such as http://127.0.0.1:8080/v1")
    add("model", help="the model's name there")
    add("questions", type=Path, help="JSON lines with a question and an answer")
    add("--skip", type=int, default=0, help="leave out this many questions at the start")
    add("--settings", nargs="+", default=list(SETTINGS), metavar="NAME[:COUNT]")
    add("--provider", default="", help="Sotto's UPSTREAM_PROVIDER")
    add("--concurrency", type=int, default=16, help="questions asked at one time")
    add("--cache", type=Path, default=cache, help="where replies are kept")
    add("--plot", type=Path, default=OUTPUT / "answers.png")
    return parser


def main() -> None:
    parser = build_parser()
    given = parser.parse_args()
    try:
        cases = choose_cases(given.settings, read_questions(given.questions)[given.skip :])
    except KeyError as error:
        parser.error(f"A line of {given.questions} has no {error}.")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    OUTPUT.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        proxy = stack.enter_context(CachingProxy(given.url, given.cache))
        sotto = start_sotto(stack, proxy.url, given.provider)
        comparison = Comparison(proxy, sotto, given.model, given.concurrency)
        results = comparison.run(cases, OUTPUT / "answers.jsonl")
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    django.setup()
    from benchmarks.answers import report  # It uses the evaluations' statistics, which need Django.

    table = report.format_table(results)
    (OUTPUT / "answers.md").write_text(f"{table}\n")
    print(table)
    report.save_plot(results, given.plot)


if __name__ == "__main__":
    main()
