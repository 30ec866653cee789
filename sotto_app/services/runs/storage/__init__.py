"""A run's stored form.

Writing: a run's `journal` hands each `change` to the one `writer`, which commits it by `store`.
Reading: `plans` and `earlier`. Deleting: `retention`, `orphans` and `textless`.
"""
