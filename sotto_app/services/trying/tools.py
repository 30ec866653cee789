"""The tools of a run that is tried again, as a fork or as a case: nothing may be done twice."""

from collections.abc import Sequence
from dataclasses import replace

from sotto_app.core.plan import Plan, RecordedResult
from sotto_app.core.steps import Step
from sotto_app.core.turns import branches_of
from sotto_app.services.gateway.keys import Caller
from sotto_app.services.gateway.routing import PublicModel, Way
from sotto_app.services.runs.planned import PlannedRun
from sotto_app.services.tools.offer import offer_tools
from sotto_app.services.tools.toolbox import toolbox


def cautious(run: PlannedRun, recorded: Sequence[RecordedResult] = ()) -> PlannedRun:
    """The run with these results to reuse, in which any other call that writes needs approval."""
    tools = tuple(
        tool if tool.read_only else replace(tool, needs_approval=True)
        for tool in run.plan.server_tools
    )
    return replace(run, plan=replace(run.plan, server_tools=tools, recorded=tuple(recorded)))


def recorded_results(plan: Plan, steps: Sequence[Step]) -> list[RecordedResult]:
    """What the tools themselves gave. A rejection is no result: the next reviewer may approve."""
    own = [
        RecordedResult(call.name, call.arguments, call.result.text, call.result.data["failed"])
        for turn in branches_of(steps)[0].turns
        for call in turn.calls
        if call.result and (call.started or call.result.data.get("reused"))
    ]
    seen = set(own)
    return own + [inherited for inherited in plan.recorded if inherited not in seen]


async def tools_beside_skills(plan: Plan) -> list[str]:
    """The plan's server-side tools, less those that come and go with its skills."""
    bare_model = PublicModel(plan.model, (Way(plan.targets[0]),))
    brought = {tool.name for tool in await offer_tools((), bare_model, plan.skills, Caller())}
    return [tool.name for tool in plan.server_tools if tool.name not in brought]


async def still_usable(names: Sequence[str], caller: Caller) -> list[str]:
    specs = (await toolbox.get()).specs
    return [name for name in names if name in specs and caller.may_use_tool(name)]
