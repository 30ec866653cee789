"""Running server-side tools, and the clients that they use. Nothing here needs Django."""
