"""The HTTP interfaces: the client dialects at /v1, and management at /api."""
