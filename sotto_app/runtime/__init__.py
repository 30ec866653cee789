"""The loop, its shells, the upstream client and the library engine."""
