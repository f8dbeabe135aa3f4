"""Samples the subgraph around a batch's seeds, with the sampler of `spanmem.graph`.

Start reading at ``sampler.py``. ``options.py`` checks the arguments that say how to sample.
"""
