"""The field checks, which live in `core` since stored thinking defaults use them too."""

from sotto_app.core.fields import *  # noqa: F403
