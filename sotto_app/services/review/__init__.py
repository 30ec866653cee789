"""Reading stored runs: finding, telling, rating, counting and exporting them."""
