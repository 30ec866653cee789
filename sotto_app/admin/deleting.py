"""Asking before a deletion in plain words."""

from collections.abc import Iterable
from typing import Any

from django.http import HttpRequest


class PlainDeletion:
    """For a ModelAdmin whose rows take along only rows that a reader has no name for.

    Django would list each of those, as in "Tool_skills object (1)".
    """

    deletion_note: str

    def get_deleted_objects(self, objs: Iterable[Any], request: HttpRequest) -> Any:
        return [f"{each} ({self.deletion_note})" for each in objs], {}, set(), []
