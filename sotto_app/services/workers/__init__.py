"""Workers: the processes that carry background runs."""
