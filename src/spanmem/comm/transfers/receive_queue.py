"""Payloads that wait at a rank, spillable, until its code asks for them."""

import itertools
import pickle
from collections.abc import Sequence
from functools import partial

from spanmem.comm.control.communicator import Communicator
from spanmem.comm.control.deadlock import Wait
from spanmem.comm.transfers.manager import TransferManager
from spanmem.memory.buffer import Buffer
from spanmem.memory.packed import PackedBuffers

_ADDRESS = "inbox"

Label = tuple[int, int, int]
"""Names a consignment of bundles: its epoch, the rank that it began at, and that rank's count."""
Bundle = tuple[Buffer, ...]


class SendCounter:
    """Counts bundles that have yet to be delivered."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._count = 0
        self.used = False

    def add(self, change: int) -> None:
        with self._comm.changed:
            self._count += change
            self.used = True
            if not self._count:
                self._comm.changed.notify_all()

    @property
    def delivery(self) -> Wait:
        return Wait(lambda: not self._count)


class ReceiveQueue:
    """Takes whatever is sent, so that no sender waits for the receiver's code."""

    def __init__(self, comm: Communicator, courier: TransferManager) -> None:
        self._comm, self._courier = comm, courier
        self._counter = itertools.count()
        self._arrived: dict[tuple[Label, int], Bundle] = {}
        self._unwanted: set[tuple[Label, int]] = set()
        courier.listen(_ADDRESS, self)
        comm.on_epoch.append(self._on_epoch)

    def new_label(self) -> Label:
        return self._comm.epoch, self._comm.rank, next(self._counter)

    def ship(self, rank: int, label: Label, index: int, bundle: Bundle, out: SendCounter) -> None:
        packed = PackedBuffers(pickle.dumps((label, index)), bundle)
        if rank == self._comm.rank:
            self.deliver(rank, packed)
        else:
            out.add(+1)
            self._courier.send(rank, _ADDRESS, packed, partial(out.add, -1))

    def arrival(self, label: Label, index: int) -> Wait:
        return Wait(lambda: (label, index) in self._arrived)

    def take(self, label: Label, index: int) -> Bundle:
        with self._comm.changed:
            return self._arrived.pop((label, index))

    def refuse(self, label: Label, indices: Sequence[int]) -> None:
        """Drop bundles, now or when they come."""
        with self._comm.changed:
            for index in indices:
                if self._arrived.pop((label, index), None) is None:
                    self._unwanted.add((label, index))

    def deliver(self, source: int, packed: PackedBuffers) -> None:
        key = pickle.loads(packed.header)
        with self._comm.changed:
            if key in self._unwanted:
                self._unwanted.remove(key)
            elif key[0][0] >= self._comm.epoch:
                self._arrived[key] = packed.buffers
                self._comm.changed.notify_all()

    def close(self) -> None:
        self._courier.forget(_ADDRESS)
        with self._comm.changed:
            self._arrived.clear()

    def _on_epoch(self, epoch: int) -> None:
        self._arrived = {key: b for key, b in self._arrived.items() if key[0][0] >= epoch}
        self._unwanted = {key for key in self._unwanted if key[0][0] >= epoch}
