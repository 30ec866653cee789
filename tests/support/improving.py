"""A skill that lacks a rule, and a script that answers with it, judges and proposes edits."""

import json

from sotto_app.models import Improvement, Rating, Skill
from sotto_app.services.improvements import jobs
from tests.support.environment import eventually
from tests.support.upstream import Say

SKILL = {"name": "refunds", "description": "Refunds.", "keywords": ["refund"], "body": "Be brief."}
RULE = "State the 30-day limit."
NOTE = "It leaves out the 30 days."
THINGS = "kettle lamp sofa drill scarf tent piano bike radio vase clock mirror rug oven desk"


def ask(thing):
    return f"Could I get a refund for my {thing}?"


def read_material(body):
    return json.JSONDecoder().raw_decode(body["messages"][1]["content"])[0]


def get_role(body):
    if form := body.get("response_format"):
        return form["json_schema"]["name"]
    if "Do not answer yet" in str(body):
        return "think"
    return "judge" if "You grade" in body["messages"][0]["content"] else "answer"


class Models:
    """Proposes `rules` in turn. A rule may be a function of the requests that the proposer saw.

    The answer has the limit under RULE, or if the skill holds the request itself. Under
    "Be rude." it contradicts the good answers.
    """

    def __init__(self, *rules):
        self.rules = list(rules or [RULE])

    def __call__(self, body):
        return getattr(self, get_role(body))(body)

    def think(self, body):
        return Say("Hm.")

    def answer(self, body):
        text, request = str(body["messages"]), body["messages"][1]["content"].split("\n")[0]
        if "refund form" in request:
            return Say("Go away." if "Be rude." in text else "It is on our site.")
        knows = RULE in text or text.count(request) > 1
        return Say("Yes, within 30 days." if knows else "Yes.")

    def judge(self, body):
        material = read_material(body)
        wanted = "30 days" if "30 days" in material["criterion"] else "on our site"
        return Say("PASS Good." if wanted in material["answer"] else f"FAIL It lacks {wanted}.")

    def causes(self, body):
        numbers = [case["number"] for case in read_material(body)["cases"]]
        return Say(json.dumps({"causes": [{"cause": "No limit is given.", "cases": numbers}]}))

    def edit(self, body):
        rule = self.rules.pop(0) if len(self.rules) > 1 else self.rules[0]
        if callable(rule):
            rule = rule([case["conversation"][-1]["text"] for case in read_material(body)["cases"]])
        return Say(json.dumps({"reason": "Users need the limit.", "rule": rule, "replaces": ""}))


def memorise(requests):
    return "\n".join(f"If asked “{request}”, say 30 days." for request in requests)


def quote_and_fix(requests):
    return f"{RULE} For example: {requests[0]}"


def rate_runs(client, requests, score=1, note=NOTE, **fields):
    ids = [client.chat(request, skills=["refunds"], **fields).run_id for request in requests]
    for run_id in ids:
        Rating.objects.create(run_id=run_id, score=score, note=note)
    return ids


def list_requests(count):
    return list(map(ask, THINGS.split()[:count]))


def begin(**options):
    options = {"author": "ann", "spending_cap": None} | options
    return jobs.start_improvement(Skill.objects.get(name="refunds"), jobs.Options(**options))


def wait_for(improvement):
    ended = Improvement.objects.filter(pk=improvement.pk).exclude(status__in=Improvement.UNFINISHED)
    return eventually(ended.first, 30)


def improve(**options):
    return wait_for(begin(**options))
