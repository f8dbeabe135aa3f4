"""Sampling of a graph that lies on other ranks or on the disk, one hop at a time.

Start with `sampler`, which loops over the hops. `hop` exchanges targets and edges with other ranks,
and `chooser` runs the kernels that draw.
"""
