"""Starts the ranks of a job, or makes this process one of them.

There are two entries. `session.py` has `Session` and `run`, which start ranks and send them
functions to call, through `driver.py`. `attach.py` has `init`, for a process that torchrun, MPI or
Slurm started.

- `launchers/` starts and stops ranks: as local processes, in Dask workers, or as scripts.
- `ranks/` is what runs inside a session's rank, and the messages that it exchanges with its caller.
- `rendezvous/` lets new ranks find each other and connect. Both entries end there, in `join_job`.
- `topology/` decides which GPU and how much memory each rank gets.
"""
