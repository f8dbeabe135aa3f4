"""The Numba twins of uniform.cuh and scanned.cuh: which of a target's edges are drawn."""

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

MOST_TRACED, _FEISTEL_ROUNDS = 64, 8
_LEAST = -(1 << 63)


class TargetEdges(NamedTuple):
    start: int
    degree: int
    limit: int
    stream: int
    real_limit: int
    excluded: int
    """The address of the sources, in rising order, whose edges may not be drawn."""
    excluded_count: int


@inlined
def integer_at(column: EdgeColumn, i: int) -> Any:
    item = row_at(column.rows, i + column.shift)
    return load_i64(item) if column.rows.stride == 8 else np.int64(load_i32(item))


@inlined
def _real_at(column: EdgeColumn, i: int) -> Any:
    item = row_at(column.rows, i + column.shift)
    return load_f64(item) if column.rows.stride == 8 else np.float64(load_f32(item))


@inlined
def as_real(word: int, is_real: int) -> Any:
    return np.int64(word).view(np.float64) if is_real else np.float64(word)


@inlined
def _bit_length(number: int) -> int:
    bits = 0
    while number >> bits:
        bits += 1
    return bits


@inlined
def taken(rule: DrawRule, eligible: int) -> int:
    if rule.fanout < 0 or not eligible:
        return eligible
    return rule.fanout if rule.replace else min(rule.fanout, eligible)


@inlined
def _below(stream: int, slot: int, bound: int) -> Any:
    return high_product(fold(stream, slot), bound)


@inlined
def _permuted(stream: int, slot: int, degree: int, half: int) -> int:
    mask = (1 << half) - 1
    while True:
        left, right = slot >> half, slot & mask
        for turn in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ fold(stream, right * _FEISTEL_ROUNDS + turn) & mask
        slot = left << half | right
        if slot < degree:
            return slot


@inlined
def draw_uniform(rule: DrawRule, target: TargetEdges, count: int, places: int, swaps: Any) -> None:
    start, degree, stream = target.start, target.degree, target.stream
    if rule.fanout < 0 or (degree <= rule.fanout and not rule.replace):
        for slot in range(count):
            store_i64(places + 8 * slot, start + slot)
    elif rule.replace:
        for slot in range(count):
            store_i64(places + 8 * slot, start + _below(stream, slot, degree))
    elif rule.fanout <= MOST_TRACED:
        for slot in range(count):
            place = swaps[slot] = slot + _below(stream, slot, degree - slot)
            for earlier in range(slot - 1, -1, -1):
                place = earlier if swaps[earlier] == place else place
            store_i64(places + 8 * slot, start + place)
    else:
        half = (_bit_length(degree - 1) + 1) // 2
        for slot in range(count):
            store_i64(places + 8 * slot, start + _permuted(stream, slot, degree, half))


@kernel
def lower_bound(values: int, count: int, value: int) -> int:
    """Gives the place of the first of some rising values that is at least ``value``."""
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
    place = lower_bound(target.excluded, target.excluded_count, source)
    return place < target.excluded_count and load_i64(target.excluded + 8 * place) == source


@inlined
def _is_in_time(edges: CsrEdges, rule: DrawRule, target: TargetEdges, time: int) -> Any:
    """Integers are compared exactly. If either time is a float, both are compared as float64."""
    if not (edges.real_times or target.real_limit):
        is_before = time < target.limit if rule.strict else time <= target.limit
        age = np.uint64(target.limit) - np.uint64(time)
        return is_before and age <= np.uint64(rule.whole_window)
    edge_time = as_real(time, edges.real_times)
    seed_time = as_real(target.limit, target.real_limit)
    is_before = edge_time < seed_time if rule.strict else edge_time <= seed_time
    # With no window, an infinite seed time gives a NaN, and no edge is too old.
    is_too_old = edge_time < seed_time - as_real(rule.real_window, 1)
    return is_before and not is_too_old


@inlined
def weight_of(edges: CsrEdges, rule: DrawRule, target: TargetEdges, j: int) -> Any:
    """Gives 0 for an edge that may not be drawn."""
    place = target.start + j
    if edges.times.rows.stride and not _is_in_time(
        edges, rule, target, integer_at(edges.times, place)
    ):
        return 0.0
    if target.excluded_count and _is_excluded(target, integer_at(edges.neighbours, place)):
        return 0.0
    return _real_at(edges.weights, place) if edges.weights.rows.stride else 1.0


@inlined
def is_eligible(weight: float) -> bool:
    return 0 < weight < math.inf


@inlined
def _key(edges: CsrEdges, rule: DrawRule, target: TargetEdges, j: int, weight: float) -> Any:
    if rule.last:
        time = integer_at(edges.times, target.start + j)
        return ~(_LEAST - time if edges.real_times and time < 0 else time)
    bits = fold(target.stream, j)
    if not edges.weights.rows.stride:
        return shift_right(bits, 1)
    return np.float64(-math.log((shift_right(bits, 12) + 0.5) * 2.0**-52) / weight).view(np.int64)


@kernel
def draw_distinct(
    edges: CsrEdges, rule: DrawRule, target: TargetEdges, count: int, places: int
) -> None:
    """Keeps up to twice as many as are wanted, and then drops the worse half."""
    keys, kept = np.empty(2 * count, np.int64), np.empty(2 * count, np.int64)
    size, worst = 0, ~_LEAST
    for j in range(target.degree):
        weight = weight_of(edges, rule, target, j)
        if is_eligible(weight):
            keys[size], kept[size] = _key(edges, rule, target, j, weight), target.start + j
            size += keys[size] <= worst
            if size == 2 * count:
                size, worst = count, _keep_best(keys, kept, size, count)
    if size > count:
        _keep_best(keys, kept, size, count)
    for slot in range(count):
        store_i64(places + 8 * slot, kept[slot] if slot < size else target.start)


@kernel
def _keep_best(keys: Any, kept: Any, size: int, count: int) -> Any:
    """In their order, with the later of equal keys. Gives the worst key that is left."""
    low, high, bound = keys[0], keys[0], 0
    for k in range(size):
        low, high = min(low, keys[k]), max(high, keys[k])
    while low < high and bound != count:
        middle, bound = (low >> 1) + (high >> 1) + (low & high & 1), 0
        for k in range(size):
            bound += keys[k] <= middle
        low, high = (middle + 1, high) if bound < count else (low, middle)
    skipped, to = -count, 0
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
def draw_again_and_again(
    edges: CsrEdges, rule: DrawRule, target: TargetEdges, count: int, places: int
) -> None:
    heaviest, whole, unit = 0.0, 0, float(1 << 62 - _bit_length(target.degree))
    for j in range(target.degree):
        weight = weight_of(edges, rule, target, j)
        heaviest = max(heaviest, weight) if is_eligible(weight) else heaviest
    for j in range(target.degree):
        whole += _share(weight_of(edges, rule, target, j), heaviest, unit)
    points = np.empty(count, np.int64)
    for slot in range(count):
        points[slot] = _below(target.stream, slot, whole)
    j, passed = -1, 0
    for turn in np.argsort(points):
        while passed <= points[turn] and j + 1 < target.degree:
            j += 1
            passed += _share(weight_of(edges, rule, target, j), heaviest, unit)
        store_i64(places + 8 * turn, target.start + j)


@inlined
def _share(weight: float, heaviest: float, unit: float) -> int:
    return math.ceil(weight / heaviest * unit) if is_eligible(weight) else 0
