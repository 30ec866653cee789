"""The OpenAI protocol, served on the event loop."""
