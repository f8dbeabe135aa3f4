"""The calls by which ranks exchange values: barriers, gathers, reductions, and messages.

Start with ``values.py``. Each collective there is a few rounds of a `CollectiveCall` (``call.py``),
on values that ``serialization.py`` has turned into a header and spillable frames. ``consistency``,
``ranks`` and ``row_ranges`` are what the packages above share in using them.
"""
