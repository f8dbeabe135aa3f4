"""Puts RMM, and with it cuDF, under a worker's budget."""

import importlib.util
import os
from typing import Any

from distributed.protocol import dask_deserialize, dask_serialize
from distributed.protocol.cuda import cuda_deserialize, cuda_serialize

from spanmem.cluster.worker.config import RmmConfig
from spanmem.device.gpu import Gpu
from spanmem.errors import OutOfMemory
from spanmem.memory.budgets import Budgets
from spanmem.memory.buffer import Tier
from spanmem.memory.rmm_pool import RmmPool, resource_over
from spanmem.runtime.runtime import Runtime


def make_runtime_with_rmm(
    config: RmmConfig, budgets: Budgets, gpu: Gpu, spill_dir: str | None, worker_name: object
) -> Runtime:
    """Return a GPU runtime that shares one budget with RMM, if that is installed.

    Either RMM allocates from spanmem's pool, or spanmem from the resource that ``config`` asks for.
    """
    if not importlib.util.find_spec("rmm"):
        return Runtime(budgets, gpu, spill_dir)
    import rmm

    if config.replaces_the_pool:
        base = _base_resource(config, budgets.device)
        limiter = rmm.mr.LimitingResourceAdaptor(base, budgets.device)
        resource = _with_logging_and_tracking(limiter, config, worker_name)
        runtime = Runtime(budgets, gpu, spill_dir, RmmPool(budgets.device, gpu, resource, limiter))
        resource = rmm.mr.FailureCallbackResourceAdaptor(
            resource, lambda nbytes: _spill_to_fit(runtime, nbytes)
        )
    else:
        runtime = Runtime(budgets, gpu, spill_dir)
        base = resource_over(gpu, runtime.memory.allocate)
        resource = _with_logging_and_tracking(base, config, worker_name)
    rmm.mr.set_current_device_resource(resource)
    runtime.memory.counted_resource = resource
    if "cupy" in config.libraries:
        from rmm.allocators.cupy import rmm_cupy_allocator

        gpu.cupy.cuda.set_allocator(rmm_cupy_allocator)
    if "torch" in config.libraries:
        import torch
        from rmm.allocators.torch import rmm_torch_allocator

        torch.cuda.memory.change_current_allocator(rmm_torch_allocator)
    return runtime


def flush_log() -> None:
    """Flush RMM's log, since a worker's process ends without running RMM's destructors."""
    import rmm

    resource = rmm.mr.get_current_device_resource()
    while resource is not None:
        if isinstance(resource, rmm.mr.LoggingResourceAdaptor):
            resource.flush()
        resource = getattr(resource, "upstream_mr", None)


def enable_cudf_spilling(statistics: int) -> None:
    """Turn on cuDF's own spilling, and have Dask pickle cuDF's objects."""
    import cudf

    cudf.set_option("spill", True)
    cudf.set_option("spill_stats", statistics)
    # Its Dask serialisers would tie every buffer that they send to the GPU. Its pickles do not.
    for dispatch in (cuda_serialize, cuda_deserialize, dask_serialize, dask_deserialize):
        for package in ("cudf", "dask_cudf"):
            dispatch.register_lazy(package, lambda: None)


def _base_resource(config: RmmConfig, budget: int) -> Any:
    """Return the RMM resource that the options ask for."""
    import rmm

    if config.async_alloc:
        threshold = budget if config.release_threshold is None else config.release_threshold
        return rmm.mr.CudaAsyncMemoryResource(config.initial_pool_size, threshold)
    base = rmm.mr.ManagedMemoryResource() if config.managed_memory else rmm.mr.CudaMemoryResource()
    if config.initial_pool_size is None:
        return base
    return rmm.mr.PoolMemoryResource(base, config.initial_pool_size, budget // 256 * 256)


def _with_logging_and_tracking(resource: Any, config: RmmConfig, worker_name: object) -> Any:
    import rmm

    if config.log_directory:
        label = os.getpid() if worker_name is None else os.path.basename(str(worker_name))
        path = os.path.join(config.log_directory, f"rmm_log_{label}.txt")
        resource = rmm.mr.LoggingResourceAdaptor(resource, path)
    return rmm.mr.TrackingResourceAdaptor(resource) if config.track_allocations else resource


def _spill_to_fit(runtime: Runtime, nbytes: int) -> bool:
    """Spill until ``nbytes`` fit, and return whether RMM should try its allocation again.

    Only a trial allocation shows that they fit, because a pool's free bytes may be scattered.
    """
    try:
        runtime.memory.allocate(Tier.DEVICE, nbytes)
    except (OutOfMemory, OSError):
        return False
    runtime.memory.pools[Tier.DEVICE].collect()
    return True
