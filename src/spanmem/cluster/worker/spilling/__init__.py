"""Decides which of a worker's results leave memory or come back, and when a task may start.

Start with `evictor.py`, which frees memory for any thread that is short of it, in the order that
`eviction_policy.py` takes from Dask's queue. `spiller.py` keeps the limits in the background, and
brings tasks' inputs back. `admission.py` lets a task wait for others to end.
"""
