"""Divides a GPU's memory between the workers on it."""

from spanmem.cluster.options import WorkerOptions
from spanmem.cluster.worker.config import RmmConfig, WorkerBudgets
from spanmem.config import Size, format_size, size_in_bytes
from spanmem.device import host
from spanmem.device.discovery import DeviceInfo
from spanmem.memory.budgets import CONTEXT_BYTES, MIN_DEVICE_BYTES

_DEFAULT_BUDGET = 0.9  # of the GPU; the rest is for libraries that allocate by themselves
_DEFAULT_SPILL_LIMIT = 0.8  # of the GPU
_RMM_ALIGNMENT = 256


def rmm_config(options: WorkerOptions, device: DeviceInfo) -> RmmConfig:
    """Return the RMM options, with their sizes in bytes for this GPU."""

    def in_bytes(size: Size | None) -> int | None:
        if size is None:
            return None
        return size_in_bytes(size, device.total_bytes) // _RMM_ALIGNMENT * _RMM_ALIGNMENT

    arguments = options.arguments
    release_threshold = None
    if arguments.rmm_release_threshold is not None:
        release_threshold = in_bytes(options.rmm_release_threshold) or 0  # here 0 is not "off"
    return RmmConfig(
        initial_pool_size=in_bytes(options.rmm_pool_size),
        maximum_pool_size=in_bytes(options.rmm_maximum_pool_size),
        managed_memory=bool(arguments.rmm_managed_memory),
        async_alloc=bool(arguments.rmm_async),
        release_threshold=release_threshold,
        log_directory=options.rmm_log_directory,
        track_allocations=bool(arguments.rmm_track_allocations),
        libraries=options.rmm_libraries,
    )


def device_budgets(
    options: WorkerOptions, device: DeviceInfo, workers: int, workers_on_host: int
) -> WorkerBudgets:
    """Return the hard budget and the spill limit for each of a GPU's ``workers``.

    A size that the user gave holds for each worker. The defaults are divided between them.
    """
    total = device.total_bytes
    rmm = rmm_config(options, device)
    pool_size = rmm.initial_pool_size or 0

    # The cap is the smaller of the two options that can set one.
    cap_name, cap = "device_memory", _device_memory(options, device)
    if not rmm.managed_memory:
        _check_fit("rmm_pool_size", pool_size, device, workers)
        _check_fit(cap_name, cap or 0, device, workers)
    if rmm.maximum_pool_size is not None and (cap is None or rmm.maximum_pool_size < cap):
        cap_name, cap = "rmm_maximum_pool_size", rmm.maximum_pool_size

    if cap is None:
        available = min(int(_DEFAULT_BUDGET * total), device.free_bytes - workers * CONTEXT_BYTES)
        budget = max(available // workers, pool_size)
        default_limit = int(_DEFAULT_SPILL_LIMIT * min(total / workers, budget / _DEFAULT_BUDGET))
        if rmm.managed_memory:  # it can overflow into host memory
            budget += host.memory_bytes() // workers_on_host
    elif pool_size > cap:
        raise ValueError(
            f"rmm_pool_size ({format_size(pool_size)}) is above {cap_name} ({format_size(cap)}); "
            "lower it"
        )
    else:
        budget = cap
        default_limit = int(_DEFAULT_SPILL_LIMIT * min(cap, total / workers))

    if budget < MIN_DEVICE_BYTES:
        remedy = "free some of it, or start fewer workers" if cap is None else f"raise {cap_name}"
        raise ValueError(
            f"a worker on GPU {device.index} would have {format_size(max(budget, 0))}, and needs "
            f"at least {format_size(MIN_DEVICE_BYTES)}; {remedy}"
        )
    spill_limit = _spill_limit(options, device, workers, default_limit)
    return WorkerBudgets(device_budget=budget, spill_limit=spill_limit)


def _device_memory(options: WorkerOptions, device: DeviceInfo) -> int | None:
    given = options.settings.device_memory
    return None if given is None else size_in_bytes(given, device.total_bytes)


def _spill_limit(
    options: WorkerOptions, device: DeviceInfo, workers: int, default: int
) -> int | None:
    """Return ``device_memory_limit`` in bytes, or None if it is off."""
    given = options.device_memory_limit
    if given is None:
        return None
    if isinstance(given, str):  # "default" or "auto"
        return default if given == "default" else device.total_bytes // workers
    limit = size_in_bytes(given, device.total_bytes)
    budget = _device_memory(options, device)
    if budget and budget < limit:
        raise ValueError(
            f"device_memory_limit ({format_size(limit)}), where results start to spill, is above "
            f"device_memory ({format_size(budget)}), the hard budget; lower it or leave it out"
        )
    return limit


def _check_fit(name: str, nbytes: int, device: DeviceInfo, workers: int) -> None:
    if nbytes * workers > device.total_bytes:
        each = f" for each of {workers} workers" if workers > 1 else ""
        raise ValueError(
            f"{name} of {format_size(nbytes)}{each} does not fit GPU {device.index}, which has "
            f"{format_size(device.total_bytes)}; lower it"
        )
