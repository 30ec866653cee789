"""Editing, importing and choosing skills."""
