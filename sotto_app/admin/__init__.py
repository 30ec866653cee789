"""The admin's pages. Importing a module registers its pages."""

from sotto_app.admin import evaluations, gateway, review, skills, tools

__all__ = ["evaluations", "gateway", "review", "skills", "tools"]
