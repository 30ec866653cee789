"""The kinds of server-side tool, and how a call to one is made."""
