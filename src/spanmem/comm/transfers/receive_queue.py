"""Keeps the payloads that have reached a rank, spillable, until its code asks for them."""

import itertools
import pickle
from collections.abc import Sequence
from functools import partial

from spanmem.comm.control.communicator import Communicator
from spanmem.comm.control.wait import Wait
from spanmem.comm.transfers.manager import TransferManager
from spanmem.memory.buffer import Buffer
from spanmem.memory.packed import PackedBuffers

_ADDRESS = "receive queue"

Bundle = tuple[Buffer, ...]
"""Buffers that travel as one payload. A large value is sent as several bundles."""
Label = tuple[int, int, int]
"""Names a value's bundles: the epoch, the rank that serialized it, and that rank's count."""
_BundleKey = tuple[Label, int]


class SendCounter:
    """Counts the bundles that one call has sent, and that have yet to be delivered."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._in_flight = 0
        self.was_used = False

    def add(self, change: int) -> None:
        with self._comm.changed:
            self._in_flight += change
            self.was_used = True
            if not self._in_flight:
                self._comm.changed.notify_all()

    @property
    def all_delivered(self) -> Wait:
        return Wait(lambda: not self._in_flight)


class ReceiveQueue:
    """Accepts whatever bundles are sent, so that no sender waits for the receiver's code.

    A bundle is known by its value's label and its index.
    """

    def __init__(self, comm: Communicator, transfers: TransferManager) -> None:
        self._comm = comm
        self._transfers = transfers
        self._label_numbers = itertools.count()
        self._arrived: dict[_BundleKey, Bundle] = {}
        self._unwanted: set[_BundleKey] = set()
        transfers.register(_ADDRESS, self)
        comm.on_epoch.append(self._on_epoch)

    def new_label(self) -> Label:
        return self._comm.epoch, self._comm.rank, next(self._label_numbers)

    def send(self, rank: int, label: Label, index: int, bundle: Bundle, sends: SendCounter) -> None:
        """Start sending a bundle to the queue of a rank of the job, which may be this one."""
        packed = PackedBuffers(pickle.dumps((label, index)), bundle)
        if rank == self._comm.rank:
            self.deliver(rank, packed)
        else:
            sends.add(+1)
            self._transfers.send(rank, _ADDRESS, packed, partial(sends.add, -1))

    def arrival(self, label: Label, index: int) -> Wait:
        """Return the wait after which `take` has a bundle."""
        return Wait(lambda: (label, index) in self._arrived)

    def take(self, label: Label, index: int) -> Bundle:
        with self._comm.changed:
            return self._arrived.pop((label, index))

    def discard(self, label: Label, indices: Sequence[int]) -> None:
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
            elif _epoch_of(key) >= self._comm.epoch:
                self._arrived[key] = packed.buffers
                self._comm.changed.notify_all()

    def close(self) -> None:
        self._transfers.unregister(_ADDRESS)
        with self._comm.changed:
            self._arrived.clear()

    def _on_epoch(self, epoch: int) -> None:
        arrived = self._arrived.items()
        self._arrived = {key: bundle for key, bundle in arrived if _epoch_of(key) >= epoch}
        self._unwanted = {key for key in self._unwanted if _epoch_of(key) >= epoch}


def _epoch_of(key: _BundleKey) -> int:
    (epoch, _, _), _ = key
    return epoch
