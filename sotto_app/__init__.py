"""Sotto as a library. Importing it loads only the standard library."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sotto_app.core.outcome import AnswerDelta, ThinkingDelta, ToolCall
    from sotto_app.core.plan import ThinkingConfig
    from sotto_app.runtime.engine import ThinkingEngine, ThinkingResult
    from sotto_app.runtime.stigmem_adapter import STIGMEM_TOOLS, StigmemOpenAIToolsAdapter
    from sotto_app.skills.bundle import load_skills
    from sotto_app.skills.matching import match_skills
    from sotto_app.skills.skill import Skill

__version__ = "0.2.0"

__all__ = [
    "STIGMEM_TOOLS",
    "AnswerDelta",
    "Skill",
    "StigmemOpenAIToolsAdapter",
    "ThinkingConfig",
    "ThinkingDelta",
    "ThinkingEngine",
    "ThinkingResult",
    "ToolCall",
    "__version__",
    "load_skills",
    "match_skills",
]

# Each name is imported when it is first used, so a program pays only for the parts that it needs.
_MODULES = {
    "AnswerDelta": "core.outcome",
    "ThinkingDelta": "core.outcome",
    "ToolCall": "core.outcome",
    "ThinkingConfig": "core.plan",
    "ThinkingEngine": "runtime.engine",
    "ThinkingResult": "runtime.engine",
    "STIGMEM_TOOLS": "runtime.stigmem_adapter",
    "StigmemOpenAIToolsAdapter": "runtime.stigmem_adapter",
    "load_skills": "skills.bundle",
    "match_skills": "skills.matching",
    "Skill": "skills.skill",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
