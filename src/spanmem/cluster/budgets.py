"""How the workers on one card divide it."""

from spanmem.cluster.options import WorkerOptions
from spanmem.cluster.worker.config import RmmConfig, WorkerBudgets
from spanmem.config import Size, format_size, size_in_bytes
from spanmem.device import host
from spanmem.device.discovery import DeviceInfo
from spanmem.memory.budgets import CONTEXT_BYTES, LEAST_DEVICE_BYTES

_BUDGET = 0.9  # of the card; the rest is for libraries that allocate by themselves
_LIMIT = 0.8


def rmm_plan(options: WorkerOptions, card: DeviceInfo) -> RmmConfig:
    def in_bytes(size: Size | None) -> int | None:
        return None if size is None else size_in_bytes(size, card.total_bytes) // 256 * 256

    given, threshold = options.given, in_bytes(options.release_threshold)
    return RmmConfig(
        initial_pool_size=in_bytes(options.pool_size),
        maximum_pool_size=in_bytes(options.maximum_pool_size),
        managed_memory=bool(given.rmm_managed_memory),
        async_alloc=bool(given.rmm_async),
        release_threshold=None if given.rmm_release_threshold is None else threshold or 0,
        log_directory=options.log_directory,
        track_allocations=bool(given.rmm_track_allocations),
        libraries=options.libraries,
    )


def share_of(options: WorkerOptions, card: DeviceInfo, workers: int, on_host: int) -> WorkerBudgets:
    """Sizes that were given hold for each of the card's ``workers``. Defaults are divided."""
    total, rmm = card.total_bytes, rmm_plan(options, card)
    name, cap = "device_memory", _device_memory(options, card)
    pool, most = rmm.initial_pool_size or 0, rmm.maximum_pool_size
    if not rmm.managed_memory:
        _check_fit("rmm_pool_size", pool, card, workers)
        _check_fit(name, cap or 0, card, workers)
    if most is not None and (cap is None or most < cap):
        name, cap = "rmm_maximum_pool_size", most
    if cap is None:
        room = min(int(_BUDGET * total), card.free_bytes - workers * CONTEXT_BYTES) // workers
        budget = max(room, pool)
        default = int(_LIMIT * min(total / workers, budget / _BUDGET))
        if rmm.managed_memory:
            budget += host.memory_bytes() // on_host
    elif pool > cap:
        raise ValueError(
            f"rmm_pool_size ({format_size(pool)}) is above {name} ({format_size(cap)}); lower it"
        )
    else:
        budget, default = cap, int(_LIMIT * min(cap, total / workers))
    if budget < LEAST_DEVICE_BYTES:
        cure = "free some of it, or start fewer workers" if cap is None else f"raise {name}"
        raise ValueError(
            f"a worker on GPU {card.index} would have {format_size(max(budget, 0))}, and needs at "
            f"least {format_size(LEAST_DEVICE_BYTES)}; {cure}"
        )
    return WorkerBudgets(budget, _limit(options, card, workers, default))


def _device_memory(options: WorkerOptions, card: DeviceInfo) -> int | None:
    given = options.settings.device_memory
    return None if given is None else size_in_bytes(given, card.total_bytes)


def _limit(options: WorkerOptions, card: DeviceInfo, workers: int, default: int) -> int | None:
    if options.limit is None:
        return None
    if isinstance(options.limit, str):
        return default if options.limit == "default" else card.total_bytes // workers
    limit, budget = size_in_bytes(options.limit, card.total_bytes), _device_memory(options, card)
    if budget and budget < limit:
        raise ValueError(
            f"device_memory_limit ({format_size(limit)}), where results start to spill, is above "
            f"device_memory ({format_size(budget)}), the hard budget; lower it or leave it out"
        )
    return limit


def _check_fit(name: str, nbytes: int, card: DeviceInfo, workers: int) -> None:
    if nbytes * workers > card.total_bytes:
        each = f" for each of {workers} workers" if workers > 1 else ""
        raise ValueError(
            f"{name} of {format_size(nbytes)}{each} does not fit GPU {card.index}, which has "
            f"{format_size(card.total_bytes)}; lower it"
        )
