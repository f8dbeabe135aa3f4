"""Graphs in distributed tensors, and the sampling of their neighbourhoods.

Start with `graph` and `hetero`, the public classes, whose sampling methods are in `base`.

- ``storage/``: what a graph consists of, and which values it accepts.
- ``construction/``: from edge lists to CSR tensors that are partitioned by target.
- ``checkpoint/``: saving and loading.
- ``sampling/``: the neighbour sampler, and link prediction's negatives.
"""
