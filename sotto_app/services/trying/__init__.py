"""Running a run again in another way, and comparing the two."""
