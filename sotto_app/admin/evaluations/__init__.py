"""Test sets, their cases, and evaluations."""

from sotto_app.admin.evaluations import cases, evaluations, sets

__all__ = ["cases", "evaluations", "sets"]
