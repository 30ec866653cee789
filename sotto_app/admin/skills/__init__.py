"""The workshop in which skills are written, tried, compared, imported and exported."""

from sotto_app.admin.skills import catalogue

__all__ = ["catalogue"]
