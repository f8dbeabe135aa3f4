"""One result in a worker's store, and its changes of state."""

import contextlib
import threading
import weakref
from dataclasses import replace
from typing import Any

from spanmem.cluster.worker.results import byte_ranges
from spanmem.cluster.worker.results.allocations import AllocationIndex
from spanmem.cluster.worker.results.frames import ResultFrames
from spanmem.cluster.worker.results.pickling import (
    INLINE_PICKLE_BYTES,
    FrozenResult,
    ResultPart,
    freeze,
)
from spanmem.cluster.worker.results.search import ResultContents, lone_array_size, search_result
from spanmem.device import arrays
from spanmem.memory.block import MemoryBlock
from spanmem.memory.buffer import Buffer, Pin, Tier
from spanmem.runtime import buffer_access

FROZEN: Any = object()
"""The ``value`` of a result that is not live."""

_WORTH_FETCHING_WHOLE = 0.5
"""A spilled buffer comes back whole if the result uses this much of it."""
_CHEAP_PICKLE_BYTES = 1 << 20
_ALIGNMENT = 16
_classes_seen_to_load: "weakref.WeakSet[type]" = weakref.WeakSet()


class _BlockLease:
    """Keeps a block alive for the arrays that are built on it, and shows whether any is left."""

    __slots__ = ("__weakref__", "block")

    def __init__(self, block: MemoryBlock) -> None:
        self.block = block


class StoredResult:
    """A task's result, which is live or frozen.

    While *live*, it is the very object that the task returned, and it pins the buffers under that.
    While *frozen*, it is a `FrozenResult`, and its buffers may spill. A frozen result is *fetched*
    once its buffers are pinned in their home tiers again, ready for `thaw`.

    The caller of `release_memory`, `fetch` or `thaw` must hold ``lock``. If one of those fails, it
    leaves the result as it was. Any thread may read the attributes.
    """

    def __init__(self, allocations: AllocationIndex, value: object, lazily: bool = False) -> None:
        """Take a value, without waiting for memory or spilling.

        With ``lazily``, a lone array is only counted, until `register_buffers` is called.
        """
        self._allocations = allocations
        self._runtime = allocations.runtime
        self.lock = threading.Lock()
        self.value = FROZEN
        self.homes: dict[Buffer, Tier] = {}
        """Each of the result's buffers, and the tier in which tasks use it."""

        # What the eviction policy goes by.
        self.users: set[object] = set()
        """The tasks and prefetches that need the result. While there is any, it is not evicted."""
        self.last_use = 0
        self.is_new = True
        """Whether nothing has read the result yet."""

        # What the search for its arrays found. See `ResultContents`.
        self.fully_searched = True
        self.opaque = False
        self.can_freeze = True

        self._frozen: FrozenResult | None = None
        self._pins: dict[Buffer, Pin[MemoryBlock]] = {}
        self._table_buffers: frozenset[Buffer] = frozenset()
        self._host_charge: MemoryBlock | None = None
        """Counts the result's host memory outside any buffer against the budget."""

        self.unregistered = lone_array_size(value, self._runtime) if lazily else None
        """The tier and the size of a lone array that has only been counted so far."""
        if self.unregistered:
            self.value = value
            tier, nbytes = self.unregistered
            if tier is Tier.HOST:
                self._charge_host(nbytes)
        elif isinstance(value, ResultFrames):
            self._set_frozen(value.to_frozen(allocations))
        else:
            self._set_live(value, {})

    @property
    def live(self) -> bool:
        return self.value is not FROZEN

    @property
    def fetched(self) -> bool:
        return self.live or bool(self._pins)

    @property
    def needs_frames(self) -> bool:
        """Whether Dask's own serialisers would fail or use the GPU, so that `to_frames` must."""
        return bool(self._table_buffers) or Tier.DEVICE in self.homes.values()

    def bytes_in(self, tier: Tier) -> int:
        """Return the most that evicting the result could free in a tier."""
        nbytes = sum(buffer.nbytes for buffer in self.homes if tier in buffer.blocks)
        charge = self._host_charge
        if tier is Tier.HOST and charge and charge.record.nbytes > INLINE_PICKLE_BYTES:
            nbytes += charge.record.nbytes
        return nbytes

    def bytes_to_fetch(self, tier: Tier) -> int:
        """Return how much fetching the result would bring into a tier."""
        return sum(
            buffer.nbytes
            for buffer, home in self.homes.items()
            if home is tier and tier not in buffer.blocks
        )

    def register_buffers(self) -> None:
        """Find and pin the buffers under a result that has only been counted so far.

        Only one thread may call this at a time, and nothing else changes such a result. The
        method does not take ``lock``, whose holder may be waiting for the memory that the caller
        is trying to free.
        """
        if self.unregistered:
            self._host_charge = None
            self._set_live(self.value, {})
            self.unregistered = None

    def release_memory(self) -> bool:
        """Freeze the result and unpin its buffers, and return whether that changed anything.

        This raises whatever pickling does.
        """
        changed = self.fetched
        if self.live:
            frozen = self._freeze()
            self._check_that_it_loads(frozen)
            self._set_frozen(frozen)
            self.value, self._host_charge = FROZEN, None
        self._pins = {}
        return changed

    def fetch(self, tables_too: bool = False) -> None:
        """Start bringing a frozen result's arrays to their home tiers, and pin them there.

        Tables fetch their own buffers as they need them. ``tables_too`` gives those a head start.
        """
        memory = self._runtime.memory
        if self._frozen and not self._pins:
            self._set_frozen(replace(self._frozen, parts=self._usable_parts(self._frozen.parts)))
            self._pins = {
                buffer: memory.pin(buffer, home, pageable=True)
                for buffer, home in self.homes.items()
                if buffer not in self._table_buffers
            }
        if tables_too:
            for buffer in self._table_buffers:
                memory.pin(buffer, memory.compute_tier).release()

    def thaw(self) -> Any:
        """Make the result live, and return it. Its copies have ended, so any stream may use it."""
        if self.live:
            return self.value
        self.fetch()
        assert self._frozen is not None
        frozen, pins = self._frozen, self._pins
        for buffer, pin in pins.items():
            self._allocations.register(buffer, pin)
            if pin.copy.ready:
                pin.copy.ready.synchronize()
        value, viewed = self._load(frozen, pins)

        # An object may have loaded itself from a buffer by copying, and keeps no view of that one.
        viewed_bytes = sum(part.nbytes for part in frozen.parts if part.buffer in viewed)
        copied_bytes = sum(
            buffer.nbytes
            for buffer, pin in pins.items()
            if buffer not in viewed and pin.tier is Tier.HOST
        )
        self._set_live(
            value, {buffer: pins[buffer] for buffer in viewed}, viewed_bytes, copied_bytes
        )
        self._frozen = None
        return self.value

    def to_frames(self, for_a_worker: bool, from_device: bool) -> ResultFrames:
        """Return the result in the form that travels, leaving it as it is. This takes ``lock``."""
        with self.lock:
            frozen = self._frozen or self._freeze()
        return ResultFrames.from_frozen(frozen, self._runtime, for_a_worker, from_device)

    def _freeze(self) -> FrozenResult:
        return freeze(self.value, self._allocations, unchanged=self.homes)

    def _check_that_it_loads(self, frozen: FrozenResult) -> None:
        """Raise for an object that pickles but then fails to load, since freezing would lose it.

        Where loading is costly, it is tried only until each class has been seen to load.
        """
        data = frozen.pickle.data
        is_small = isinstance(data, bytes) or frozen.parts[data].nbytes <= _CHEAP_PICKLE_BYTES
        only_host_arrays = all(part.layout and not part.layout.on_device for part in frozen.parts)
        is_cheap = is_small and only_host_arrays
        if not any(is_cheap or kind not in _classes_seen_to_load for kind in frozen.classes):
            return
        memory = self._runtime.memory
        # On the GPU a loader may allocate, just when there is no room.
        with contextlib.suppress(MemoryError):
            pins = {
                part.buffer: memory.pin(part.buffer, part.home(Tier.HOST), pageable=True)
                for part in frozen.parts
                if part.layout
            }
            self._load(frozen, pins)
            _classes_seen_to_load.update(frozen.classes)

    def _load(
        self, frozen: FrozenResult, pins: dict[Buffer, Pin[MemoryBlock]]
    ) -> tuple[Any, set[Buffer]]:
        """Return the object, and the buffers that it has views of rather than copies."""
        leases: weakref.WeakValueDictionary[Buffer, _BlockLease] = weakref.WeakValueDictionary()

        def value_of(part: ResultPart) -> Any:
            if not part.layout:
                return part.buffer
            block = pins[part.buffer].copy
            lease = leases.setdefault(part.buffer, _BlockLease(block))
            gpu = self._runtime.gpu if part.layout.on_device else None
            data = arrays.view(block.address, block.nbytes, lease, gpu)
            return part.layout.build(data, part.offset)

        # The list has no name, so that the leases which the object does not keep end with the call.
        value = frozen.pickle.load([value_of(part) for part in frozen.parts])
        return value, set(leases)

    def _set_frozen(self, frozen: FrozenResult) -> None:
        compute_tier = self._runtime.memory.compute_tier
        self._frozen = frozen
        self._table_buffers = frozenset(part.buffer for part in frozen.parts if not part.layout)
        self.homes = {part.buffer: part.home(compute_tier) for part in frozen.parts}

    def _set_live(
        self,
        value: object,
        pins: dict[Buffer, Pin[MemoryBlock]],
        viewed_bytes: int = 0,
        copied_bytes: int = 0,
    ) -> None:
        """Pin the buffers under a value, and count the rest of its host memory.

        After a thaw, ``viewed_bytes`` of it are known to lie in ``pins``, and ``copied_bytes`` not.
        """
        try:
            contents = search_result(value, self._runtime)
        except Exception:  # a user's object, which can do anything; pickling will say more
            contents = ResultContents(fully_searched=False, opaque=True)

        hidden_view_bytes = viewed_bytes  # in pinned buffers, although the search missed them
        for region in contents.regions:
            buffer, pin = self._allocations.adopt(region, unchanged=pins)
            pins[buffer] = pin
            hidden_view_bytes -= region.layout.nbytes
        self._table_buffers = frozenset(contents.table_buffers)
        self._pins = pins
        homes = {buffer: pin.tier or Tier.HOST for buffer, pin in pins.items()}
        self.homes = homes | dict.fromkeys(self._table_buffers, self._runtime.memory.compute_tier)
        self.fully_searched = contents.fully_searched
        self.can_freeze = not contents.left_to_cudf
        self.opaque = contents.opaque

        other_bytes = contents.other_bytes - max(hidden_view_bytes, 0)
        if contents.opaque:
            other_bytes = max(other_bytes, copied_bytes)
        if other_bytes > 0:
            self._charge_host(other_bytes)
        self.value = value

    def _charge_host(self, nbytes: int) -> None:
        self._host_charge = self._runtime.memory.pools[Tier.HOST].overdraw(nbytes)

    def _usable_parts(self, parts: tuple[ResultPart, ...]) -> tuple[ResultPart, ...]:
        """Return the parts, with copies in place of those that cannot well be used as they lie."""
        runtime = self._runtime
        used = byte_ranges.used_fractions(parts)
        copies: dict[Buffer, Buffer] = {}

        def usable(part: ResultPart) -> ResultPart:
            buffer = part.buffer
            home = part.home(runtime.memory.compute_tier)
            if home not in buffer.blocks and used[buffer] < _WORTH_FETCHING_WHOLE:
                data, offset, layout = byte_ranges.read_array(runtime, part)
                return ResultPart(self._allocations.wrap_bytes(data.copy()), offset, layout)
            if buffer not in copies:
                copy = self._copy_if_misplaced(part, home)
                if copy is None:
                    return part
                copies[buffer] = copy
            return replace(part, buffer=copies[buffer])

        return tuple(map(usable, parts))

    def _copy_if_misplaced(self, part: ResultPart, home: Tier) -> Buffer | None:
        """Copy a host buffer that came off the network misaligned, or out of the GPU's reach."""
        runtime = self._runtime
        block = part.buffer.blocks.get(Tier.HOST)
        if not block:
            return None
        if not part.layout:
            # Kernels read a table's host memory where it lies, so it must be page-locked.
            is_pageable = runtime.gpu and not runtime.memory.pools[Tier.HOST].owns(block.address)
            if is_pageable or block.address % _ALIGNMENT:
                return buffer_access.copy_in(runtime, byte_ranges.read_buffer(runtime, part.buffer))
        elif home is Tier.HOST and block.address % part.layout.itemsize:
            data = byte_ranges.read_buffer(runtime, part.buffer).copy()
            return self._allocations.wrap_bytes(data)
        return None
