"""The admin's pages. Importing a module registers its pages."""

from sotto_app.admin import skills

__all__ = ["skills"]
