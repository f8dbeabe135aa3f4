"""Budgets, pools and spilling, over device memory, host memory and the disk.

Start with ``manager.py``. A `Block` is memory at a fixed address, from one of the ``pools/``. A
`Buffer` has a block or a disk extent in one or more tiers, and ``spilling/`` moves it between them.

The accounting here survives an exception at any point. CPython raises ``KeyboardInterrupt`` and
``RecursionError`` only at a call or at the end of a loop's turn, and three rules follow from that:

- Memory is given back by a weak reference's callback that is written in C, never by ``__del__``.
- Two changes that belong together have no call between them.
- A longer change first marks its structure as torn. Whoever next finds the mark rebuilds the
  structure from the allocations that are still alive.
"""
