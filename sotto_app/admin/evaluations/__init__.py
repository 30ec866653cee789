"""Test sets, their cases, evaluations and judges."""

from sotto_app.admin.evaluations import cases, judges, pages

__all__ = ["cases", "judges", "pages"]
