"""Storing runs and their steps, and reading them back."""
