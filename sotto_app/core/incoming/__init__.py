"""From what an upstream sends back to events and steps."""
