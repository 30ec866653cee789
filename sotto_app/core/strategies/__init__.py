"""The registry of strategies: the ways in which Sotto has a model think before it answers."""

from collections.abc import Callable

from sotto_app.core.strategies.as_sent import AsSent
from sotto_app.core.strategies.base import Strategy
from sotto_app.core.strategies.native import HiddenNative, VisibleNative
from sotto_app.core.strategies.off import Off
from sotto_app.core.strategies.prompted import Prompted
from sotto_app.core.strategies.revising import Revising
from sotto_app.core.strategies.staged import Staged
from sotto_app.core.strategies.voting import Voting

STRATEGIES: dict[str, Strategy] = {
    "prompted": Prompted(),
    "visible_native": VisibleNative(),
    "hidden_native": HiddenNative(),
    "staged": Staged(),
    "off": Off(),
    "as_sent": AsSent(),
}

# Strategies that wrap another, innermost first. Each is named by the field of `ThinkingConfig` that
# asks for it, by differing from its default.
WRAPPERS: dict[str, Callable[[Strategy], Strategy]] = {"samples": Voting, "revisions": Revising}
