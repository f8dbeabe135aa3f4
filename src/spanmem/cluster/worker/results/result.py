"""One result in a worker's store, and its changes of state."""

import contextlib
import threading
import weakref
from dataclasses import replace
from typing import Any

from spanmem.cluster.worker.results import byte_ranges
from spanmem.cluster.worker.results.allocations import AllocationIndex
from spanmem.cluster.worker.results.frames import ResultFrames
from spanmem.cluster.worker.results.pickling import KEPT_BYTES, FrozenResult, ResultPart, pack
from spanmem.cluster.worker.results.search import ResultContents, plain_size, search_result
from spanmem.device import arrays
from spanmem.memory.block import Block
from spanmem.memory.buffer import Buffer, Pin, Tier
from spanmem.runtime import buffer_access

FROZEN: Any = object()
_WORTH_FETCHING_WHOLE = 0.5
_CHECKED_BYTES = 1 << 20
_loaded: "weakref.WeakSet[type]" = weakref.WeakSet()


class _BlockLease:
    """Keeps a block alive for the arrays that are built on it, and shows whether any is left."""

    __slots__ = ("__weakref__", "block")

    def __init__(self, block: Block) -> None:
        self.block = block


class StoredResult:
    """*Live*, it is the very object that the task returned, and holds the buffers under it.
    *Frozen*, it is a recipe, and its buffers may spill.

    ``homes`` has the tier that each buffer is used in. Freezing, fetching and thawing need
    ``lock``, and leave the result as it was if they fail. Any thread may read the fields.
    """

    def __init__(self, allocations: AllocationIndex, value: object, lazily: bool = False) -> None:
        """Never waits or spills. ``lazily``, a plain array is only counted, until `settle`."""
        self._allocations, self._runtime = allocations, allocations.runtime
        self.lock = threading.Lock()
        self.pins: set[object] = set()
        self.last_use = 0
        self.is_new = True
        self.value = FROZEN
        self.homes: dict[Buffer, Tier] = {}
        self._recipe: FrozenResult | None = None
        self._holds: dict[Buffer, Pin[Block]] = {}
        self._charge: Block | None = None
        self._tables: frozenset[Buffer] = frozenset()
        self.searched_whole, self.can_freeze, self.opaque = True, True, False
        self.unsettled = plain_size(value, self._runtime) if lazily else None
        if self.unsettled:
            self.value = value
            if self.unsettled[0] is Tier.HOST:
                self._count_on_host(self.unsettled[1])
        elif isinstance(value, ResultFrames):
            self._follow(value.recipe(allocations))
        else:
            self._come_alive(value, {}, 0, 0)

    @property
    def live(self) -> bool:
        return self.value is not FROZEN

    @property
    def fetched(self) -> bool:
        return self.live or bool(self._holds)

    @property
    def needs_shipping(self) -> bool:
        """Whether Dask's own serialisers would touch the GPU, or fail."""
        return bool(self._tables) or Tier.DEVICE in self.homes.values()

    def bytes_in(self, tier: Tier) -> int:
        """Whatever evicting it could free there."""
        charge = self._charge if tier is Tier.HOST else None
        other = charge.record.nbytes if charge and charge.record.nbytes > KEPT_BYTES else 0
        return other + sum(buffer.nbytes for buffer in self.homes if tier in buffer.blocks)

    def bytes_away(self, tier: Tier) -> int:
        """What fetching it would bring to a tier."""
        homes = self.homes.items()
        return sum(b.nbytes for b, home in homes if home is tier and tier not in b.blocks)

    def settle(self) -> None:
        """Find and hold the buffers under a result that has only been counted so far.

        Only one thread may call this at a time, and nothing else changes such a result. The
        method does not take ``lock``, whose holder may be waiting for the memory that the caller
        is trying to free.
        """
        if self.unsettled:
            self._charge = None
            self._come_alive(self.value, {}, 0, 0)
            self.unsettled = None

    def let_go(self) -> bool:
        """Freeze it, and hold nothing. False if that is so already. Raises what pickling does."""
        changed = self.fetched
        if self.live:
            recipe = self._pack()
            self._check(recipe)
            self._follow(recipe)
            self.value, self._charge = FROZEN, None
        self._holds = {}
        return changed

    def fetch(self, tables_too: bool = False) -> None:
        """Start bringing a frozen result's arrays home, and hold them there."""
        if self._recipe and not self._holds:
            self._follow(replace(self._recipe, parts=self._usable(self._recipe.parts)))
            self._holds = {
                buffer: self._runtime.memory.pin(buffer, home, pageable=True)
                for buffer, home in self.homes.items()
                if buffer not in self._tables
            }
        for buffer in self._tables if tables_too else ():
            self._runtime.memory.pin(buffer, self._runtime.memory.compute_tier).release()

    def thaw(self) -> Any:
        """The real object. Its copies have ended, so any stream may use it."""
        if not self.live:
            self.fetch()
            assert self._recipe is not None
            parts, holds = self._recipe.parts, self._holds
            for buffer, hold in holds.items():
                self._allocations.enter(buffer, hold)
                if hold.copy.ready:
                    hold.copy.ready.synchronize()
            value, in_use = self._build(self._recipe, holds)
            viewed = sum(part.nbytes for part in parts if part.buffer in in_use)
            copies = (b for b, hold in holds.items() if b not in in_use and hold.tier is Tier.HOST)
            copied = sum(buffer.nbytes for buffer in copies)
            self._come_alive(value, {buffer: holds[buffer] for buffer in in_use}, viewed, copied)
            self._recipe = None
        return self.value

    def ship(self, for_a_worker: bool, from_device: bool) -> ResultFrames:
        with self.lock:
            recipe = self._recipe or self._pack()
        return ResultFrames.of(recipe, self._runtime, for_a_worker, from_device)

    def _pack(self) -> FrozenResult:
        return pack(self.value, self._allocations, self.homes)

    def _check(self, recipe: FrozenResult) -> None:
        """Some objects pickle and then fail to load, and freezing would lose them.

        Where loading is costly, it is tried only until each class has been seen to load.
        """
        runtime, pickled = self._runtime, recipe.skeleton.pickled
        small = isinstance(pickled, bytes) or recipe.parts[pickled].nbytes <= _CHECKED_BYTES
        cheap = small and all(p.layout and not p.layout.on_device for p in recipe.parts)
        if any(cheap or kind not in _loaded for kind in recipe.classes):
            # On the GPU a loader may allocate, just when there is no room.
            with contextlib.suppress(MemoryError):
                holds = {
                    part.buffer: runtime.memory.pin(
                        part.buffer, part.home(Tier.HOST), pageable=True
                    )
                    for part in recipe.parts
                    if part.layout
                }
                self._build(recipe, holds)
                _loaded.update(recipe.classes)

    def _build(
        self, recipe: FrozenResult, holds: dict[Buffer, Pin[Block]]
    ) -> tuple[Any, set[Buffer]]:
        """The object, and the buffers that it has views of rather than copies."""
        leases: weakref.WeakValueDictionary[Buffer, _BlockLease] = weakref.WeakValueDictionary()

        def piece(part: ResultPart) -> Any:
            if not part.layout:
                return part.buffer
            block = holds[part.buffer].copy
            lease = leases.setdefault(part.buffer, _BlockLease(block))
            gpu = self._runtime.gpu if part.layout.on_device else None
            return part.layout.build(
                arrays.view(block.address, block.nbytes, lease, gpu), part.offset
            )

        value = recipe.skeleton.load([piece(part) for part in recipe.parts])
        return value, set(leases)

    def _follow(self, recipe: FrozenResult) -> None:
        self._recipe = recipe
        self._tables = frozenset(part.buffer for part in recipe.parts if not part.layout)
        self.homes = {
            part.buffer: part.home(self._runtime.memory.compute_tier) for part in recipe.parts
        }

    def _come_alive(
        self, value: object, holds: dict[Buffer, Pin[Block]], viewed: int, copied: int
    ) -> None:
        """``viewed`` of its bytes are known to lie in what ``holds`` holds, and ``copied`` not."""
        try:
            found = search_result(value, self._runtime)
        except Exception:  # a user's object, which can do anything; pickling will say more
            found = ResultContents(whole=False, opaque=True)
        for region in found.regions:
            buffer, hold = self._allocations.adopt(region, holds)
            holds[buffer] = hold
            viewed -= region.layout.nbytes
        self._tables, self._holds = frozenset(found.tables), holds
        homes = {buffer: hold.tier or Tier.HOST for buffer, hold in holds.items()}
        self.homes = homes | dict.fromkeys(self._tables, self._runtime.memory.compute_tier)
        self.searched_whole, self.can_freeze = found.whole, not found.left_to_cudf
        self.opaque = found.opaque
        if other := max(found.other_bytes - max(viewed, 0), copied if found.opaque else 0):
            self._count_on_host(other)
        self.value = value

    def _count_on_host(self, nbytes: int) -> None:
        self._charge = self._runtime.memory.pools[Tier.HOST].overdraw(nbytes)

    def _usable(self, parts: tuple[ResultPart, ...]) -> tuple[ResultPart, ...]:
        """The parts, with copies in place of those that cannot well be used where they lie."""
        runtime, shares = self._runtime, byte_ranges.shares_used(parts)
        copies: dict[Buffer, Buffer] = {}

        def usable(part: ResultPart) -> ResultPart:
            buffer, home = part.buffer, part.home(runtime.memory.compute_tier)
            if home not in buffer.blocks and shares[buffer] < _WORTH_FETCHING_WHOLE:
                data, offset, layout = byte_ranges.excerpt(runtime, part)
                return ResultPart(self._allocations.wrap_bytes(data.copy()), offset, layout)
            if buffer not in copies and (block := buffer.blocks.get(Tier.HOST)):
                # As it came off the network. Kernels read a table's host memory where it lies.
                unpinned = runtime.gpu and not runtime.memory.pools[Tier.HOST].owns(block.address)
                if not part.layout and (unpinned or block.address % 16):
                    copies[buffer] = buffer_access.copy_in(
                        runtime, byte_ranges.whole(runtime, buffer)
                    )
                elif home is Tier.HOST and part.layout and block.address % part.layout.itemsize:
                    data = byte_ranges.whole(runtime, buffer).copy()
                    copies[buffer] = self._allocations.wrap_bytes(data)
            return replace(part, buffer=copies[buffer]) if buffer in copies else part

        return tuple(map(usable, parts))
