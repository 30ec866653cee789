"""Bring the rows that 0.1.0 stored to the form that 0.2.0 reads.

Runs are committed in batches, and each operation is safe to repeat, so an interrupted migration
goes on where it stopped.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit
from uuid import UUID

from django.db import migrations, transaction
from django.db.models import Exists, OuterRef

BATCH = 200
NO_ANSWER = "The tool calls ran out before the model reached an answer."


@dataclass
class Turn:
    position: int
    data: dict[str, Any]
    outputs: list[Any] = field(default_factory=list)

    def list_outputs(self, *types: str) -> list[Any]:
        is_complete = len(self.outputs) == self.data["produced"]
        return [step for step in self.outputs if is_complete and step.type in types]


def upgrade_runs(apps: Any, editor: Any) -> None:
    """Give each plan its version, and each completed run its outcome.

    0.1.0 worked out a reply again each time that it was read. Its rules for that are frozen here.
    """
    runs = apps.get_model("sotto_app", "Run").objects.order_by("id")
    last = UUID(int=0)
    while batch := list(runs.filter(id__gt=last).values_list("id", "plan")[:BATCH]):
        last = batch[-1][0]
        if ids := [id for id, plan in batch if "version" not in plan]:
            with transaction.atomic():
                for run in runs.filter(id__in=ids).select_related("setup").iterator(20):
                    changes = {"plan": {"version": 1} | run.plan}
                    if run.status == "completed":
                        changes["outcome"] = build_outcome(run, list(run.steps.all()))
                    runs.filter(id=run.id).update(**changes)


def build_outcome(run: Any, steps: list[Any]) -> dict[str, Any] | None:
    branches: dict[int, list[Turn]] = defaultdict(list)
    notices = {}
    for step in steps:
        data = step.body.get("data", {})
        if step.type == "model_call":
            branches[step.branch].append(Turn(step.position, data))
        elif step.type == "notice":
            notices[data["kind"]] = data
        elif step.type in ("thinking", "answer", "remark", "tool_call") and branches[step.branch]:
            turn = branches[step.branch][-1]
            if len(turn.outputs) != turn.data["produced"]:
                turn.outputs.append(step)
    if not branches[0]:
        return None
    replies = branches
    if run.plan["thinking"]["samples"] > 1:
        replies = pick_sample(branches, notices.get("chosen", {}).get("sample", 0))
    return {
        "choices": [build_choice(run, n, replies[n], "limit" in notices) for n in sorted(replies)]
    }


def pick_sample(branches: dict[int, list[Turn]], chosen: int) -> dict[int, list[Turn]]:
    """Return the chosen sample's turns, after the tool rounds that it shares with branch 0."""
    shared = list(branches[0]) if chosen else []
    while shared and not shared[-1].list_outputs("tool_call"):
        shared.pop()
    return {chosen: shared + branches[chosen]}


def build_choice(run: Any, branch: int, turns: list[Turn], hit_limit: bool) -> dict[str, Any]:
    thinking, setup = run.plan["thinking"], run.setup.body
    turns = [turn for turn in turns if turn.data["purpose"] != "choose"]
    made = turns[-1].list_outputs("tool_call")
    calls = [step.position for step in made if is_client_tool(setup, step.body.get("name", ""))]
    has_no_rounds = bool(setup["server_tools"]) and thinking["max_tool_iterations"] <= 0
    has_text = bool(turns[-1].list_outputs("answer", "remark"))
    stand_in, finish = "", turns[-1].data["finish"] or "stop"
    if turns[-1].data["purpose"] == "think" or (made and not calls):
        finish = "length"
    elif calls and finish != "length":
        finish = "tool_calls"
    elif not has_text and not calls and (hit_limit or has_no_rounds):
        stand_in, finish = NO_ANSWER, "length"
    return {
        "branch": branch,
        "finish": finish,
        "turns": [turn.position for turn in turns],
        "calls": calls,
        "with_remarks": run.plan["streamed"] and thinking["samples"] == 1,
        "stand_in": stand_in,
    }


def is_client_tool(setup: dict[str, Any], name: str) -> bool:
    if not setup["server_tools"]:
        return True
    offered = {
        (tool.get("function") or tool.get("custom") or {}).get("name") for tool in setup["tools"]
    }
    return name in offered - {tool["name"] for tool in setup["server_tools"]}


def queue_runs(apps: Any, editor: Any) -> None:
    """Queue the runs of stored conversations, for a worker to add to their sessions' totals."""
    Run, SessionRun = (apps.get_model("sotto_app", name) for name in ("Run", "SessionRun"))
    others = Run.objects.filter(conversation=OuterRef("conversation")).exclude(id=OuterRef("id"))
    ended = Run.objects.filter(Exists(others), status__in=("completed", "failed", "cancelled"))
    ids, last = ended.order_by("id").values_list("id", flat=True), UUID(int=0)
    while batch := list(ids.filter(id__gt=last)[:BATCH]):
        rows = [SessionRun(run_id=id, is_counted=False) for id in batch]
        SessionRun.objects.bulk_create(rows, ignore_conflicts=True)
        last = batch[-1]


def grant_all_tools(apps: Any, editor: Any) -> None:
    """Keep what each key had: an empty list of tools used to allow all of them."""
    keys = apps.get_model("sotto_app", "ApiKey").objects
    ids = [pk for pk, tools in keys.values_list("pk", "allowed_tools").iterator() if not tools]
    for start in range(0, len(ids), BATCH):
        keys.filter(pk__in=ids[start : start + BATCH]).update(allowed_tools=["*"])


def use_messages_api(apps: Any, editor: Any) -> None:
    """Move what was set up for Anthropic's OpenAI-compatible endpoint to the Messages API."""
    Upstream, Model = (apps.get_model("sotto_app", name) for name in ("Upstream", "Model"))
    for upstream in Upstream.objects.exclude(provider="anthropic"):
        if urlsplit(upstream.base_url).hostname == "api.anthropic.com":
            Upstream.objects.filter(pk=upstream.pk).update(provider="anthropic")
    # That endpoint hid the thinking, which a check of the model may have saved as its strategy.
    others = Upstream.objects.exclude(provider="anthropic")
    hidden = Model.objects.filter(strategy="hidden_native", routes__upstream__provider="anthropic")
    hidden.exclude(routes__upstream__in=others).update(strategy="")


def split_reviewers(apps: Any, editor: Any) -> None:
    """Move approving out of the Reviewer group, into an Approver group that its members join."""
    groups = apps.get_model("auth", "Group").objects
    reviewer = groups.filter(name="Reviewer", permissions__codename="change_run").first()
    # A group of that name that an operator made could give the members more than they had.
    if reviewer is None or groups.filter(name="Approver").exists():
        return
    approver = groups.create(name="Approver")
    approver.permissions.set(reviewer.permissions.filter(codename__in=["view_run", "change_run"]))
    approver.user_set.set(reviewer.user_set.all())
    reviewer.permissions.remove(*reviewer.permissions.filter(codename="change_run"))


class Migration(migrations.Migration):
    atomic = False
    dependencies = [
        ("sotto_app", "0003_tables_for_0_2"),
        ("auth", "0012_alter_user_first_name_max_length"),
    ]
    operations = [
        migrations.RunPython(upgrade_runs),
        migrations.RunPython(queue_runs),
        migrations.RunPython(grant_all_tools, atomic=True),
        migrations.RunPython(use_messages_api, atomic=True),
        migrations.RunPython(split_reviewers, atomic=True),
    ]
