"""From a skill's bad answers to a tested draft of it."""
