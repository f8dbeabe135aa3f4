"""Compiles, caches and calls kernels: CUDA C++ on a GPU, and Numba on a CPU.

Start with `module.KernelModule`, through which every kernel is called.
"""
