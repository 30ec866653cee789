"""Who may call, within which limits, and which upstream serves the call."""
