"""Looking after an installation: starting and stopping it, watching it, and tidying it."""
