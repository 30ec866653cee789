"""The management API, served by stock Django."""
