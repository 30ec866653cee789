"""The catalogue of skills for agents: a well-known index, and an MCP endpoint."""
