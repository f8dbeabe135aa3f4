"""Starts Dask workers on this machine's GPUs, with dask-cuda's interface.

There are three entries: `LocalCUDACluster` (`local.py`), `CUDAWorker` (`cuda_worker.py`) and
`worker_spec` (`spec.py`). All go the same way, so start with `planner.py`: it checks the options
(`options.py`), gives each worker a GPU and budgets (`budgets.py`), and describes the worker to a
nanny (`nanny.py`). `worker/` is what then runs inside the worker's process.
"""
