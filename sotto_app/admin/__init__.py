"""The admin's pages. Importing a module registers its pages."""

from sotto_app.admin import skills, tools

__all__ = ["skills", "tools"]
