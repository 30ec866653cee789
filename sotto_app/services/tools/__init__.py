"""Server-side tools: their kinds, and the registry that offers and calls them."""
