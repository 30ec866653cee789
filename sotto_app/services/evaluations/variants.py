"""The ways of answering that an evaluation compares."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from sotto_app.core.messages import Json

NO_SKILLS = "none"
MATCHED_SKILLS = "auto"


@dataclass(frozen=True, slots=True)
class Variant:
    model: str
    effort: str = ""  # empty: the model's own setting
    skills: Sequence[str] | None = None  # None: by matching
    mode: str = ""
    samples: int = 0  # 0: the model's own setting

    @property
    def has_no_skills(self) -> bool:
        return self.skills is not None and not self.skills

    @property
    def is_plain(self) -> bool:
        return self.effort == "none" and self.has_no_skills and self.samples <= 1

    @property
    def thinking(self) -> Json:
        given = {"effort": self.effort, "mode": self.mode, "samples": self.samples}
        return {name: value for name, value in given.items() if value}

    @property
    def label(self) -> str:
        if self.is_plain:
            return f"{self.model}, plain"
        efforts = {"": "usual effort", "none": "no thinking"}
        effort = efforts.get(self.effort, f"{self.effort} effort")
        skills = "matched skills" if self.skills is None else " + ".join(self.skills) or "no skills"
        samples = f"{self.samples} samples" if self.samples > 1 else ""
        return ", ".join(filter(None, [self.model, effort, self.mode, samples, skills]))


def combine(
    models: Sequence[str],
    efforts: Sequence[str] = (),
    skills: Sequence[str] = (),
    samples: Sequence[int] = (),
    mode: str = "",
    plain: bool = False,
) -> list[Variant]:
    """Every combination, the baseline first. Each of `skills` is "none", "auto" or "a,b@2"."""
    variants = [Variant(models[0], "none", (), samples=1)] if plain else []
    ways = product(models, efforts or [""], skills or [MATCHED_SKILLS], samples or [0])
    for model, effort, names, count in ways:
        thinks = effort != "none"
        variants.append(Variant(model, effort, _named(names), mode if thinks else "", count))
    return variants


def _named(text: str) -> tuple[str, ...] | None:
    if text == MATCHED_SKILLS:
        return None
    return () if text == NO_SKILLS else tuple(text.replace(",", " ").split())
