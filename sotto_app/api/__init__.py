"""The HTTP interfaces: the OpenAI protocol at /v1, and management at /api."""
