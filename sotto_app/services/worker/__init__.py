"""The worker process, which executes background runs and jobs."""
