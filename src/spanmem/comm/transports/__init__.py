"""The transports, which carry control messages and host memory between ranks and notice their loss.

``protocol.py`` has the interface, which ``sockets.py``, ``mpi.py`` and ``dask.py`` implement. The
other files are the parts of the socket transport, which the launchers use too, and the server that
passes file descriptors within a host.
"""
