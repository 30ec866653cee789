"""The ways of asking that are compared, and what came of each."""

from collections import Counter
from dataclasses import dataclass

ONLY_ANSWER = "Give only the final answer, with no explanation."
STEP_BY_STEP = "Think step by step, and end with the final answer."

ONLY, FREE, RULES, EVERYDAY = "Only the answer", "Free", "A skill's rules", "Everyday"


@dataclass(frozen=True)
class Setting:
    request: str
    label: str
    thinking: dict | None = None  # None asks the model itself, without Sotto.
    instruction: str = ""


SETTINGS = {
    "alone": Setting(ONLY, "Model alone", None, ONLY_ANSWER),
    "default": Setting(ONLY, "Sotto, defaults", {}, ONLY_ANSWER),
    "staged": Setting(ONLY, "Sotto, mode: staged", {"mode": "staged"}, ONLY_ANSWER),
    "vote-3": Setting(ONLY, "Sotto, samples: 3", {"samples": 3}, ONLY_ANSWER),
    "vote-5": Setting(ONLY, "Sotto, samples: 5", {"samples": 5}, ONLY_ANSWER),
    "judge-3": Setting(
        ONLY, "Sotto, samples: 3, select: judge", {"samples": 3, "select": "judge"}, ONLY_ANSWER
    ),
    "revise": Setting(ONLY, "Sotto, revisions: 1", {"revisions": 1}, ONLY_ANSWER),
    "free-alone": Setting(FREE, "Model alone"),
    "steps": Setting(FREE, "Model alone, step by step", None, STEP_BY_STEP),
    "free-default": Setting(FREE, "Sotto, defaults", {}),
    "rules-off": Setting(RULES, "Sotto, mode: off", {"mode": "off"}),
    "rules-default": Setting(RULES, "Sotto, defaults", {}),
    "rules-judge-3": Setting(
        RULES, "Sotto, samples: 3, select: judge", {"samples": 3, "select": "judge"}
    ),
    "rules-revise": Setting(RULES, "Sotto, revisions: 1", {"revisions": 1}),
    "everyday-alone": Setting(EVERYDAY, "Model alone"),
    "everyday-default": Setting(EVERYDAY, "Sotto, defaults", {}),
}
# The settings that each kind of request is compared with: plain, and step by step.
BASELINES = {
    ONLY: ("alone", "steps"),
    FREE: ("free-alone", "steps"),
    RULES: ("rules-off", ""),
    EVERYDAY: ("everyday-alone", ""),
}


@dataclass(frozen=True)
class Result:
    """One setting's replies. Every setting begins at the same case, so results pair up."""

    setting: Setting
    correct: list[bool]
    only_answers: int
    spent: Counter
