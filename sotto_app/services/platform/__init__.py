"""What every service builds on: the database, caches, leases, metrics, timers and tasks."""
