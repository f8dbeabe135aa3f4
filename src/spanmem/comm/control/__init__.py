"""The control plane: messages between ranks, failures, and waits that cannot hang.

Start with ``communicator.py``. Code blocks by giving it a `Wait`, which the deadlock detector and
the watchdog look into while it lasts.
"""
