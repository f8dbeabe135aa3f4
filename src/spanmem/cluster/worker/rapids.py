"""Puts RMM, and with it cuDF, under a worker's budget."""

import importlib.util
import os
from typing import Any

from distributed.protocol import dask_deserialize, dask_serialize
from distributed.protocol.cuda import cuda_deserialize, cuda_serialize

from spanmem.cluster.worker.config import RmmConfig, WorkerConfig
from spanmem.device.gpu import Gpu
from spanmem.errors import OutOfMemory
from spanmem.memory.budgets import Budgets
from spanmem.memory.buffer import Tier
from spanmem.memory.pools.rmm_pool import RmmPool, resource_over
from spanmem.runtime.runtime import Runtime


def manager_with_rmm(
    plan: WorkerConfig, budgets: Budgets, gpu: Gpu, folder: str | None, name: object
) -> Runtime:
    """Either RMM draws on spanmem's pool, or spanmem on the one that the plan asks RMM for."""
    if not importlib.util.find_spec("rmm"):
        return Runtime(budgets, gpu, folder)
    import rmm

    if plan.rmm.replaces_the_pool:
        meter = rmm.mr.LimitingResourceAdaptor(_base(plan.rmm, budgets.device), budgets.device)
        resource = _watched(meter, plan.rmm, name)
        runtime = Runtime(budgets, gpu, folder, RmmPool(budgets.device, gpu, resource, meter))
        resource = rmm.mr.FailureCallbackResourceAdaptor(resource, lambda n: _make_room(runtime, n))
    else:
        runtime = Runtime(budgets, gpu, folder)
        resource = _watched(resource_over(gpu, runtime.memory.allocate), plan.rmm, name)
    rmm.mr.set_current_device_resource(resource)
    runtime.memory.counted_resource = resource
    if "cupy" in plan.rmm.libraries:
        from rmm.allocators.cupy import rmm_cupy_allocator

        gpu.cupy.cuda.set_allocator(rmm_cupy_allocator)
    if "torch" in plan.rmm.libraries:
        import torch
        from rmm.allocators.torch import rmm_torch_allocator

        torch.cuda.memory.change_current_allocator(rmm_torch_allocator)
    return runtime


def flush_log() -> None:
    """A worker's process ends without running RMM's destructors."""
    import rmm

    resource = rmm.mr.get_current_device_resource()
    while resource is not None:
        if isinstance(resource, rmm.mr.LoggingResourceAdaptor):
            resource.flush()
        resource = getattr(resource, "upstream_mr", None)


def let_cudf_spill(statistics: int) -> None:
    import cudf

    cudf.set_option("spill", True)
    cudf.set_option("spill_stats", statistics)
    # Its Dask serialisers would tie every buffer that they send to the GPU. Its pickles do not.
    for dispatch in (cuda_serialize, cuda_deserialize, dask_serialize, dask_deserialize):
        for package in ("cudf", "dask_cudf"):
            dispatch.register_lazy(package, lambda: None)


def _base(plan: RmmConfig, budget: int) -> Any:
    import rmm

    if plan.async_alloc:
        threshold = budget if plan.release_threshold is None else plan.release_threshold
        return rmm.mr.CudaAsyncMemoryResource(plan.initial_pool_size, threshold)
    base = rmm.mr.ManagedMemoryResource() if plan.managed_memory else rmm.mr.CudaMemoryResource()
    if plan.initial_pool_size is None:
        return base
    return rmm.mr.PoolMemoryResource(base, plan.initial_pool_size, budget // 256 * 256)


def _watched(resource: Any, plan: RmmConfig, name: object) -> Any:
    import rmm

    if plan.log_directory:
        label = os.getpid() if name is None else os.path.basename(str(name))
        path = os.path.join(plan.log_directory, f"rmm_log_{label}.txt")
        resource = rmm.mr.LoggingResourceAdaptor(resource, path)
    return rmm.mr.TrackingResourceAdaptor(resource) if plan.track_allocations else resource


def _make_room(runtime: Runtime, nbytes: int) -> bool:
    """Only an allocation shows that there is room, because a pool's free bytes may be scattered."""
    try:
        runtime.memory.allocate(Tier.DEVICE, nbytes)
    except (OutOfMemory, OSError):
        return False
    runtime.memory.pools[Tier.DEVICE].collect()
    return True
