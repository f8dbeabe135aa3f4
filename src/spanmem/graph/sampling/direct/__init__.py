"""Sampling of a graph that this rank's kernels can reach, with no wait between hops.

Start with `sampler`. It keeps a `workspace` for each kind of call, which runs a `program`.
"""
