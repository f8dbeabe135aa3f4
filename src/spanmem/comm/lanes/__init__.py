"""The lanes: the ways in which one buffer can travel from one rank to another.

``protocol.py`` has the interface. From the fastest to the slowest, the lanes are ``mapped`` (GPU to
GPU within a host), ``direct`` (host memory within a host), ``ring`` (anything within a host),
``nccl`` (GPU to GPU between hosts) and ``network`` (anything, over the transport).
"""
