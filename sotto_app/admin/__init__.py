"""The admin's pages. Importing a module registers its pages."""

from sotto_app.admin import review, skills, tools

__all__ = ["review", "skills", "tools"]
