"""The rules of a run. Standard library only, and no I/O."""
