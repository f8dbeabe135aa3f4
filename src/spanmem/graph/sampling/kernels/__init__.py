"""The sampler's CUDA and CPU kernels, and the Python that launches them.

Start with `structs`, which describes their arguments, and then kernels.cu. `cpu` has the same
kernels in Numba, and both devices draw the same edges for the same random seed.
"""
