"""Token counts, and their sums over the calls of a run."""

from dataclasses import dataclass

from sotto_app.core.messages import Json


@dataclass(frozen=True, slots=True)
class Usage:
    prompt: int = 0
    completion: int = 0  # reasoning included
    reasoning: int = 0
    cached: int = 0

    @property
    def total(self) -> int:
        return self.prompt + self.completion

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.prompt + other.prompt,
            self.completion + other.completion,
            self.reasoning + other.reasoning,
            self.cached + other.cached,
        )

    @classmethod
    def from_openai(cls, usage: Json) -> "Usage":
        prompt = _count(usage, "prompt_tokens")
        stated = _count(usage, "completion_tokens")
        # Gemini counts reasoning in the total alone.
        completion = max(stated, _count(usage, "total_tokens") - prompt)
        reasoning = _count(usage.get("completion_tokens_details"), "reasoning_tokens")
        cached = _count(usage.get("prompt_tokens_details"), "cached_tokens")
        cached = cached or _count(usage, "prompt_cache_hit_tokens")
        return cls(prompt, completion, reasoning or completion - stated, cached)

    def as_openai(self) -> Json:
        return {
            "prompt_tokens": self.prompt,
            "completion_tokens": self.completion,
            "total_tokens": self.total,
            "prompt_tokens_details": {"cached_tokens": self.cached},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning},
        }


def _count(counts: object, name: str) -> int:
    value = counts.get(name) if isinstance(counts, dict) else None
    return value if isinstance(value, int) and 0 <= value < 2**31 else 0
