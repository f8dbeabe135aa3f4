"""Starts, watches and stops ranks, from the caller's side.

Start with `interface.py`, whose `Launcher` is all that a session needs. `local.py` implements it
with child processes, and `remote.py` with the processes of Dask (`dask.py`) or Ray (`spanmem.ray`).
`scripts.py` serves ``spanmem run``, whose ranks are whole programs and belong to no session.
"""
