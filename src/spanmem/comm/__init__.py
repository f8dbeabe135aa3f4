"""How the ranks of a job reach each other.

Small *control messages* travel over a transport. Large *payloads* travel over the fastest lane
that two ranks share. From the bottom up:

- ``transports/``: sockets, MPI and Dask's comms, with authentication and heartbeats;
- ``control/``: the `Communicator`, which dispatches control messages, spreads failures, and watches
  waits for deadlocks;
- ``lanes/``: the ways to move one buffer, such as mapped GPU memory, shared memory and NCCL;
- ``transfers/``: flow control for payloads, and the queues in which messages wait to be received;
- ``groups/``: process groups, the engine that drives collective calls, and the `CommRuntime`.

Start with ``groups/runtime.py``, which puts the parts together.
"""
