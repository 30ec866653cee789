import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django.core.management.commands import dumpdata


class Command(dumpdata.Command):
    """Django's command, with a file that only its owner can read, since it holds every prompt."""

    def handle(self, *app_labels: str, **options: Any) -> None:
        with write_privately(options["output"]):
            super().handle(*app_labels, **options)


@contextmanager
def write_privately(path: str | os.PathLike[str] | None) -> Iterator[None]:
    """Let only the owner read the file that a command writes. No path means standard output."""
    output = path or 1  # the descriptor of standard output
    # The file exists if it is being overwritten, or if the shell has created it.
    if os.path.isfile(output):  # noqa: PTH113  A Path cannot hold a descriptor.
        with suppress(PermissionError):  # Another user's file, or a disk without modes.
            os.chmod(output, 0o600)  # noqa: PTH101
    earlier = os.umask(0o077)
    try:
        yield
    finally:
        os.umask(earlier)
