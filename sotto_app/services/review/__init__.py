"""Reading stored runs: search, timelines, comparisons, statistics and exports."""
