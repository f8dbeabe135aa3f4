"""Where a tensor's shards lie, and the way from a reader to them."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from spanmem.collectives.consistency import on_all_ranks
from spanmem.collectives.values import all_gather
from spanmem.context import Context
from spanmem.errors import OutOfMemory
from spanmem.memory.pools.ranges import round_up
from spanmem.runtime import regions
from spanmem.runtime.regions import LOCATIONS
from spanmem.runtime.runtime import Runtime
from spanmem.store.cache import BYTES_A_SLOT, CachedRowSource
from spanmem.store.cache.policy import Cache
from spanmem.store.kernels.dedup import OwnerMap
from spanmem.store.kernels.dtypes import RowType
from spanmem.store.placement.shared_memory import Unmappable, map_all, own_of_all
from spanmem.store.sources.exchange import RemoteRowSource
from spanmem.store.sources.local import RowSource, source_over

MAPPED_LAYOUTS = ("continuous", "chunked")
LAYOUTS = (*MAPPED_LAYOUTS, "distributed", "hierarchy")


@dataclass(frozen=True)
class ShardingSpec:
    """Rank r has the rows from ``bounds[r]`` to the next, and is on ``hosts[r]``."""

    bounds: Sequence[int]
    hosts: Sequence[str]
    layout: str
    location: str

    def range_of(self, rank: int) -> range:
        return range(self.bounds[rank], self.bounds[rank + 1])

    def owners(self) -> OwnerMap:
        return OwnerMap(len(self.hosts), self.bounds[:-1], range(len(self.hosts)))

    def neighbours(self, rank: int) -> list[int]:
        return [other for other, host in enumerate(self.hosts) if host == self.hosts[rank]]

    def relays(self, rank: int) -> OwnerMap:
        """On this host, an owner is stood for by the rank that has the same place on its own."""
        near, seen, via = self.neighbours(rank), dict.fromkeys(self.hosts, 0), []
        for host in self.hosts:
            via.append(near[seen[host] % len(near)])
            seen[host] += 1
        return OwnerMap(len(self.hosts), self.bounds[:-1], via)


def check_layout_and_location(runtime: Runtime, layout: str, location: str) -> None:
    if layout not in (*LAYOUTS, "auto"):
        raise ValueError(f"{layout!r} is not a layout; choose from {', '.join(LAYOUTS)}, auto")
    locations_for(runtime, location)


def locations_for(runtime: Runtime, location: str) -> list[str]:
    """Those to try, in order. Without a GPU, "cuda" means host memory."""
    if location not in (*LOCATIONS, "auto"):
        raise ValueError(f"{location!r} is not a location; choose 'cuda', 'cpu', 'disk' or 'auto'")
    chosen = LOCATIONS if location == "auto" else [location]
    return [*dict.fromkeys("cpu" if c == "cuda" and not runtime.gpu else c for c in chosen)]


class ShardedColumn:
    """A column of a tensor. All ranks make one together, through `place`.

    ``shard`` is this rank's rows, behind ``own_cache`` if it has one, and ``reader`` is all rows.
    ``copies`` caches other ranks' rows. ``addresses`` has where each shard lies, if it is mapped.
    """

    def __init__(
        self, ctx: Context, form: RowType, wishes: ShardingSpec, layout: str, location: str
    ) -> None:
        self.form, self.layout, self.location = form, layout, location
        self._ctx, self._wishes = ctx, wishes
        self.mapped = layout in MAPPED_LAYOUTS or ctx.size == 1
        runtime, width = ctx.runtime, form.nbytes
        ends = [bound * width for bound in wishes.bounds]
        if layout in MAPPED_LAYOUTS and ctx.size > 1:
            unit = max(all_gather(regions.granule(runtime, location), ctx))
            if layout == "continuous":
                sizes = [round_up(b, unit) - round_up(a, unit) for a, b in pairwise(ends)]
            else:
                sizes = [round_up(b - a, unit) for a, b in pairwise(ends)]
                ends = [0, *accumulate(sizes)]
            self.region = map_all(ctx, location, sizes if ends[-1] else [unit, *sizes[1:]])
            self.addresses = {rank: self.region.address + ends[rank] for rank in range(ctx.size)}
        else:
            nbytes, rmm = (
                ends[ctx.rank + 1] - ends[ctx.rank],
                runtime.memory.rmm and layout not in MAPPED_LAYOUTS,
            )
            self.region = own_of_all(ctx, location, nbytes, rmm)
            self.addresses = {ctx.rank: self.region.address}
        self.own_cache: CachedRowSource | None = None
        self.copies: CachedRowSource | None = None
        self.copies_stamp = 0
        self.shard = self.reader = self.plain(ctx.rank)

    def plain(self, *ranks: int) -> RowSource:
        """The shards of consecutive ranks, where they lie."""
        bounds = self._wishes.bounds
        pieces = [(bounds[rank], self.addresses[rank]) for rank in ranks]
        ids = range(bounds[ranks[0]], bounds[ranks[-1] + 1])
        return source_over(self._ctx.runtime, [self.region], pieces, self.form.nbytes, ids)

    def connect(self, cache: Cache | None) -> None:
        """Build the way from a reader to the shards. Sets ``alone`` if no other rank is on it."""
        ctx, wishes = self._ctx, self._wishes
        several_hosts = len(set(wishes.hosts)) > 1
        scope = cache and cache.scope
        if scope and (ctx.size == 1 or (scope == "host" and not several_hosts)):
            scope = "all"
        if cache and (scope == "all" or cache.write_back):
            reach, of = len(wishes.range_of(ctx.rank)), 1 if scope == "all" else 2
            self.shard = self.own_cache = self._cached(
                self.shard, cache, reach, of, cache.write_back
            )
        self.is_read_alone = ctx.size == 1 or (self.mapped and not self.own_cache)
        if ctx.size == 1:
            self.reader = self.shard
        elif self.is_read_alone:
            self.reader = self.plain(*range(ctx.size))
        else:
            self.reader = RemoteRowSource(ctx, wishes.owners(), self.shard)
        of, rows = 2 if self.own_cache else 1, wishes.bounds[-1]
        if cache and scope == "host":
            reach = -(-rows // len(wishes.neighbours(ctx.rank)))
            self.reader = self.copies = self._cached(self.reader, cache, reach, of)
        if several_hosts and (scope == "host" or self.layout == "hierarchy"):
            self.reader = RemoteRowSource(ctx, wishes.relays(ctx.rank), self.reader)
        if cache and scope == "device":
            self.reader = self.copies = self._cached(self.reader, cache, rows, of)

    def _cached(
        self, behind: RowSource, cache: Cache, reach: int, of: int, write_back: bool = False
    ) -> CachedRowSource:
        width = self.form.nbytes
        rows = cache._rows(width + BYTES_A_SLOT, reach, of)
        return CachedRowSource(self._ctx.runtime, behind, width, rows, write_back)


def place(ctx: Context, form: RowType, wishes: ShardingSpec, cache: Cache | None) -> ShardedColumn:
    """The first choice that works on all ranks. If one raises, all do."""
    runtime = ctx.runtime
    nbytes = len(wishes.range_of(ctx.rank)) * form.nbytes
    options = [
        (location, layout)
        for location in locations_for(runtime, wishes.location)
        if wishes.location != "auto" or regions.fits(runtime, location, nbytes)
        for layout in _layouts_for(ctx, wishes, location)
    ]
    everyones = all_gather(options, ctx)
    *others, last = [option for option in options if all(option in each for each in everyones)]
    for option in others:
        try:
            return _place_at(ctx, form, wishes, cache, *option)
        except (OutOfMemory, Unmappable):
            pass
    return _place_at(ctx, form, wishes, cache, *last)


def _layouts_for(ctx: Context, wishes: ShardingSpec, location: str) -> list[str]:
    hosts = len(set(wishes.hosts))
    if wishes.layout != "auto":
        return [wishes.layout]
    if hosts > 1:
        return ["hierarchy" if hosts < ctx.size else "distributed"]
    lanes = (
        ctx.comm_runtime.transfers.lane_to(ctx.process_group.members[rank])
        for rank in ctx.process_group.peers()
    )
    if location == "cuda" and (ctx.runtime.memory.rmm or any(lane != "mapped" for lane in lanes)):
        return ["distributed"]
    return ["continuous", "distributed"] if ctx.size > 1 else ["continuous"]


def _place_at(
    ctx: Context,
    form: RowType,
    wishes: ShardingSpec,
    cache: Cache | None,
    location: str,
    layout: str,
) -> ShardedColumn:
    runtime = ctx.runtime
    if runtime.memory.rmm and location == "cuda" and layout in MAPPED_LAYOUTS:
        warnings.warn(
            f"a {layout} tensor must be mapped, so its memory does not come from RMM; "
            "choose layout='distributed' for that",
            stacklevel=6,
        )
    placed = ShardedColumn(ctx, form, wishes, layout, location)
    at_hand = placed.mapped and location == ("cuda" if runtime.gpu else "cpu")
    try:
        on_all_ranks(
            ctx, lambda: placed.connect(None if at_hand and wishes.location == "auto" else cache)
        )
    except BaseException:
        placed.region.free()
        raise
    return placed
