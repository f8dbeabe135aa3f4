"""What the tasks of a merge do, in pandas, once equal keys share a partition.

Start reading at ``join.py``, which lays out one partition of the result. ``matching.py`` pairs the
rows, ``sides.py`` takes them from each input, and ``coalescing.py`` makes one column of two keys.
``unmatched.py`` has the first pass over the keys that settles an outer join's dtypes.
"""
