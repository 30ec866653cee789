"""The loop, the upstream client and the library engine."""
