"""The pages on which skills are written, tried, compared, imported and exported."""

from sotto_app.admin.skills import catalog, sources

__all__ = ["catalog", "sources"]
