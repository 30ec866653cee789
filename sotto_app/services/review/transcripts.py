"""A session as its agent would show it: each message, thought and tool call once, in order.

Every request repeats the history, which agents also rewrite. So a run contributes its own steps,
and only those of its messages that follow the last reply.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from uuid import UUID

from sotto_app.core.messages import INSTRUCTION_ROLES, normalize_arguments
from sotto_app.core.steps import ModelCallStep, ToolCallStep
from sotto_app.models import Run, Setup, StoredMessage
from sotto_app.services.review import timeline
from sotto_app.services.review.timeline import ShownMessage, TimelineEntry
from sotto_app.services.traces.serialization import load_steps

LOOP_LENGTH = 3  # The same call in this many rounds in a row is a loop.
MAX_RECENT_MESSAGES = 200  # of one request


@dataclass(slots=True)
class Item:
    """A step of a run. A call to a client's tool gets its result from a later run."""

    entry: TimelineEntry
    is_repeat: bool = False
    client_result: ShownMessage | None = None
    result_run: UUID | None = None

    @property
    def result(self) -> str | None:
        if self.entry.result:
            return self.entry.result.step.text
        return self.client_result.text if self.client_result else None

    @property
    def failed(self) -> bool:
        if self.client_result:
            return self.client_result.failed
        return bool(self.entry.result and self.entry.problem)


@dataclass(slots=True)
class Exchange:
    """One run: what its request added, and what the model did."""

    run: Run
    messages: list[ShownMessage]
    items: list[Item]
    has_tools: bool
    has_earlier_messages: bool  # than `messages`, which no earlier run on the page shows
    number: int = 0
    is_side_call: bool = False
    skills: list[str] = field(default_factory=list)  # those that the run before it lacked
    client_seconds: float = 0  # until the client came back with its tools' results
    message_ids: list[str] = field(default_factory=list)

    @property
    def was_cut_off(self) -> bool:
        return any(item.entry.is_cut_off for item in self.items)

    @property
    def failed_tools(self) -> int:
        """Count the failed results that this run made, or that its request brought."""
        return sum(item.failed for item in self.items) + sum(each.failed for each in self.messages)


class Problem(NamedTuple):
    number: int
    anchor: str
    text: str


class _Link(NamedTuple):
    id: str
    parent: str | None
    message: ShownMessage


def load_exchanges(runs: Sequence[Run]) -> list[Exchange]:
    """Read each run by itself. Prefetch the runs' steps."""
    recent = _load_recent_messages(runs)
    setups = Setup.objects.filter(id__in={run.setup_id for run in runs})
    with_tools = {setup.id for setup in setups.iterator() if setup.body.get("tools")}
    return [_build_exchange(run, recent[run.id], run.setup_id in with_tools) for run in runs]


def _load_recent_messages(runs: Sequence[Run]) -> dict[UUID, list[_Link]]:
    """Walk back from each run's last message, through as many replies as make a loop."""
    known: dict[str, _Link] = {}
    chains: dict[UUID, list[_Link]] = {run.id: [] for run in runs}
    replies: Counter[UUID] = Counter()
    wanted = {run.id: run.last_message_id for run in runs if run.last_message_id}
    for _ in range(MAX_RECENT_MESSAGES):
        if not wanted:
            break
        if missing := set(wanted.values()) - known.keys():
            for row in StoredMessage.objects.filter(id__in=missing).iterator(20):
                known[row.id] = _Link(row.id, row.parent_id, timeline.show_message(row.body))
        links = {run_id: known[id] for run_id, id in wanted.items() if id in known}
        wanted = {}
        for run_id, link in links.items():
            chains[run_id].insert(0, link)
            replies[run_id] += link.message.role == "assistant"
            if link.parent and replies[run_id] < LOOP_LENGTH - 1:
                wanted[run_id] = link.parent
    return chains


def _build_exchange(run: Run, chain: list[_Link], has_tools: bool) -> Exchange:
    messages = timeline.link_messages([link.message for link in chain])
    replies = [at for at, message in enumerate(messages[:-1]) if message.role == "assistant"]
    start = replies[-1] + 1 if replies else 0
    rounds = [
        {(call.name, normalize_arguments(call.arguments)) for call in messages[at].calls}
        for at in replies
    ]
    items = []
    for entry in timeline.build_timeline(load_steps(run), "Choice"):
        items.append(item := Item(entry))
        step = entry.step
        if isinstance(step, ModelCallStep) and step.purpose != "think":
            rounds.append(set())
        elif isinstance(step, ToolCallStep) and rounds and run.keeps_text and not step.branch:
            call = (step.name, normalize_arguments(step.text))
            rounds[-1].add(call)
            item.is_repeat = sum(call in each for each in rounds[-LOOP_LENGTH:]) == LOOP_LENGTH
    has_earlier = start > 0 or bool(chain and chain[0].parent)
    ids = [link.id for link in chain[start:]]
    return Exchange(run, messages[start:], items, has_tools, has_earlier, message_ids=ids)


def build_transcript(runs: Sequence[Run], first_number: int = 1) -> list[Exchange]:
    """Join a session's runs, the oldest first. Prefetch their steps and skills."""
    exchanges = load_exchanges(runs)
    lengths = Counter(run.conversation for run in runs)
    is_agent = any(exchange.has_tools for exchange in exchanges)
    shown: set[str] = set()
    skills: dict[UUID, list[str]] = {}
    calls: defaultdict[str, list[tuple[Exchange, Item]]] = defaultdict(list)
    for number, exchange in enumerate(exchanges, first_number):
        run, exchange.number = exchange.run, number
        # An agent asks for titles and summaries without its tools, outside its conversation.
        exchange.is_side_call = (
            is_agent and not exchange.has_tools and lengths[run.conversation] == 1
        )
        fired = [str(skill) for skill in run.skills.all()]
        exchange.skills = [name for name in fired if name not in skills.get(run.conversation, ())]
        if run.conversation in skills and len(exchange.messages) < MAX_RECENT_MESSAGES:
            exchange.has_earlier_messages = False
        skills[run.conversation] = fired
        new = []
        for id, message in zip(exchange.message_ids, exchange.messages, strict=True):
            identity = message.text if message.role in INSTRUCTION_ROLES else id
            if identity not in shown and not _attach_result(message, run, calls[message.call_id]):
                new.append(message)
            shown.add(identity)
        exchange.messages = new
        for item in exchange.items:
            if isinstance(item.entry.step, ToolCallStep) and not item.entry.result:
                calls[item.entry.step.call_id].append((exchange, item))
    return exchanges


def _attach_result(message: ShownMessage, run: Run, calls: list[tuple[Exchange, Item]]) -> bool:
    """Give a tool's result to its call, and tell whether the call shows it now."""
    if message.role != "tool" or not calls:
        return False
    # Some models give every call the same id, and an agent's conversations can interleave.
    own = [call for call in calls if call[0].run.conversation == run.conversation]
    exchange, item = (own or calls)[-1]
    if item.client_result:
        return item.client_result.text == message.text
    item.client_result, item.result_run = message, run.id
    waited = (run.created_at - exchange.run.created_at).total_seconds()
    exchange.client_seconds = max(0, waited - (exchange.run.duration_ms or 0) / 1000)
    return True


def list_problems(exchanges: Sequence[Exchange]) -> list[Problem]:
    problems = []
    for exchange in exchanges:
        number, anchor = exchange.number, f"run-{exchange.run.id}"
        for message in exchange.messages:
            if message.failed:
                name = message.answered.name if message.answered else "A tool"
                problems.append(Problem(number, anchor, f"{name} failed"))
        for item in exchange.items:
            entry, place = item.entry, f"step-{number}-{item.entry.position}"
            if item.failed:
                problems.append(Problem(number, place, f"{entry.title} failed"))
            if item.is_repeat:
                problems.append(Problem(number, place, f"{entry.title} was repeated"))
            if entry.is_cut_off:
                problems.append(Problem(number, place, entry.problem))
        if exchange.run.status == Run.Status.FAILED:
            problems.append(Problem(number, anchor, "The request failed"))
        elif exchange.run.status == Run.Status.AWAITING_APPROVAL:
            problems.append(Problem(number, anchor, "A call needs approval"))
    return problems
