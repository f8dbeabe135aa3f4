"""Decides which GPU and which budgets each of this machine's workers gets."""

import itertools
import logging
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import dask
from distributed.worker_memory import parse_memory_limit

from spanmem.cluster.budgets import device_budgets, rmm_config
from spanmem.cluster.nanny import choose_nanny_class
from spanmem.cluster.options import WorkerArguments, WorkerOptions
from spanmem.cluster.worker import serialisers
from spanmem.cluster.worker.config import RmmConfig, WorkerBudgets, WorkerConfig
from spanmem.config import format_size, size_in_bytes, whole_number
from spanmem.device import host
from spanmem.device.discovery import DeviceInfo, choose_devices
from spanmem.memory.budgets import MIN_HOST_BYTES

_LEAST_PROCESS_BYTES = 64 << 20


@dataclass(frozen=True)
class WorkerSlot:
    """A place for one worker. It is named after its GPU, with a suffix for all but the first."""

    name: int | str
    device: DeviceInfo | None


class WorkerPlanner:
    """Turns the user's options into each worker's slot, budgets and nanny options.

    Making one checks every option, and starts nothing. Budgets depend on which slots are
    ``occupied``, since workers on one GPU divide it.
    """

    def __init__(
        self,
        arguments: WorkerArguments,
        visible_devices: Any,
        n_workers: Any,
        memory_limit: Any,
        worker_class: Any,
    ) -> None:
        self.options = WorkerOptions(arguments)
        self.nanny_class, self._nanny_class_options = choose_nanny_class(worker_class)
        if n_workers is not None:
            whole_number("n_workers", n_workers, 1)

        listed = _device_list_as_text(visible_devices)
        self.devices = self._choose_devices(listed)
        if listed is None:
            listed = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        self._names_by_uuid = "GPU-" in listed or any(map(_is_mig_slice, self.devices))

        worker_count = n_workers or len(self.devices) or 1
        self.initial_slots = list(itertools.islice(self.slots(), worker_count))
        """The slots of the workers that start at once."""

        self.memory_limit = _parse_memory_limit(memory_limit, worker_count)
        self._divides_host = memory_limit == "auto" or not self.memory_limit
        self._host_memory = self._parse_host_memory()
        for slot in self.initial_slots:
            self.budgets(slot, self.initial_slots)  # raises if the workers do not fit

    @property
    def device_names(self) -> list[int | str]:
        return [self._name_of(device) for device in self.devices]

    def prepare_this_process(self) -> None:
        """Set up the workers' serialisers and transports here too, for a scheduler or a client."""
        serialisers.register()
        os.environ.setdefault("RAPIDS_NO_INITIALIZE", "True")  # or importing cuDF makes a context
        self.options.ucx.apply(on_a_gpu=bool(self.devices))
        if self.options.arguments.enable_cudf_spill:
            from spanmem.cluster.worker.rapids import enable_cudf_spilling

            enable_cudf_spilling(self.options.arguments.cudf_spill_stats)

    def slots(self) -> Iterator[WorkerSlot]:
        """Yield slots without end, going round the GPUs."""
        if not self.devices:
            yield from (WorkerSlot(number, None) for number in itertools.count())
        workers_so_far = dict.fromkeys(self.devices, 0)
        for device in itertools.cycle(self.devices):
            name = self._name_of(device)
            earlier = workers_so_far[device]
            workers_so_far[device] += 1
            yield WorkerSlot(f"{name}-{earlier}" if earlier else name, device)

    def budgets(self, slot: WorkerSlot, occupied: Collection[WorkerSlot]) -> WorkerBudgets:
        """Return a worker's budgets. This raises if they are too small, or do not fit."""
        host_fraction = 1.0
        if self._divides_host:
            host_fraction = min(len(self.initial_slots) / len(occupied), 1)
        if self.memory_limit:
            _check_memory_limit(int(host_fraction * self.memory_limit), self._host_memory)
        if not slot.device:
            return WorkerBudgets(host_fraction=host_fraction)
        workers_on_device = sum(other.device == slot.device for other in occupied)
        budgets = device_budgets(self.options, slot.device, workers_on_device, len(occupied))
        return replace(budgets, host_fraction=host_fraction)

    def nanny_options(
        self, slot: WorkerSlot, occupied: Collection[WorkerSlot], **dask_options: Any
    ) -> dict[str, Any]:
        """Return the keywords of a worker's `nanny_class`, which include ``dask_options``."""
        local_directory = self.options.arguments.local_directory
        user_environment = dask_options.get("env") or {}
        return {
            **dask_options,
            **self._nanny_class_options,
            "worker_config": self._worker_config(slot, occupied),
            "env": {**user_environment, **self._environment(slot.device)},
            "memory_limit": self.memory_limit,
            "local_directory": local_directory and os.fsdecode(local_directory),
        }

    def _worker_config(self, slot: WorkerSlot, occupied: Collection[WorkerSlot]) -> WorkerConfig:
        options = self.options
        budgets = self.budgets(slot, occupied)
        rmm = rmm_config(options, slot.device) if slot.device else RmmConfig()
        max_device_budget = budgets.device_budget
        if not rmm.replaces_the_pool:  # RMM's pools cannot change their size
            elsewhere = [other for other in self.initial_slots if other.device != slot.device]
            when_alone = self.budgets(slot, [slot, *elsewhere])
            max_device_budget = max(max_device_budget, when_alone.device_budget)
        return WorkerConfig(
            device=slot.device,
            budgets=budgets,
            max_device_budget=max_device_budget,
            host_memory=self._host_memory,
            workers_on_host=len(self.initial_slots),
            spill_dir=options.spill_dir,
            cache_dir=options.settings.cache_dir,
            rmm=rmm,
            cudf_spill=bool(options.arguments.enable_cudf_spill),
            cudf_spill_stats=options.arguments.cudf_spill_stats,
            log_spilling=bool(options.arguments.log_spilling),
            pre_import=options.pre_import,
        )

    def _choose_devices(self, listed: str | None) -> list[DeviceInfo]:
        device_setting = self.options.settings.device
        if listed and device_setting == "cpu":
            raise ValueError("CUDA_VISIBLE_DEVICES names GPUs but the device is 'cpu'; drop one")
        devices = choose_devices(device_setting, listed)
        rmm_options = self.options.rmm_option_names
        if rmm_options and not devices:
            name = rmm_options[0]
            raise ValueError(f"{name} needs a GPU, and these workers run on the CPU; drop it")
        return devices

    def _name_of(self, device: DeviceInfo) -> int | str:
        return device.uuid if self._names_by_uuid else device.index

    def _environment(self, device: DeviceInfo | None) -> dict[str, str]:
        """Return the variables that show a worker all the GPUs, with its own first.

        MIG slices and whole GPUs are never mixed, since CUDA would then hide the whole ones.
        """
        if not device:
            return {}
        distinct = dict.fromkeys(self.devices)
        same_kind = [other for other in distinct if _is_mig_slice(other) == _is_mig_slice(device)]
        first = same_kind.index(device)
        names = [str(self._name_of(other)) for other in same_kind[first:] + same_kind[:first]]
        return {"CUDA_VISIBLE_DEVICES": ",".join(names), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}

    def _parse_host_memory(self) -> int | None:
        given = self.options.settings.host_memory
        if given is None:
            return None
        nbytes = size_in_bytes(given, host.memory_bytes())
        if nbytes < MIN_HOST_BYTES:
            raise ValueError(f"host_memory must be at least {format_size(MIN_HOST_BYTES)}")
        return nbytes


def _is_mig_slice(device: DeviceInfo) -> bool:
    return device.uuid.startswith("MIG-")


def _device_list_as_text(devices: Any) -> str | None:
    if devices is None or isinstance(devices, str):
        return devices
    if isinstance(devices, int):
        return str(devices)
    return ",".join(map(str, devices))


def _parse_memory_limit(given: Any, workers: int) -> int | None:
    """Return Dask's limit for each worker's whole process, or None for no limit."""
    try:
        limit = parse_memory_limit(given, 1, workers, logger=logging.getLogger("spanmem"))
    except (TypeError, ValueError, OverflowError):
        limit = -1
    if given is True or (limit is not None and limit < 0):
        raise ValueError(f"memory_limit: {given!r} is not a size; write it like 8GB, or 'auto'")
    return limit


def _check_memory_limit(memory_limit: int, host_memory: int | None) -> None:
    if host_memory and host_memory > memory_limit:
        raise ValueError(
            f"host_memory ({format_size(host_memory)}) is above memory_limit "
            f"({format_size(memory_limit)}), which is for a worker's whole process; lower it"
        )
    levels = dask.config.get("distributed.worker.memory")
    if memory_limit < _LEAST_PROCESS_BYTES and (levels["pause"] or levels["terminate"]):
        raise ValueError(
            f"a worker would have a memory_limit of {format_size(memory_limit)}, which its process "
            "alone exceeds; raise that, or start fewer workers. To spill sooner, set host_memory"
        )
