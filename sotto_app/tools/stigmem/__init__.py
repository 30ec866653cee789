"""Memory: five tools over a Stigmem node's HTTP API."""
