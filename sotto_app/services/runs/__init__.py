"""Runs, from a request to a stored trace.

Starting:  `starting` finds a repeat (`idempotency`) or has `planning` make a `planned` run.
Carrying:  `foreground` while a client waits. Else `background` queues it for `services.workers`.
Owning:    `leases` has every change of owner, and each process's `keeper` renews and sweeps.
Following: `following` gives a run's steps as `storage` commits them.
"""
