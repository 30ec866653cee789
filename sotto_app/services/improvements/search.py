"""The search for a better text of a skill: propose an edit, test it, and keep it if it helps.

The cases are in three parts. The proposer reads the first. The second chooses among its edits. The
third is held out: it is run once, at the end, and gives the figures that are reported.

What the search does next depends only on the replies so far, and each reply is a stored run. So a
worker resumes a search by making it again from the start, which costs nothing up to where it was.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Protocol

from sotto_app.core.codec import make_storable
from sotto_app.core.errors import RequestError
from sotto_app.core.messages import Json
from sotto_app.core.plan import PlannedRun, RunRequest
from sotto_app.models import Evaluation, Improvement, ImprovementCase, Trial
from sotto_app.services.access.caps import require_prices
from sotto_app.services.access.keys import Caller
from sotto_app.services.evaluations import trials
from sotto_app.services.evaluations.checks import CheckError, explain_failure, find_criterion
from sotto_app.services.evaluations.report import (
    MIN_SIGNIFICANT_FLIPS,
    SIGNIFICANCE,
    compute_mcnemar_p,
    format_p,
)
from sotto_app.services.evaluations.trials import format_count
from sotto_app.services.improvements import proposals
from sotto_app.services.improvements.cases import ORIGIN
from sotto_app.services.improvements.proposals import Cause, Edit, Failure
from sotto_app.services.runs.planning import plan_run
from sotto_app.services.skills import editing

PASSED, FAILED, ERROR = Trial.Verdict.PASSED, Trial.Verdict.FAILED, Trial.Verdict.ERROR

MAX_READ_CASES = 8
MAX_KEPT_CHARACTERS = 3000  # of an answer; its run has the rest

BETTER = "The draft is better on cases that the proposer never saw."
UNPROVEN = "The draft may be better, but there were too few cases to tell."
NOTHING_BETTER = "Nothing better was found."
NOTHING_TO_FIX = "The bad answers did not happen again, so there is nothing to fix."
TOO_FEW = "There were too few cases to tell."


class Stopped(Exception):
    """The search cannot go on. The message is shown for good, so it holds no text of a run."""


@dataclass(frozen=True, slots=True)
class Reply:
    run_id: str
    text: str = ""
    error: str = ""
    cost: float = 0


class SearchIO(Protocol):
    async def ask(self, question: object, plan: Callable[[], Awaitable[PlannedRun]]) -> Reply:
        """Return the reply to a question, which is any JSON. Make a run only the first time."""

    async def show_progress(self, doing: str, edits: Sequence[Json]) -> None: ...


@dataclass(frozen=True, slots=True)
class Result:
    verdict: str
    reason: str
    answer: str
    run_id: str
    judge_run_id: str = ""


@dataclass(frozen=True, slots=True)
class TestedEdit:
    round: int
    cause: str
    cases: int  # that have this cause
    reason: str
    rule: str
    replaces: str
    is_kept: bool
    outcome: str
    run_id: str  # of the proposal


@dataclass(frozen=True, slots=True)
class Conclusion:
    finding: str
    evidence: str = ""
    body: str = ""
    is_better: bool = False
    quotes: Sequence[str] = ()
    held_out: Sequence[ImprovementCase] = field(default_factory=list)  # with their results


class Search:
    def __init__(
        self, improvement: Improvement, cases: Sequence[ImprovementCase], io: SearchIO
    ) -> None:
        self.edits: list[Json] = []
        self._improvement, self._io = improvement, io
        self._base = self._body = improvement.base.body
        self._held_out = [case for case in cases if case.is_held_out]
        self._others = [case for case in cases if not case.is_held_out]
        self._read: list[ImprovementCase] = []
        self._choosing: list[ImprovementCase] = []
        self._results: dict[ImprovementCase, Result] = {}  # under the best text so far
        self._read_answers: set[str] = set()
        self._tried = {self._base}
        self._costs: dict[str, float] = {}  # by run
        self._errors: Counter[str] = Counter()
        self._case_cost = 0.0
        self._is_near_cap = False

    def describe_errors(self) -> list[str]:
        """Return a sentence for each kind of error so far. None holds text of a run."""
        return [f"{error} ({format_count(n, 'time')})." for error, n in self._errors.most_common()]

    async def run(self) -> Conclusion:
        await self._io.show_progress("Testing the skill as it is.", self.edits)
        self._results = await self._test_all(self._base, self._others)
        if all(result.verdict == ERROR for result in self._results.values()):
            raise Stopped("No case could be answered and checked.")
        self._case_cost = sum(self._costs.values()) / len(self._others)
        failing = [case for case in self._others if self._results[case].verdict == FAILED]
        counted = f"With the skill as it is, {len(failing)} of {len(self._others)} cases failed."
        if errors := _count_errors(self._results):
            counted += f" {errors} got no verdict."
        if not failing and not errors:
            return Conclusion(NOTHING_TO_FIX, counted)
        if len(failing) < 2:
            return Conclusion(TOO_FEW, counted)
        self._read = failing[::2][:MAX_READ_CASES]
        self._choosing = [case for case in self._others if case not in self._read]
        for number in range(1, self._improvement.rounds + 1):
            await self._run_round(number)
        if self._body == self._base:
            tried = f"{format_count(len(self.edits), 'edit')} proposed, and none kept."
            return Conclusion(NOTHING_BETTER, self._add_cap_note(f"{counted} {tried}"))
        return await self._test_held_out()

    async def _run_round(self, number: int) -> None:
        if not (failures := self._list_failures(self._read)) or not self._can_pay_for_edit():
            return
        await self._io.show_progress(f"Round {number}: grouping the failures by cause.", self.edits)
        self._read_answers.update(failure.answer for failure in failures)
        request = proposals.build_grouping_request(self._improvement.proposer, self._body, failures)
        reply = await self._ask_proposer(request)
        for cause in proposals.read_causes(reply.text, failures):
            # An earlier edit of this round may have fixed them.
            left = self._list_failures([failure.case for failure in cause.failures])
            if left and self._can_pay_for_edit():
                await self._io.show_progress(f"Round {number}: testing an edit.", self.edits)
                await self._try_edit(number, Cause(cause.text, left))

    def _list_failures(self, cases: Sequence[ImprovementCase]) -> list[Failure]:
        results = [(case, self._results[case]) for case in cases]
        return [Failure(case, r.answer, r.reason) for case, r in results if r.verdict == FAILED]

    def _can_pay_for_edit(self) -> bool:
        """Tell whether the cap is likely to allow another edit, and then the held-out test."""
        cap = self._improvement.spending_cap
        needed = self._case_cost * (len(self._others) + 2 * len(self._held_out))
        if cap is not None and needed and sum(self._costs.values()) + needed > cap:
            self._is_near_cap = True
        return not self._is_near_cap

    def _add_cap_note(self, evidence: str) -> str:
        if self._is_near_cap:
            return f"{evidence} The spending cap left no room to test another edit."
        return evidence

    async def _try_edit(self, number: int, cause: Cause) -> None:
        self._read_answers.update(failure.answer for failure in cause.failures)
        tried = [{"rule": e["rule"], "outcome": e["outcome"]} for e in self.edits if e["rule"]]
        request = proposals.build_edit_request(self._improvement.proposer, self._body, cause, tried)
        reply = await self._ask_proposer(request, len(self.edits))
        if edit := proposals.read_edit(reply.text):
            if edit.replaces not in self._body:
                edit = replace(edit, replaces="")
            is_kept, outcome = await self._keep_if_better(edit.apply(self._body))
        else:
            edit, is_kept, outcome = Edit("", "", ""), False, "The proposer gave no readable edit."
        tested = TestedEdit(
            number,
            cause.text,
            len(cause.failures),
            edit.reason,
            edit.rule,
            edit.replaces,
            is_kept,
            outcome,
            reply.run_id,
        )
        self.edits.append(asdict(tested))

    async def _keep_if_better(self, body: str) -> tuple[bool, str]:
        """Return whether a text is kept, and why. The proposer reads that, so it only counts."""
        if refusal := await self._explain_refusal(body):
            return False, refusal
        self._tried.add(body)
        results = await self._test_all(body, self._read)
        if not (seen_fixed := self._count_fixed(results)):
            if errors := _count_errors(results):
                return False, _describe_untested(errors)
            return False, "It fixed none of the cases that the proposer saw."
        results |= await self._test_all(body, self._choosing)
        # Answers vary, so a case is broken only if it fails a second time.
        results |= await self._test_all(body, self._list_broken(results), attempt=2)
        if broken := self._list_broken(results):
            if all(results[case].verdict == ERROR for case in broken):
                return False, _describe_untested(len(broken))
            return False, f"It broke {format_count(len(broken), 'case')} that passed before."
        fixed = f"It fixed {format_count(seen_fixed, 'case')} that the proposer saw, and"
        if not (unseen_fixed := self._count_fixed(results) - seen_fixed):
            if errors := _count_errors(results):
                return False, _describe_untested(errors)
            return False, f"{fixed} no other, so it may only have memorised them."
        self._body, self._results = body, results
        return True, f"{fixed} {format_count(unseen_fixed, 'other')}, and broke none."

    async def _explain_refusal(self, body: str) -> str:
        """Return why a text is not worth testing, or ""."""
        if body in self._tried:
            return "It gives a text that has been tested already."
        if not self._improvement.may_quote and await self._find_quotes(body):
            return "It quotes a user's words, and other teams can read this skill."
        base = self._improvement.base
        findings = editing.check_version(editing.build_version(base, {"body": body}), base)
        return " ".join(finding.message for finding in findings if not finding.advice)

    async def _find_quotes(self, body: str) -> list[str]:
        return await asyncio.to_thread(
            proposals.find_quotes, body, self._base, self._read, self._read_answers
        )

    def _count_fixed(self, results: dict[ImprovementCase, Result]) -> int:
        changes = ((self._results[case].verdict, now.verdict) for case, now in results.items())
        return sum(change == (FAILED, PASSED) for change in changes)

    def _list_broken(self, results: dict[ImprovementCase, Result]) -> list[ImprovementCase]:
        passed = [case for case in results if self._results[case].verdict == PASSED]
        return [case for case in passed if results[case].verdict != PASSED]

    async def _test_held_out(self) -> Conclusion:
        await self._io.show_progress("Testing the best text on the held-out cases.", self.edits)
        before = await self._test_all(self._base, self._held_out)
        # Not side by side, so that an answer that stays the same finds its verdict stored.
        after = await self._test_all(self._body, self._held_out)
        for case in self._held_out:
            case.before, case.after = asdict(before[case]), asdict(after[case])
        verdicts = [(before[case].verdict, after[case].verdict) for case in self._held_out]
        finding, evidence = compare_verdicts(verdicts)
        is_better = finding in (BETTER, UNPROVEN)
        quotes = []
        if is_better:
            quotes = await self._find_quotes(self._body)
        evidence = self._add_cap_note(evidence)
        return Conclusion(finding, evidence, self._body, is_better, quotes, self._held_out)

    async def _test_all(
        self, body: str, cases: Sequence[ImprovementCase], attempt: int = 1
    ) -> dict[ImprovementCase, Result]:
        async with asyncio.TaskGroup() as group:
            tasks = {case: group.create_task(self._test(body, case, attempt)) for case in cases}
        return {case: task.result() for case, task in tasks.items()}

    async def _test(self, body: str, case: ImprovementCase, attempt: int) -> Result:
        plan = partial(plan_answer, self._improvement, case, body)
        answer = await self._ask(["answer", case.pk, attempt, body], plan)
        grade, judge_run_id = trials.Grade.error(answer.error), ""
        if answer.error:
            self._errors[f"The model '{self._improvement.model}' gave no answer"] += 1
        else:
            grade, judge_run_id = await self._grade(case, answer.text)
        reason = make_storable(grade.reason[:MAX_KEPT_CHARACTERS])
        text = make_storable(answer.text[:MAX_KEPT_CHARACTERS])
        return Result(grade.verdict, reason, text, answer.run_id, judge_run_id)

    async def _grade(self, case: ImprovementCase, answer: str) -> tuple[trials.Grade, str]:
        try:
            reason = await asyncio.to_thread(
                explain_failure, case.check_kind, case.expected, answer
            )
        except CheckError as error:
            self._errors["A case's check could not be run"] += 1
            return trials.Grade.error(str(error)), ""
        if reason:
            return trials.Grade(FAILED, reason), ""
        if not (criterion := find_criterion(case.check_kind, case.expected)):
            return trials.Grade(PASSED), ""
        # The same answer is judged once, so the judge's own noise cannot flip a case.
        judge = self._improvement.judge
        request = trials.build_judge_request(judge, case.messages, criterion, answer)
        plan = partial(plan_request, self._improvement, "judge", request)
        reply = await self._ask(["judge", case.pk, answer], plan)
        if reply.error:
            self._errors[f"The judge '{judge}' gave no reply"] += 1
            return trials.Grade.error(f"The judge failed: {reply.error}"), reply.run_id
        grade = trials.read_verdict(reply.text)
        if grade.verdict == ERROR:
            self._errors[f"The judge '{judge}' said neither PASS nor FAIL"] += 1
        return grade, reply.run_id

    async def _ask_proposer(self, request: RunRequest, attempt: int = 0) -> Reply:
        plan = partial(plan_request, self._improvement, "proposer", request)
        reply = await self._ask(["proposer", attempt, request.messages], plan)
        if reply.error:
            self._errors[f"The proposer '{request.model}' gave no reply"] += 1
            if self._body == self._base:  # Once an edit is kept, it is still worth reporting.
                raise Stopped("No edit could be proposed.")
        return reply

    async def _ask(self, question: object, plan: Callable[[], Awaitable[PlannedRun]]) -> Reply:
        """Ask a second time if the run fails, so that a short outage does not decide a case."""
        reply = await self._ask_once(question, plan)
        if reply.error:
            return await self._ask_once(["again", question], plan)
        return reply

    async def _ask_once(self, question: object, plan: Callable[[], Awaitable[PlannedRun]]) -> Reply:
        try:
            reply = await self._io.ask(question, plan)
        except RequestError as refusal:  # A model or the skill has gone, or a budget is spent.
            raise Stopped(str(refusal)) from None
        self._costs[reply.run_id] = reply.cost
        return reply


def _count_errors(results: dict[ImprovementCase, Result]) -> int:
    return sum(result.verdict == ERROR for result in results.values())


def _describe_untested(errors: int) -> str:
    return f"It could not be tested in full: {format_count(errors, 'case')} got no verdict."


def compare_verdicts(verdicts: Sequence[tuple[str, str]]) -> tuple[str, str]:
    """Return the finding and its evidence, from each held-out case's verdict before and after."""
    pairs = [(before == PASSED, after == PASSED) for before, after in verdicts if before != ERROR]
    if not pairs or all(after == ERROR for _, after in verdicts):
        return TOO_FEW, "No held-out case got a verdict both before and after."
    better, worse = pairs.count((False, True)), pairs.count((True, False))
    passed = sum(before for before, _ in pairs)
    p = compute_mcnemar_p(better, worse)
    evidence = (
        f"Of {format_count(len(pairs), 'held-out case')}, {passed} passed before and "
        f"{passed + better - worse} after: {better} got better and {worse} got worse "
        f"({format_p(p)})."
    )
    if errors := len(verdicts) - len(pairs):
        evidence += f" Left out for having no verdict before: {errors}."
    if better > worse and p < SIGNIFICANCE:
        return BETTER, evidence
    if better > worse:
        needed = f"It takes at least {MIN_SIGNIFICANT_FLIPS} that get better to rule that out."
        return UNPROVEN, f"{evidence} Chance alone could do that. {needed}"
    if passed == len(pairs) and not worse:
        return TOO_FEW, f"{evidence} None of them failed before, so none could get better."
    return NOTHING_BETTER, evidence


async def plan_answer(improvement: Improvement, case: ImprovementCase, body: str) -> PlannedRun:
    """Plan a case's run with another text for the skill, or raise RequestError."""
    base = improvement.base
    evaluation = Evaluation(team_id=improvement.team_id, started_by_id=improvement.started_by_id)
    variant = trials.Variant(improvement.model, skills=[str(base)])
    run = await trials.plan_trial(evaluation, case.as_case(), variant)
    if body != base.body:
        own, *others = run.plan.skills.fired
        # After the body come the files that a model without tools is given.
        text = body + own.text.removeprefix(base.body)
        edited = replace(own, text=text, reason="An improvement tests an edit of this version.")
        skills = replace(run.plan.skills, fired=(edited, *others))
        run = replace(run, plan=replace(run.plan, skills=skills))
    role = "before" if body == base.body else "edited"
    return _assign_to(improvement, replace(run, is_masked=case.is_masked), role)


async def plan_request(improvement: Improvement, role: str, request: RunRequest) -> PlannedRun:
    """Plan the run of the proposer or the judge, or raise RequestError."""
    caller = Caller(team_id=improvement.team_id, user_id=improvement.started_by_id)
    return _assign_to(improvement, await plan_run(request, caller), role)


def _assign_to(improvement: Improvement, run: PlannedRun, role: str) -> PlannedRun:
    if improvement.spending_cap is not None:
        require_prices(run.plan.model, (*run.plan.targets, *run.plan.judges))
    return replace(
        run,
        origin=ORIGIN,
        plan=replace(run.plan, is_unattended=True),
        metadata={ORIGIN: str(improvement.pk), "role": role},
        loopback_only=improvement.loopback_only,
    )
