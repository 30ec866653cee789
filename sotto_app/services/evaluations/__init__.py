"""Test sets, and measuring variants against them."""
