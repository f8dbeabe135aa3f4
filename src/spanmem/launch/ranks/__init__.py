"""What runs inside a rank of a `Session`, and the messages that it exchanges with its caller.

Start with `server.py`, the loop that joins the other ranks and then runs jobs. It runs either as a
process's main thread (`child_process.py`), or on a thread in a Dask worker or a Ray actor
(`hosted.py`, `dask_extension.py`).
"""
