"""The SKILL.md format, and matching skills to requests."""
