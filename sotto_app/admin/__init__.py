"""The admin's pages. Importing a module registers its pages."""

from sotto_app.admin import gateway, review, skills, tools

__all__ = ["gateway", "review", "skills", "tools"]
