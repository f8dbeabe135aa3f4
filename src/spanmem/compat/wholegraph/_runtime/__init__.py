"""Starts WholeGraph's interface in a process, and gives it communicators.

Start reading at ``startup.py``. It records the process's rank in ``world.py``, and the ranks meet
through ``rendezvous.py`` when ``groups.py`` is first asked for a communicator.
"""
