"""Which upstream serves a model, and calling that upstream."""
