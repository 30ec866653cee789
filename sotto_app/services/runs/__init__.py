"""Runs, from a request to a stored trace.

Starting: `starting` finds a repeat (`idempotency`) or has `planning` make a `planned` run.
Carrying: `foreground` while a client waits. Else `background` queues it for `services.workers`.
Writing:  a run's `journal` hands each `change` to the `writer`, whose thread calls `store`.
Owning:   `leases` has every change of owner, and each process's `keeper` renews and sweeps.
Reading:  `plans` puts a run together again, and `following` gives its steps as they come.
"""
