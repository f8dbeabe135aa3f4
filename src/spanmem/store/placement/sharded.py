"""A column of a `DistTensor`: where its shards lie, and the stack of sources that reads them."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from spanmem.collectives.consistency import on_all_ranks
from spanmem.collectives.values import all_gather
from spanmem.config import parse_size
from spanmem.context import Context
from spanmem.errors import OutOfMemory
from spanmem.memory.pools.ranges import round_up
from spanmem.runtime import regions
from spanmem.runtime.regions import LOCATIONS, Region
from spanmem.runtime.runtime import Runtime
from spanmem.store.cache.policy import Cache
from spanmem.store.cache.source import INDEX_BYTES_PER_SLOT, CachedRowSource
from spanmem.store.kernels.dedup import OwnerMap
from spanmem.store.kernels.dtypes import RowType
from spanmem.store.kernels.rows import RowChunk
from spanmem.store.placement.shared_memory import Unmappable, allocate_mapped, allocate_private
from spanmem.store.sources.base import RowSource
from spanmem.store.sources.exchange import RemoteRowSource
from spanmem.store.sources.local import source_over

MAPPED_LAYOUTS = ("continuous", "chunked")
"""The layouts in which every rank maps every shard."""
LAYOUTS = (*MAPPED_LAYOUTS, "distributed", "hierarchy")


@dataclass(frozen=True)
class ShardingSpec:
    """How a tensor's rows are divided among the ranks, and the placement that was asked for."""

    bounds: Sequence[int]
    """The first id of each rank's shard, and then the number of rows."""
    hosts: Sequence[str]
    """The host of each rank."""
    layout: str
    """One of `LAYOUTS`, or "auto"."""
    location: str
    """One of `LOCATIONS`, or "auto"."""

    @property
    def host_count(self) -> int:
        return len(set(self.hosts))

    def range_of(self, rank: int) -> range:
        return range(self.bounds[rank], self.bounds[rank + 1])

    def owners(self) -> OwnerMap:
        """Return the map that sends each id to the rank that holds its row."""
        ranks = len(self.hosts)
        return OwnerMap(ranks=ranks, first_ids=self.bounds[:-1], destinations=range(ranks))

    def ranks_on_host_of(self, rank: int) -> list[int]:
        return [other for other, host in enumerate(self.hosts) if host == self.hosts[rank]]

    def relays(self, rank: int) -> OwnerMap:
        """Return the map that sends each id to the rank on this host that relays to its owner.

        That is the one with the same local rank as the owner, modulo the ranks on this host.
        """
        local_ranks = self.ranks_on_host_of(rank)
        seen_on_host = dict.fromkeys(self.hosts, 0)
        relays = []
        for host in self.hosts:
            relays.append(local_ranks[seen_on_host[host] % len(local_ranks)])
            seen_on_host[host] += 1
        return OwnerMap(ranks=len(self.hosts), first_ids=self.bounds[:-1], destinations=relays)


def check_layout_and_location(runtime: Runtime, layout: str, location: str) -> None:
    if layout not in (*LAYOUTS, "auto"):
        raise ValueError(f"{layout!r} is not a layout; choose from {', '.join(LAYOUTS)}, auto")
    locations_for(runtime, location)


def locations_for(runtime: Runtime, location: str) -> list[str]:
    """Return the locations to try, in order. Without a GPU, "cuda" means host memory."""
    if location not in (*LOCATIONS, "auto"):
        raise ValueError(f"{location!r} is not a location; choose 'cuda', 'cpu', 'disk' or 'auto'")
    if location == "auto":
        return [each for each in LOCATIONS if each != "cuda" or runtime.gpu]
    return ["cpu" if location == "cuda" and not runtime.gpu else location]


class ShardedColumn:
    """A ShardedColumn holds a tensor's rows, or one optimizer state for each of them.

    All ranks make one together, through `place_column`.
    """

    def __init__(
        self, ctx: Context, row_type: RowType, sharding: ShardingSpec, layout: str, location: str
    ) -> None:
        self._ctx = ctx
        self._sharding = sharding
        self.row_type = row_type
        self.layout = layout
        self.location = location
        self.is_mapped = layout in MAPPED_LAYOUTS or ctx.size == 1
        """Whether this rank can reach every shard."""

        self.addresses: dict[int, int] = {}
        """The address of each rank's shard, for those that this rank can reach."""
        if layout in MAPPED_LAYOUTS and ctx.size > 1:
            self.region = self._allocate_mapped()
        else:
            self.region = self._allocate_private()

        self.shard = self.uncached(ctx.rank)
        """This rank's rows, behind ``owner_cache`` if there is one."""
        self.reader = self.shard
        """All ranks' rows, once `build_reader` has run."""
        self.is_read_alone = ctx.size == 1
        """Whether ``reader`` needs no other rank."""
        self.owner_cache: CachedRowSource | None = None
        """The cache of this rank's own rows. Only this one is ever dirty."""
        self.reader_cache: CachedRowSource | None = None
        """The cache of copies of any rank's rows, which any write makes stale."""
        self.reader_cache_version = 0
        """The sum of the ranks' write counts for which ``reader_cache`` is valid."""

    def _allocate_mapped(self) -> Region:
        """Map all shards in one range, in which each rank allocates whole granules."""
        ctx = self._ctx
        granule = max(all_gather(regions.granule(ctx.runtime, self.location), ctx))
        offsets = [bound * self.row_type.nbytes for bound in self._sharding.bounds]
        if self.layout == "continuous":
            # Shards follow each other with no gap, so one may start in the previous rank's memory.
            rounded = [round_up(offset, granule) for offset in offsets]
            sizes = [stop - start for start, stop in pairwise(rounded)]
        else:
            sizes = [round_up(stop - start, granule) for start, stop in pairwise(offsets)]
            offsets = [0, *accumulate(sizes)]
        if offsets[-1] == 0:
            sizes[0] = granule  # an empty range cannot be mapped
        region = allocate_mapped(ctx, self.location, sizes)
        for rank in range(ctx.size):
            self.addresses[rank] = region.address + offsets[rank]
        return region

    def _allocate_private(self) -> Region:
        ctx = self._ctx
        nbytes = len(self._sharding.range_of(ctx.rank)) * self.row_type.nbytes
        rmm = ctx.runtime.memory.rmm and self.layout not in MAPPED_LAYOUTS
        region = allocate_private(ctx, self.location, nbytes, rmm=rmm)
        self.addresses[ctx.rank] = region.address
        return region

    def uncached(self, *ranks: int) -> RowSource:
        """Return a source straight over the shards of some consecutive ranks."""
        bounds = self._sharding.bounds
        width = self.row_type.nbytes
        chunks = [
            RowChunk.at(self.addresses[rank], first=bounds[rank], stride=width) for rank in ranks
        ]
        ids = range(bounds[ranks[0]], bounds[ranks[-1] + 1])
        return source_over(self._ctx.runtime, [self.region], chunks, width, ids)

    def build_reader(self, cache: Cache | None) -> None:
        """Stack the sources from the shard up to ``reader``.

        From the bottom, each only if needed: the owner's cache, the exchange with the owners, the
        host's cache, the exchange with the relays on this host, and this rank's cache.
        """
        ctx, sharding = self._ctx, self._sharding
        several_hosts = sharding.host_count > 1
        scope = cache.scope if cache else None
        if scope and (ctx.size == 1 or (scope == "host" and not several_hosts)):
            scope = "all"

        if cache and (scope == "all" or cache.write_back):
            self.owner_cache = self._cached(
                self.shard,
                cache,
                reachable_rows=len(sharding.range_of(ctx.rank)),
                caches_on_rank=1 if scope == "all" else 2,
                write_back=cache.write_back,
            )
            self.shard = self.owner_cache

        self.is_read_alone = ctx.size == 1 or (self.is_mapped and not self.owner_cache)
        if ctx.size == 1:
            self.reader = self.shard
        elif self.is_read_alone:
            self.reader = self.uncached(*range(ctx.size))
        else:
            self.reader = RemoteRowSource(ctx, sharding.owners(), self.shard)

        rows = sharding.bounds[-1]
        if cache and scope == "host":
            local_ranks = len(sharding.ranks_on_host_of(ctx.rank))
            self._add_reader_cache(cache, reachable_rows=-(-rows // local_ranks))
        if several_hosts and (scope == "host" or self.layout == "hierarchy"):
            self.reader = RemoteRowSource(ctx, sharding.relays(ctx.rank), self.reader)
        if cache and scope == "device":
            self._add_reader_cache(cache, reachable_rows=rows)

    def _add_reader_cache(self, cache: Cache, *, reachable_rows: int) -> None:
        self.reader_cache = self._cached(
            self.reader,
            cache,
            reachable_rows=reachable_rows,
            caches_on_rank=2 if self.owner_cache else 1,
            write_back=False,
        )
        self.reader = self.reader_cache

    def _cached(
        self,
        backing: RowSource,
        cache: Cache,
        *,
        reachable_rows: int,
        caches_on_rank: int,
        write_back: bool,
    ) -> CachedRowSource:
        """Return a cache for a source that can be asked for ``reachable_rows`` different rows."""
        width = self.row_type.nbytes
        size = parse_size(cache.size)
        if isinstance(size, float):
            rows = math.ceil(size * reachable_rows)
        else:
            rows = size // caches_on_rank // (width + INDEX_BYTES_PER_SLOT)
        rows = min(rows, 2 * reachable_rows)
        return CachedRowSource(self._ctx.runtime, backing, width, rows, write_back)


def place_column(
    ctx: Context, row_type: RowType, sharding: ShardingSpec, cache: Cache | None
) -> ShardedColumn:
    """Make a column at the first location and layout that works on all ranks.

    All ranks call this together, and if one raises then all do.
    """
    nbytes = len(sharding.range_of(ctx.rank)) * row_type.nbytes
    own_choices = []
    for location in locations_for(ctx.runtime, sharding.location):
        if sharding.location != "auto" or regions.fits(ctx.runtime, location, nbytes):
            own_choices += [(location, layout) for layout in _layouts_for(ctx, sharding, location)]
    choices = own_choices
    for theirs in all_gather(own_choices, ctx):
        choices = [choice for choice in choices if choice in theirs]

    *others, last = choices
    for choice in others:
        try:
            return _place_at(ctx, row_type, sharding, cache, *choice)
        except (OutOfMemory, Unmappable):
            pass
    return _place_at(ctx, row_type, sharding, cache, *last)


def _layouts_for(ctx: Context, sharding: ShardingSpec, location: str) -> list[str]:
    """Return the layouts to try at a location, in order."""
    if sharding.layout != "auto":
        return [sharding.layout]
    if sharding.host_count > 1:
        return ["hierarchy" if sharding.host_count < ctx.size else "distributed"]
    if location == "cuda" and (ctx.runtime.memory.rmm or not _maps_all_peers(ctx)):
        return ["distributed"]
    return ["continuous", "distributed"] if ctx.size > 1 else ["continuous"]


def _maps_all_peers(ctx: Context) -> bool:
    group = ctx.process_group
    lane_to = ctx.comm_runtime.transfers.lane_to
    return all(lane_to(group.members[rank]) == "mapped" for rank in group.peers())


def _place_at(
    ctx: Context,
    row_type: RowType,
    sharding: ShardingSpec,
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
    column = ShardedColumn(ctx, row_type, sharding, layout, location)
    is_in_compute_tier = location == ("cuda" if runtime.gpu else "cpu")
    if sharding.location == "auto" and column.is_mapped and is_in_compute_tier:
        cache = None  # it was asked for in case the rows did not fit there
    try:
        on_all_ranks(ctx, lambda: column.build_reader(cache))
    except BaseException:
        column.region.free()
        raise
    return column
