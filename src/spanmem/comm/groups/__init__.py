"""What collective calls run on: process groups, the progress engine, and prefetch tasks.

Start with ``runtime.py``, whose `CommRuntime` owns all of a rank's communication.
"""
