"""Starts Dask workers on this machine's GPUs, with dask-cuda's interface."""
