"""Lets newly started processes find each other, and turns them into the ranks of one job.

Starting has two parts. Ranks first exchange their descriptions and addresses through a slow
`Rendezvous` (`interface.py`), over sockets, MPI or their session. Then they connect directly, and
need the rendezvous no more. Start with `bootstrap.py`, which does both.
"""
