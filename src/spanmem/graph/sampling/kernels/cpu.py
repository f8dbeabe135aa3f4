"""The Numba twins of kernels.cu. One thread meets edges in order, so it numbers nodes at once."""

import math
from typing import Any

import numpy as np

from spanmem.device.kernels.intrinsics import (
    high_product,
    inlined,
    kernel,
    load_i32,
    load_i64,
    prefetch,
    store_i32,
    store_i64,
)
from spanmem.graph.sampling.kernels import cpu_draws as draws
from spanmem.graph.sampling.kernels.cpu_draws import TargetEdges, integer_at
from spanmem.graph.sampling.kernels.structs import (
    BATCH_STEP,
    DrawnEdges,
    Hop,
    HopScratch,
    NodeTable,
    SampleFault,
    SeedArray,
    SeedOutputs,
)
from spanmem.store.kernels.rows.cpu import row_at
from spanmem.table.kernels.hash.cpu import fold, signed_at, unsigned_at

_AHEAD, _AT_ONCE = 8, 1024


@inlined
def _count_in(cell: int) -> Any:
    return max(load_i64(cell), 0)


@inlined
def _claim(nodes: NodeTable, batch: int, node: int, number: int) -> tuple[int, bool]:
    """A node's slot, and whether it is new. If so, it gets ``number``."""
    slot = node
    if nodes.keys:
        key = batch * nodes.span + node
        slot = high_product(fold(0, key), nodes.slots)
        while load_i64(nodes.keys + 8 * slot) != key and load_i64(nodes.keys + 8 * slot) != -1:
            slot = slot + 1 if slot + 1 < nodes.slots else 0
        store_i64(nodes.keys + 8 * slot, key)
    if load_i32(nodes.marks + 4 * slot) != -1:
        return slot, False
    store_i32(nodes.marks + 4 * slot, number)
    return slot, True


@inlined
def _put(nodes: NodeTable, batch: int, node: int, number: int) -> None:
    store_i64(nodes.ids + 8 * number, node)
    if nodes.batch:
        store_i32(nodes.batch + 4 * number, batch)


@inlined
def _append(
    nodes: NodeTable, drawn: DrawnEdges, edge: int, batch: int, node: int, count: int
) -> int:
    slot, new = _claim(nodes, batch, node, count)
    store_i32(drawn.slots + 4 * edge, slot)
    if new:
        _put(nodes, batch, node, count)
    return count + new


@kernel
def plant(count: int, seeds: SeedArray, nodes: NodeTable, bed: SeedOutputs) -> None:
    store_i64(bed.size, count)
    store_i64(bed.seed, seeds.seed)
    for i in range(count):
        node, batch = signed_at(seeds.ids, seeds.width, i), seeds.first + i if nodes.batch else 0
        _put(nodes, batch, node, i)
        if bed.limits:
            limit = load_i64(seeds.times + 8 * i)
            store_i64(bed.limits + 8 * batch, limit)
            if math.isnan(draws.as_real(limit, bed.real_limits)):
                store_i64(bed.faults + 8 * SampleFault.SEED_TIME, i)
        if 0 <= node < nodes.span:
            _claim(nodes, batch, node, i)
        else:
            store_i64(bed.faults + 8 * SampleFault.SEED, i)


@kernel
def enter(
    count: int, given: SeedArray, nodes: NodeTable, drawn: DrawnEdges, scratch: HopScratch
) -> None:
    known = _count_in(drawn.before)
    for i in range(count):
        node = signed_at(given.ids, given.width, i)
        if not 0 <= node < nodes.span:
            node = 0
            store_i64(scratch.faults + 8 * SampleFault.NEIGHBOUR, i)
        known = _append(nodes, drawn, i, 0, node, known)
    store_i64(drawn.size, count)
    store_i64(drawn.after, known)


@inlined
def _target(hop: Hop, i: int) -> TargetEdges:
    edges, targets = hop.edges, hop.targets
    node, start, stop, limit = load_i64(targets.ids + 8 * i), 0, 0, 0
    if not edges.offsets.rows.stride:
        start, stop = load_i64(targets.spans + 16 * i), load_i64(targets.spans + 16 * i + 8)
    elif 0 <= node < edges.targets:
        start, stop = integer_at(edges.offsets, node), integer_at(edges.offsets, node + 1)
    if not 0 <= start <= stop <= edges.places:
        start = stop = 0
        store_i64(hop.scratch.faults + 8 * SampleFault.OFFSETS, node)
    batch = signed_at(targets.batch, 4, i) if targets.batch else 0
    if edges.times.rows.stride:
        limit = load_i64(targets.limits + 8 * (batch if targets.batch else i))
    seed = load_i64(targets.seeds + 8 * i * targets.seed_step) + batch * BATCH_STEP
    stream = fold(fold(seed, hop.rule.salt), node)
    real = load_i64(targets.real_limits + 8 * i) if targets.real_limits else hop.rule.real_limits
    return TargetEdges(start, stop - start, limit, stream, real, 0, 0)


@inlined
def _scanned_target(hop: Hop, i: int) -> TargetEdges:
    """Also finds the target's excluded links, which only the kernels that scan look at."""
    target = _target(hop, i)
    if not hop.excluded:
        return target
    key = load_i64((hop.targets.link_keys or hop.targets.ids) + 8 * i)
    sources, count = _excluded_sources(hop.excluded, key)
    return TargetEdges(
        target.start, target.degree, target.limit, target.stream, target.real_limit, sources, count
    )


@kernel
def _excluded_sources(table: int, key: int) -> tuple[int, int]:
    """Gives the address and the number of a target's sources in a `LinkTable`."""
    keys, size = load_i64(table), load_i64(table + 8)
    first = draws.lower_bound(keys, size, key)
    stop = draws.lower_bound(keys, size, key + 1)
    return keys + 8 * (size + first), stop - first


@inlined
def _is_scanned(hop: Hop, target: TargetEdges) -> bool:
    """A target with no weights, times or excluded links is drawn for without reading its edges."""
    return (
        hop.edges.weights.rows.stride | hop.edges.times.rows.stride | target.excluded_count
    ) != 0


@kernel
def measure(hop: Hop) -> None:
    total = 0
    for i in range(_count_in(hop.targets.start), _count_in(hop.targets.stop)):
        total += draws.taken(hop.rule, _target(hop, i).degree)
    store_i64(hop.drawn.size, total)


@inlined
def _count_eligible(hop: Hop, target: TargetEdges, i: int) -> int:
    eligible = 0
    for j in range(target.degree):
        weight = draws.weight_of(hop.edges, hop.rule, target, j)
        eligible += draws.is_eligible(weight)
        if weight != 0 and not draws.is_eligible(weight):
            store_i64(
                hop.scratch.faults + 8 * SampleFault.WEIGHT, load_i64(hop.targets.ids + 8 * i)
            )
    return eligible


@kernel
def measure_scanned(hop: Hop) -> None:
    total = 0
    for i in range(_count_in(hop.targets.start), _count_in(hop.targets.stop)):
        target = _scanned_target(hop, i)
        eligible = _count_eligible(hop, target, i) if _is_scanned(hop, target) else target.degree
        store_i32(hop.scratch.takes + 4 * i, draws.taken(hop.rule, eligible))
        total += draws.taken(hop.rule, eligible)
    store_i64(hop.drawn.size, total)


@inlined
def _aim(drawn: DrawnEdges, done: int, count: int, i: int) -> int:
    for edge in range(done, done + count):
        store_i32(drawn.cols + 4 * edge, i)
    return done + count


@kernel
def draw(hop: Hop) -> None:
    drawn, done, swaps = hop.drawn, 0, np.empty(draws.MOST_TRACED, np.int64)
    if load_i64(drawn.size) <= drawn.capacity:
        for i in range(_count_in(hop.targets.start), _count_in(hop.targets.stop)):
            target = _target(hop, i)
            count = min(draws.taken(hop.rule, target.degree), drawn.capacity - done)
            draws.draw_uniform(hop.rule, target, count, drawn.ids + 8 * done, swaps)
            done = _aim(drawn, done, count, i)
    _link(hop, done)


@kernel
def draw_scanned(hop: Hop) -> None:
    drawn, rule, done = hop.drawn, hop.rule, 0
    swaps = np.empty(draws.MOST_TRACED, np.int64)
    if load_i64(drawn.size) <= drawn.capacity:
        for i in range(_count_in(hop.targets.start), _count_in(hop.targets.stop)):
            target, places = _scanned_target(hop, i), drawn.ids + 8 * done
            count = signed_at(hop.scratch.takes, 4, i)
            if not _is_scanned(hop, target):
                draws.draw_uniform(rule, target, count, places, swaps)
            elif count and rule.replace and rule.fanout > 0:
                draws.draw_again_and_again(hop.edges, rule, target, count, places)
            elif count:
                draws.draw_distinct(hop.edges, rule, target, count, places)
            done = _aim(drawn, done, count, i)
    _link(hop, done)


measure_weighted = measure_timed = measure_excluding = measure_scanned
draw_few_weighted = draw_few_timed = draw_few_excluding = draw_scanned


@kernel
def _link(hop: Hop, count: int) -> None:
    """From places to sources and edge ids, in short loops whose cache misses overlap."""
    edges, drawn, nodes = hop.edges, hop.drawn, hop.nodes
    if not nodes.marks:
        return
    known, sources = _count_in(drawn.before), np.empty(_AT_ONCE, np.int64)
    for first in range(0, count, _AT_ONCE):
        stop = min(first + _AT_ONCE, count)
        for edge in range(first, stop):
            ahead = load_i64(drawn.ids + 8 * min(edge + 4 * _AHEAD, count - 1))
            prefetch(row_at(edges.neighbours.rows, ahead + edges.neighbours.shift))
            place = load_i64(drawn.ids + 8 * edge)
            sources[edge - first] = integer_at(edges.neighbours, place)
            if edges.ids.rows.stride:
                store_i64(drawn.ids + 8 * edge, integer_at(edges.ids, place))
        for edge in range(first, stop):
            if not nodes.keys:
                prefetch(nodes.marks + 4 * sources[min(edge + _AHEAD, stop - 1) - first])
            node, i = sources[edge - first], load_i32(drawn.cols + 4 * edge)
            if not 0 <= node < edges.sources:
                node, target = 0, load_i64(hop.targets.ids + 8 * i)
                store_i64(hop.scratch.faults + 8 * SampleFault.NEIGHBOUR, target)
            batch = signed_at(hop.targets.batch, 4, i) if nodes.batch else 0
            known = _append(nodes, drawn, edge, batch, node, known)
    store_i64(drawn.after, known)


@kernel
def hand_over(count: int, pieces: int, out: int) -> None:
    for piece in range(pieces, pieces + 32 * count, 32):
        size, items = _count_in(load_i64(piece)), load_i64(piece + 8)
        width, marks = load_i64(piece + 16), load_i64(piece + 24)
        for i in range(size):
            item = unsigned_at(items, width, i)
            store_i64(out + 8 * i, signed_at(marks, 4, item) if marks else item)
        out += 8 * size
