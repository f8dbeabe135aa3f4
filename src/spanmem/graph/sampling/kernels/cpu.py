"""The CPU kernels of neighbour sampling, which match those of kernels.cu.

One thread meets the edges in order, so it numbers each new node at once.
"""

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
    BATCH_SEED_STEP,
    DrawnEdges,
    Hop,
    HopScratch,
    LinkTable,
    NodeTable,
    OutputSegment,
    SampleFault,
    SeedArray,
    SeedOutputs,
)
from spanmem.store.kernels.rows.cpu import row_at
from spanmem.table.kernels.hash.cpu import fold, signed_at, unsigned_at

_PREFETCH_DISTANCE = 8
_EDGES_PER_PASS = 1024

# The byte offsets of the fields of those structs that kernels read from memory.
_LINKS_KEYS = 8 * LinkTable._fields.index("keys")
_LINKS_SIZE = 8 * LinkTable._fields.index("size")
_SEGMENT_SIZE = 8 * OutputSegment._fields.index("size")
_SEGMENT_ITEMS = 8 * OutputSegment._fields.index("items")
_SEGMENT_WIDTH = 8 * OutputSegment._fields.index("width")
_SEGMENT_MARKS = 8 * OutputSegment._fields.index("marks")
_SEGMENT_BYTES = 8 * len(OutputSegment._fields)


@inlined
def _read_count(cell: int) -> Any:
    """Read a cell that holds a count. One that was never written holds -1, which means 0."""
    return max(load_i64(cell), 0)


@inlined
def _claim(nodes: NodeTable, batch: int, node: int, number: int) -> tuple[int, bool]:
    """Return a node's slot, and whether it is new. If so, its mark becomes ``number``."""
    slot = node
    if nodes.keys:
        key = batch * nodes.id_bound + node
        slot = high_product(fold(0, key), nodes.num_slots)
        while load_i64(nodes.keys + 8 * slot) != key and load_i64(nodes.keys + 8 * slot) != -1:
            slot = slot + 1 if slot + 1 < nodes.num_slots else 0
        store_i64(nodes.keys + 8 * slot, key)
    if load_i32(nodes.marks + 4 * slot) != -1:
        return slot, False
    store_i32(nodes.marks + 4 * slot, number)
    return slot, True


@inlined
def _write_node(nodes: NodeTable, batch: int, node: int, number: int) -> None:
    store_i64(nodes.ids + 8 * number, node)
    if nodes.batch:
        store_i32(nodes.batch + 4 * number, batch)


@inlined
def _add_source(
    nodes: NodeTable, drawn: DrawnEdges, edge: int, batch: int, node: int, count: int
) -> int:
    """Look an edge's source up among ``count`` nodes, append it if new, and return their count."""
    slot, new = _claim(nodes, batch, node, count)
    store_i32(drawn.slots + 4 * edge, slot)
    if new:
        _write_node(nodes, batch, node, count)
    return count + new


@kernel
def load_seeds(count: int, seeds: SeedArray, nodes: NodeTable, outputs: SeedOutputs) -> None:
    """Make the seeds of one type the first of its nodes, and check them."""
    store_i64(outputs.size, count)
    store_i64(outputs.rng_seed, seeds.rng_seed)
    for i in range(count):
        node = signed_at(seeds.ids, seeds.width, i)
        batch = seeds.first + i if nodes.batch else 0
        _write_node(nodes, batch, node, i)
        if outputs.seed_times:
            seed_time = load_i64(seeds.times + 8 * i)
            store_i64(outputs.seed_times + 8 * batch, seed_time)
            if math.isnan(draws.as_float(seed_time, outputs.float_seed_times)):
                store_i64(outputs.faults + 8 * SampleFault.SEED_TIME, i)
        if 0 <= node < nodes.id_bound:
            _claim(nodes, batch, node, i)
        else:
            store_i64(outputs.faults + 8 * SampleFault.SEED, i)


@kernel
def insert_sources(
    count: int, sources: SeedArray, nodes: NodeTable, drawn: DrawnEdges, scratch: HopScratch
) -> None:
    """Append the new ones among sources that are known already, as for `append_unique`."""
    known = _read_count(drawn.nodes_before)
    for i in range(count):
        node = signed_at(sources.ids, sources.width, i)
        if not 0 <= node < nodes.id_bound:
            node = 0
            store_i64(scratch.faults + 8 * SampleFault.NEIGHBOUR, i)
        known = _add_source(nodes, drawn, i, 0, node, known)
    store_i64(drawn.size, count)
    store_i64(drawn.nodes_after, known)


@inlined
def _target(hop: Hop, i: int) -> TargetEdges:
    """Return the hop's target number i, with no edges if its offsets are wrong."""
    edges, targets = hop.edges, hop.targets
    node = load_i64(targets.ids + 8 * i)
    start = stop = seed_time = 0
    if not edges.offsets.rows.stride:
        start = load_i64(targets.edge_ranges + 16 * i)
        stop = load_i64(targets.edge_ranges + 16 * i + 8)
    elif 0 <= node < edges.num_targets:
        start = integer_at(edges.offsets, node)
        stop = integer_at(edges.offsets, node + 1)
    if not 0 <= start <= stop <= edges.num_edges:
        start = stop = 0
        store_i64(hop.scratch.faults + 8 * SampleFault.OFFSETS, node)
    batch = signed_at(targets.batch, 4, i) if targets.batch else 0
    if edges.times.rows.stride:
        seed_time = load_i64(targets.seed_times + 8 * (batch if targets.batch else i))
    seed = load_i64(targets.rng_seeds + 8 * i * targets.rng_seed_stride) + batch * BATCH_SEED_STEP
    rng_key = fold(fold(seed, hop.rule.salt), node)
    float_seed_time = hop.rule.float_seed_times
    if targets.float_seed_times:
        float_seed_time = load_i64(targets.float_seed_times + 8 * i)
    return TargetEdges(
        start=start,
        degree=stop - start,
        seed_time=seed_time,
        rng_key=rng_key,
        float_seed_time=float_seed_time,
        excluded=0,
        excluded_count=0,
    )


@inlined
def _full_scan_target(hop: Hop, i: int) -> TargetEdges:
    """Return `_target` with its excluded links, which only a full scan looks at."""
    target = _target(hop, i)
    if not hop.excluded:
        return target
    key = load_i64((hop.targets.link_keys or hop.targets.ids) + 8 * i)
    sources, count = _excluded_sources(hop.excluded, key)
    return TargetEdges(
        start=target.start,
        degree=target.degree,
        seed_time=target.seed_time,
        rng_key=target.rng_key,
        float_seed_time=target.float_seed_time,
        excluded=sources,
        excluded_count=count,
    )


@kernel
def _excluded_sources(table: int, key: int) -> tuple[int, int]:
    """Return the address and the number of a target's sources in a `LinkTable`."""
    keys = load_i64(table + _LINKS_KEYS)
    size = load_i64(table + _LINKS_SIZE)
    first = draws.lower_bound(keys, size, key)
    stop = draws.lower_bound(keys, size, key + 1)
    return keys + 8 * (size + first), stop - first


@inlined
def _needs_full_scan(hop: Hop, target: TargetEdges) -> bool:
    """Return whether a target has weights, times or excluded links, so its edges must be read."""
    edges = hop.edges
    return (edges.weights.rows.stride | edges.times.rows.stride | target.excluded_count) != 0


@kernel
def count_uniform(hop: Hop) -> None:
    """Count the edges that a hop with no weights, times or excluded links will draw."""
    total = 0
    for i in range(_read_count(hop.targets.start), _read_count(hop.targets.stop)):
        total += draws.draw_count(hop.rule, _target(hop, i).degree)
    store_i64(hop.drawn.size, total)


@inlined
def _count_eligible(hop: Hop, target: TargetEdges, i: int) -> int:
    eligible = 0
    for j in range(target.degree):
        weight = draws.weight_of(hop.edges, hop.rule, target, j)
        eligible += draws.is_eligible(weight)
        if weight != 0 and not draws.is_eligible(weight):
            node = load_i64(hop.targets.ids + 8 * i)
            store_i64(hop.scratch.faults + 8 * SampleFault.WEIGHT, node)
    return eligible


@kernel
def count_full_scan(hop: Hop) -> None:
    """Count the edges that a hop will draw, and keep each target's count for `draw_full_scan`."""
    total = 0
    for i in range(_read_count(hop.targets.start), _read_count(hop.targets.stop)):
        target = _full_scan_target(hop, i)
        eligible = (
            _count_eligible(hop, target, i) if _needs_full_scan(hop, target) else target.degree
        )
        store_i32(hop.scratch.draw_counts + 4 * i, draws.draw_count(hop.rule, eligible))
        total += draws.draw_count(hop.rule, eligible)
    store_i64(hop.drawn.size, total)


@inlined
def _write_cols(drawn: DrawnEdges, done: int, count: int, i: int) -> int:
    """Give target i the ``count`` edges after the first ``done``, and return their end."""
    for edge in range(done, done + count):
        store_i32(drawn.cols + 4 * edge, i)
    return done + count


@kernel
def draw_uniform(hop: Hop) -> None:
    """Draw the edges that `count_uniform` counted, if they fit."""
    drawn = hop.drawn
    swaps = np.empty(draws.MAX_TRACED_FANOUT, np.int64)
    done = 0
    if load_i64(drawn.size) <= drawn.capacity:
        for i in range(_read_count(hop.targets.start), _read_count(hop.targets.stop)):
            target = _target(hop, i)
            count = min(draws.draw_count(hop.rule, target.degree), drawn.capacity - done)
            draws.draw_uniform(hop.rule, target, count, drawn.edge_ids + 8 * done, swaps)
            done = _write_cols(drawn, done, count, i)
    _emit_edges(hop, done)


@kernel
def draw_full_scan(hop: Hop) -> None:
    """Draw the edges that `count_full_scan` counted, if they fit."""
    drawn, rule = hop.drawn, hop.rule
    done = 0
    swaps = np.empty(draws.MAX_TRACED_FANOUT, np.int64)
    if load_i64(drawn.size) <= drawn.capacity:
        for i in range(_read_count(hop.targets.start), _read_count(hop.targets.stop)):
            target = _full_scan_target(hop, i)
            positions = drawn.edge_ids + 8 * done
            count = signed_at(hop.scratch.draw_counts, 4, i)
            if not _needs_full_scan(hop, target):
                draws.draw_uniform(rule, target, count, positions, swaps)
            elif count and rule.replace and rule.fanout > 0:
                draws.draw_with_replacement(hop.edges, rule, target, count, positions)
            elif count:
                draws.draw_distinct(hop.edges, rule, target, count, positions)
            done = _write_cols(drawn, done, count, i)
    _emit_edges(hop, done)


# A GPU has a kernel for each set of filters, to save registers. Here one serves them all.
count_weighted = count_timed = count_excluding = count_full_scan
draw_few_weighted = draw_few_timed = draw_few_excluding = draw_full_scan


@kernel
def _emit_edges(hop: Hop, count: int) -> None:
    """Turn the positions into sources and edge ids, in short loops whose cache misses overlap."""
    edges, drawn, nodes = hop.edges, hop.drawn, hop.nodes
    if not nodes.marks:
        return
    known = _read_count(drawn.nodes_before)
    sources = np.empty(_EDGES_PER_PASS, np.int64)
    for first in range(0, count, _EDGES_PER_PASS):
        stop = min(first + _EDGES_PER_PASS, count)
        for edge in range(first, stop):
            ahead = load_i64(drawn.edge_ids + 8 * min(edge + 4 * _PREFETCH_DISTANCE, count - 1))
            prefetch(row_at(edges.neighbours.rows, ahead + edges.neighbours.shift))
            position = load_i64(drawn.edge_ids + 8 * edge)
            sources[edge - first] = integer_at(edges.neighbours, position)
            if edges.edge_ids.rows.stride:
                store_i64(drawn.edge_ids + 8 * edge, integer_at(edges.edge_ids, position))
        for edge in range(first, stop):
            if not nodes.keys:
                later_source = sources[min(edge + _PREFETCH_DISTANCE, stop - 1) - first]
                prefetch(nodes.marks + 4 * later_source)
            node = sources[edge - first]
            i = load_i32(drawn.cols + 4 * edge)
            if not 0 <= node < edges.num_sources:
                node = 0
                target = load_i64(hop.targets.ids + 8 * i)
                store_i64(hop.scratch.faults + 8 * SampleFault.NEIGHBOUR, target)
            batch = signed_at(hop.targets.batch, 4, i) if nodes.batch else 0
            known = _add_source(nodes, drawn, edge, batch, node, known)
    store_i64(drawn.nodes_after, known)


@kernel
def pack_output(count: int, segments: int, out: int) -> None:
    """Lay ``count`` `OutputSegment`s end to end at ``out``, as int64."""
    for segment in range(segments, segments + _SEGMENT_BYTES * count, _SEGMENT_BYTES):
        size = _read_count(load_i64(segment + _SEGMENT_SIZE))
        items = load_i64(segment + _SEGMENT_ITEMS)
        width = load_i64(segment + _SEGMENT_WIDTH)
        marks = load_i64(segment + _SEGMENT_MARKS)
        for i in range(size):
            item = unsigned_at(items, width, i)
            store_i64(out + 8 * i, signed_at(marks, 4, item) if marks else item)
        out += 8 * size
