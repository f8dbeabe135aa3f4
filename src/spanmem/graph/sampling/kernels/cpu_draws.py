"""Chooses which of one target's edges are drawn, on a CPU, as uniform.cuh and full_scan.cuh do."""

import math
from typing import Any, NamedTuple

import numpy as np

from spanmem.device.kernels.intrinsics import (
    high_product,
    inlined,
    kernel,
    load_f32,
    load_f64,
    load_i32,
    load_i64,
    store_i64,
)
from spanmem.graph.sampling.kernels.structs import CsrEdges, DrawRule, EdgeColumn
from spanmem.store.kernels.rows.cpu import row_at
from spanmem.table.kernels.hash.cpu import fold, shift_right

MAX_TRACED_FANOUT = 64
_FEISTEL_ROUNDS = 8
_INT64_MIN = -(1 << 63)


class TargetEdges(NamedTuple):
    """One target's edges, which are at the ``degree`` positions from ``start``."""

    start: int
    degree: int
    seed_time: int
    rng_key: int
    """Hashed with a counter to give each of the target's random numbers."""
    float_seed_time: int
    excluded: int
    """The address of the sources, in rising order, whose edges may not be drawn."""
    excluded_count: int


@inlined
def integer_at(column: EdgeColumn, i: int) -> Any:
    item = row_at(column.rows, i + column.shift)
    return load_i64(item) if column.rows.stride == 8 else np.int64(load_i32(item))


@inlined
def _float_at(column: EdgeColumn, i: int) -> Any:
    item = row_at(column.rows, i + column.shift)
    return load_f64(item) if column.rows.stride == 8 else np.float64(load_f32(item))


@inlined
def as_float(word: int, is_float: int) -> Any:
    """Convert a word to float64. If ``is_float``, it has the bits of one already."""
    return np.int64(word).view(np.float64) if is_float else np.float64(word)


@inlined
def _bit_length(number: int) -> int:
    bits = 0
    while number >> bits:
        bits += 1
    return bits


@inlined
def draw_count(rule: DrawRule, eligible: int) -> int:
    """Return how many edges a target gets, given how many are eligible."""
    if rule.fanout < 0 or not eligible:
        return eligible
    return rule.fanout if rule.replace else min(rule.fanout, eligible)


@inlined
def _random_below(rng_key: int, slot: int, bound: int) -> Any:
    return high_product(fold(rng_key, slot), bound)


@inlined
def _permuted(rng_key: int, slot: int, degree: int, half: int) -> int:
    """Apply a Feistel permutation of ``2 * half`` bits until the result is below ``degree``."""
    mask = (1 << half) - 1
    while True:
        left, right = slot >> half, slot & mask
        for turn in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ fold(rng_key, right * _FEISTEL_ROUNDS + turn) & mask
        slot = left << half | right
        if slot < degree:
            return slot


@inlined
def draw_uniform(
    rule: DrawRule, target: TargetEdges, count: int, positions: int, swaps: Any
) -> None:
    """Write the positions of ``count`` uniform draws. ``swaps`` is room for `MAX_TRACED_FANOUT`.

    Small fanouts trace a Fisher-Yates shuffle, and large ones walk a Feistel permutation. Neither
    looks at the edges that it skips.
    """
    start, degree, rng_key = target.start, target.degree, target.rng_key
    if rule.fanout < 0 or (degree <= rule.fanout and not rule.replace):
        for slot in range(count):
            store_i64(positions + 8 * slot, start + slot)
    elif rule.replace:
        for slot in range(count):
            store_i64(positions + 8 * slot, start + _random_below(rng_key, slot, degree))
    elif rule.fanout <= MAX_TRACED_FANOUT:
        for slot in range(count):
            position = swaps[slot] = slot + _random_below(rng_key, slot, degree - slot)
            for earlier in range(slot - 1, -1, -1):
                position = earlier if swaps[earlier] == position else position
            store_i64(positions + 8 * slot, start + position)
    else:
        half = (_bit_length(degree - 1) + 1) // 2
        for slot in range(count):
            store_i64(positions + 8 * slot, start + _permuted(rng_key, slot, degree, half))


@kernel
def lower_bound(values: int, count: int, value: int) -> int:
    """Return the index of the first of some rising values that is at least ``value``."""
    low, high = 0, count
    while low < high:
        middle = (low + high) // 2
        if load_i64(values + 8 * middle) < value:
            low = middle + 1
        else:
            high = middle
    return low


@inlined
def _is_excluded(target: TargetEdges, source: int) -> Any:
    position = lower_bound(target.excluded, target.excluded_count, source)
    return position < target.excluded_count and load_i64(target.excluded + 8 * position) == source


@inlined
def _is_in_time(edges: CsrEdges, rule: DrawRule, target: TargetEdges, time: int) -> Any:
    """Compare integer times exactly, and both times as float64 if either is a float."""
    if not (edges.float_times or target.float_seed_time):
        is_before = time < target.seed_time if rule.strict else time <= target.seed_time
        age = np.uint64(target.seed_time) - np.uint64(time)
        return is_before and age <= np.uint64(rule.int_window)
    edge_time = as_float(time, edges.float_times)
    seed_time = as_float(target.seed_time, target.float_seed_time)
    is_before = edge_time < seed_time if rule.strict else edge_time <= seed_time
    # With no window, an infinite seed time gives a NaN, and no edge is too old.
    is_too_old = edge_time < seed_time - as_float(rule.float_window, 1)
    return is_before and not is_too_old


@inlined
def weight_of(edges: CsrEdges, rule: DrawRule, target: TargetEdges, j: int) -> Any:
    """Return the weight of a target's edge number j, or 0 if it may not be drawn."""
    position = target.start + j
    if edges.times.rows.stride:
        time = integer_at(edges.times, position)
        if not _is_in_time(edges, rule, target, time):
            return 0.0
    if target.excluded_count and _is_excluded(target, integer_at(edges.neighbours, position)):
        return 0.0
    return _float_at(edges.weights, position) if edges.weights.rows.stride else 1.0


@inlined
def is_eligible(weight: float) -> bool:
    return 0 < weight < math.inf


@inlined
def _key(edges: CsrEdges, rule: DrawRule, target: TargetEdges, j: int, weight: float) -> Any:
    """Return an edge's key. The edges with the smallest keys are drawn."""
    if rule.last:
        time = integer_at(edges.times, target.start + j)
        # The bits of negative floats fall as they rise, so turn those round. The latest wins.
        return ~(_INT64_MIN - time if edges.float_times and time < 0 else time)
    bits = fold(target.rng_key, j)
    if not edges.weights.rows.stride:
        return shift_right(bits, 1)
    uniform = (shift_right(bits, 12) + 0.5) * 2.0**-52
    return np.float64(-math.log(uniform) / weight).view(np.int64)


@kernel
def draw_distinct(
    edges: CsrEdges, rule: DrawRule, target: TargetEdges, count: int, positions: int
) -> None:
    """Write the positions of the ``count`` edges with the smallest keys, in the order of the edges.

    This keeps up to twice as many as are wanted, and then drops the worse half.
    """
    keys = np.empty(2 * count, np.int64)
    kept = np.empty(2 * count, np.int64)
    size = 0
    worst = ~_INT64_MIN
    for j in range(target.degree):
        weight = weight_of(edges, rule, target, j)
        if is_eligible(weight):
            keys[size] = _key(edges, rule, target, j, weight)
            kept[size] = target.start + j
            size += keys[size] <= worst
            if size == 2 * count:
                worst = _keep_best(keys, kept, size, count)
                size = count
    if size > count:
        _keep_best(keys, kept, size, count)
    for slot in range(count):
        store_i64(positions + 8 * slot, kept[slot] if slot < size else target.start)


@kernel
def _keep_best(keys: Any, kept: Any, size: int, count: int) -> Any:
    """Move the ``count`` smallest of ``size`` keys to the front, and return a bound on them.

    They keep their order. Of equal keys, the later stay.
    """
    low = high = keys[0]
    for k in range(size):
        low, high = min(low, keys[k]), max(high, keys[k])
    # Bisect for a bound that ``count`` keys are within.
    within = 0
    while low < high and within != count:
        middle = (low >> 1) + (high >> 1) + (low & high & 1)  # their sum could overflow
        within = 0
        for k in range(size):
            within += keys[k] <= middle
        low, high = (middle + 1, high) if within < count else (low, middle)
    # If too many keys equal the bound, skip the first of them.
    skipped = -count
    to = 0
    for k in range(size):
        skipped += keys[k] <= high
    for k in range(size):
        if keys[k] == high and skipped:
            skipped -= 1
        elif keys[k] <= high:
            keys[to], kept[to] = keys[k], kept[k]
            to += 1
    return high


@kernel
def draw_with_replacement(
    edges: CsrEdges, rule: DrawRule, target: TargetEdges, count: int, positions: int
) -> None:
    """Write the positions of ``count`` independent draws by weight.

    Weights are scaled to integer shares, whose sums are exact in any order, as on a GPU.
    """
    unit = float(1 << (62 - _bit_length(target.degree)))
    heaviest = 0.0
    whole = 0
    for j in range(target.degree):
        weight = weight_of(edges, rule, target, j)
        heaviest = max(heaviest, weight) if is_eligible(weight) else heaviest
    for j in range(target.degree):
        whole += _integer_share(weight_of(edges, rule, target, j), heaviest, unit)
    points = np.empty(count, np.int64)
    for slot in range(count):
        points[slot] = _random_below(target.rng_key, slot, whole)
    j, passed = -1, 0
    for slot in np.argsort(points):
        while passed <= points[slot] and j + 1 < target.degree:
            j += 1
            passed += _integer_share(weight_of(edges, rule, target, j), heaviest, unit)
        store_i64(positions + 8 * slot, target.start + j)


@inlined
def _integer_share(weight: float, heaviest: float, unit: float) -> int:
    return math.ceil(weight / heaviest * unit) if is_eligible(weight) else 0
