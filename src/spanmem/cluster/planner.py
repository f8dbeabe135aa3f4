"""Which card each of this machine's workers gets, and what its nanny is given."""

import itertools
import logging
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import dask
from distributed.worker_memory import parse_memory_limit

from spanmem.cluster import budgets
from spanmem.cluster.nanny import classes_for
from spanmem.cluster.options import WorkerArguments, WorkerOptions
from spanmem.cluster.worker import serialisers
from spanmem.cluster.worker.config import RmmConfig, WorkerBudgets, WorkerConfig
from spanmem.config import format_size, size_in_bytes, whole_number
from spanmem.device import host
from spanmem.device.discovery import DeviceInfo, choose_devices
from spanmem.memory.budgets import LEAST_HOST_BYTES

_LEAST_PROCESS_BYTES = 64 << 20


@dataclass(frozen=True)
class WorkerSlot:
    """A place for a worker. It is named after its card, and from the second on has a suffix."""

    name: int | str
    card: DeviceInfo | None


class WorkerPlanner:
    """Making one checks every option, and starts nothing. ``first`` are the seats to start with."""

    def __init__(
        self,
        given: WorkerArguments,
        devices: Any,
        n_workers: Any,
        memory_limit: Any,
        worker_class: Any,
    ) -> None:
        self.options = options = WorkerOptions(given)
        self.nanny_class, self._class_options = classes_for(worker_class)
        if n_workers is not None:
            whole_number("n_workers", n_workers, 1)
        wanted = _as_text(devices)
        if wanted and options.settings.device == "cpu":
            raise ValueError("CUDA_VISIBLE_DEVICES names GPUs but the device is 'cpu'; drop one")
        self.cards = choose_devices(options.settings.device, wanted)
        if not self.cards and (names := options.rmm_options):
            raise ValueError(f"{names[0]} needs a GPU, and these workers run on the CPU; drop it")
        listed = os.environ.get("CUDA_VISIBLE_DEVICES", "") if wanted is None else wanted
        self._by_uuid = "GPU-" in listed or any(map(_is_slice, self.cards))
        self.first = list(itertools.islice(self.seats(), n_workers or len(self.cards) or 1))
        self.memory_limit = _memory_limit(memory_limit, len(self.first))
        self._divides_host = memory_limit == "auto" or not self.memory_limit
        self._host_memory = self._check_host_memory()
        for seat in self.first:
            self.share(seat, self.first)

    @property
    def device_names(self) -> list[int | str]:
        return [self._name(card) for card in self.cards]

    def prepare_the_caller(self) -> None:
        """It may run the scheduler and a client, which must speak as the workers do."""
        serialisers.register()
        os.environ.setdefault("RAPIDS_NO_INITIALIZE", "True")  # or importing cuDF makes a context
        self.options.transports.apply(on_a_gpu=bool(self.cards))
        if self.options.given.enable_cudf_spill:
            from spanmem.cluster.worker.rapids import let_cudf_spill

            let_cudf_spill(self.options.given.cudf_spill_stats)

    def seats(self) -> Iterator[WorkerSlot]:
        """Without end, going round the cards."""
        if not self.cards:
            yield from (WorkerSlot(number, None) for number in itertools.count())
        turns = {card: itertools.count() for card in self.cards}
        for card in itertools.cycle(self.cards):
            turn = next(turns[card])
            yield WorkerSlot(f"{self._name(card)}-{turn}" if turn else self._name(card), card)

    def share(self, seat: WorkerSlot, taken: Collection[WorkerSlot]) -> WorkerBudgets:
        part = min(len(self.first) / len(taken), 1) if self._divides_host else 1
        if self.memory_limit:
            _check_limit(int(part * self.memory_limit), self._host_memory)
        if not seat.card:
            return WorkerBudgets(host=part)
        sharers = sum(other.card == seat.card for other in taken)
        return replace(budgets.share_of(self.options, seat.card, sharers, len(taken)), host=part)

    def nanny_options(
        self, seat: WorkerSlot, taken: Collection[WorkerSlot], **others: Any
    ) -> dict[str, Any]:
        options, given, share = self.options, self.options.given, self.share(seat, taken)
        rmm = budgets.rmm_plan(options, seat.card) if seat.card else RmmConfig()
        # RMM's pools cannot change their size.
        largest = (
            share if rmm.replaces_the_pool else self.share(seat, self._alone_on_its_card(seat))
        )
        plan = WorkerConfig(
            card=seat.card,
            share=share,
            largest_budget=max(share.budget, largest.budget),
            host_memory=self._host_memory,
            workers_on_host=len(self.first),
            spill_dir=options.spill_dir,
            cache_dir=options.settings.cache_dir,
            rmm=rmm,
            cudf_spill=bool(given.enable_cudf_spill),
            cudf_spill_stats=given.cudf_spill_stats,
            log_spilling=bool(given.log_spilling),
            pre_import=options.pre_import,
        )
        return {
            **others,
            **self._class_options,
            "plan": plan,
            "env": {**(others.get("env") or {}), **self._environment(seat.card)},
            "memory_limit": self.memory_limit,
            "local_directory": given.local_directory and os.fsdecode(given.local_directory),
        }

    def _alone_on_its_card(self, seat: WorkerSlot) -> list[WorkerSlot]:
        return [seat, *(other for other in self.first if other.card != seat.card)]

    def _name(self, card: DeviceInfo) -> int | str:
        return card.uuid if self._by_uuid else card.index

    def _environment(self, card: DeviceInfo | None) -> dict[str, str]:
        """All the cards, its own first. CUDA hides whole GPUs from a process that sees a slice."""
        if not card:
            return {}
        alike = [c for c in dict.fromkeys(self.cards) if _is_slice(c) == _is_slice(card)]
        start = alike.index(card)
        rotated = ",".join(str(self._name(c)) for c in alike[start:] + alike[:start])
        return {"CUDA_VISIBLE_DEVICES": rotated, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}

    def _check_host_memory(self) -> int | None:
        if (given := self.options.settings.host_memory) is None:
            return None
        nbytes = size_in_bytes(given, host.memory_bytes())
        if nbytes < LEAST_HOST_BYTES:
            raise ValueError(f"host_memory must be at least {format_size(LEAST_HOST_BYTES)}")
        return nbytes


def _is_slice(card: DeviceInfo) -> bool:
    return card.uuid.startswith("MIG-")


def _as_text(devices: Any) -> str | None:
    if devices is None or isinstance(devices, str):
        return devices
    return ",".join(map(str, [devices] if isinstance(devices, int) else devices))


def _memory_limit(given: Any, workers: int) -> int | None:
    try:
        limit = parse_memory_limit(given, 1, workers, logger=logging.getLogger("spanmem"))
    except (TypeError, ValueError, OverflowError):
        limit = -1
    if given is True or (limit is not None and limit < 0):
        raise ValueError(f"memory_limit: {given!r} is not a size; write it like 8GB, or 'auto'")
    return limit


def _check_limit(memory_limit: int, host_memory: int | None) -> None:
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
