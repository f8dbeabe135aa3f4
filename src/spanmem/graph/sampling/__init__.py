"""Neighbour sampling, on either device. docs/sampling.md is the manual.

Start with `sampler`. It checks a call's arguments (``inputs/``), and draws the sample in one of two
ways: ``direct/`` if this rank's kernels can reach the whole graph, and otherwise ``remote/``. Both
run the kernels in ``kernels/``, and `results` turns their output into a `Sample` or `Block`s.

`links` and `negatives` make the seeds for link prediction.
"""
