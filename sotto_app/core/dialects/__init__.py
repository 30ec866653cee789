"""The wire formats that Sotto speaks, to its clients and to upstreams."""

from functools import cached_property
from pkgutil import resolve_name
from typing import Any


class LateDialect:
    """Stands for a dialect, given as `module:Class`, whose module is imported on first use."""

    def __init__(self, class_path: str, **known: str) -> None:
        self._class_path = class_path
        vars(self).update(known)

    @cached_property
    def _dialect(self) -> Any:
        return resolve_name(self._class_path)()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dialect, name)
