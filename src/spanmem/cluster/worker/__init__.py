"""What runs inside a Dask worker: a store of task results that spills through the rank's runtime.

Start with `store.py`, which replaces the worker's ``data``. `startup.py` sets the process up, and
`spilling_worker.py` keeps the event loop from ever waiting for memory.

- `results/` knows one result: how to find its arrays, freeze it, thaw it and send it.
- `spilling/` knows them all: which to evict or prefetch, and when a task may start.
"""
