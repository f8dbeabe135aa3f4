"""The operators that run as kernels, one folder each. They know flat columns, but no batches.

In a folder, ``__init__.py`` allocates the results and launches the kernels, ``kernels.cu`` holds
the CUDA kernels, and ``cpu.py`` the Numba kernels with the same names and arguments. Where the
devices need different steps, ``cuda.py`` has the GPU's. ``structs.py`` has the structs that the
kernels take, as named tuples. aggregate/ is a short one to read first.

- aggregate/: sums, counts and extremes by group.
- codec/: compression of pieces.
- compute/: arithmetic, comparison, logic and casts.
- copies/: many copies in one launch.
- hash/: the hash of keys, which is a stored format.
- hashtable/: the hash table for joins and group-by, and a Bloom filter.
- partition/: the shuffle's hash partition.
- sort/: sort order, and binary search.
- string_views/: Arrow's string views to and from offsets.
- take/: gather, and selection vectors.

The files beside the folders have what several of them share, such as reading offsets.

Kernels tell types apart at run time, which costs nothing beside the memory traffic, so that one
compilation serves all types.
"""
