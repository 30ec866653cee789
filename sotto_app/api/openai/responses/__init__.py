"""The Responses API: a second encoding of the same runs."""
