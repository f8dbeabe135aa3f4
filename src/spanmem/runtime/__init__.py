"""What operators run on: a rank's `Runtime`, and the `Work` that holds one operator's memory.

Start with ``runtime.py``, then ``work.py``. ``buffer_access.py`` and ``array_buffers.py`` move
bytes between spillable buffers and arrays. ``regions.py`` has the memory of stores.
"""
