"""Defining, offering and calling server-side tools."""
