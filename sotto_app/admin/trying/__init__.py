"""The playground, forks and comparisons. They have no model, so `urls` routes them."""
