"""The Numba twins of kernels.cu. A chain may be of any length here, and is in the items' order."""

import math
from typing import Any

import numpy as np

from spanmem.device.kernels.intrinsics import (
    inlined,
    kernel,
    load_f32,
    load_f64,
    load_i16,
    load_i32,
    load_i64,
    store_f32,
    store_f64,
    store_i8,
    store_i16,
    store_i32,
    store_i64,
)
from spanmem.store.kernels.rows import StridedRows
from spanmem.store.kernels.rows.cpu import id_at, row_at
from spanmem.table.kernels.hash.cpu import fold, shift_right, signed_at

_BOOL, _F16, _BF16, _F32 = 0, 9, 10, 11
_ADD, _SGD, _ADAM, _ADAGRAD = range(4)
_Chains = tuple[int, ...]
_Floats = np.ndarray[Any, np.dtype[np.float32]]
_FROM_HALF = np.float32(2.0**112)


@kernel
def link(count: int, chains: _Chains) -> None:
    leaders, links = chains[:2]
    for i in range(count - 1, -1, -1):
        leader = load_i32(leaders + 4 * i)
        if leader >= 0 and leader != i:
            store_i32(links + 8 * i + 4, load_i32(links + 8 * leader + 4))
            store_i32(links + 8 * leader + 4, i + 1)


@inlined
def _next(chains: _Chains, item: int) -> Any:
    """The item after this one in its chain, or -1."""
    return load_i32(chains[1] + 8 * item + 4) - 1


@inlined
def _as_float(bits: int) -> Any:
    return np.uint32(bits).view(np.float32)


@inlined
def _widen(kind: int, bits: int) -> Any:
    if kind == _BF16:
        return _as_float(bits << 16)
    sign, rest = (bits & 0x8000) << 16, (bits & 0x7FFF) << 13
    if bits & 0x7C00 == 0x7C00:
        return _as_float(sign | rest | 0x7F800000)
    return _as_float(sign | rest) * _FROM_HALF


@inlined
def _narrow(kind: int, value: Any) -> Any:
    """To the nearest, and from a tie to the even."""
    bits: Any = np.int64(np.float32(value).view(np.uint32))
    if value != value:
        return 0x7FFF
    if kind == _BF16:
        return bits + 0x7FFF + (bits >> 16 & 1) >> 16
    sign, rest = bits >> 16 & 0x8000, bits & 0x7FFFFFFF
    if rest < 113 << 23:  # subnormal, in units of 2^-24
        return sign | np.int64(np.rint(abs(value) * 2.0**24))
    return sign | min(rest - (112 << 23) + 0xFFF + (rest >> 13 & 1) >> 13, 0x7C00)


@kernel
def _round_stochastically(kind: int, values: _Floats, row_seed: int) -> None:
    """Round each to one of its two nearest half-precision values, with no bias."""
    for k in range(len(values)):
        nearest_bits = _narrow(kind, values[k])
        nearest = _widen(kind, nearest_bits)
        if nearest == values[k] or not math.isfinite(nearest):
            continue
        other = _widen(kind, nearest_bits + (1 if abs(values[k]) > abs(nearest) else -1))
        chance = (values[k] - nearest) / (other - nearest)
        if shift_right(fold(row_seed, k), 40) * 2.0**-24 < chance:
            values[k] = other


@kernel
def _add_row(kind: int, row: int, sums: _Floats) -> None:
    if kind == _F32:
        for k in range(len(sums)):
            sums[k] += load_f32(row + 4 * k)
    else:
        for k in range(len(sums)):
            sums[k] += _widen(kind, load_i16(row + 2 * k) & 0xFFFF)


@kernel
def _store_row(kind: int, row: int, values: _Floats) -> None:
    if kind == _F32:
        for k in range(len(values)):
            store_f32(row + 4 * k, values[k])
    else:
        for k in range(len(values)):
            store_i16(row + 2 * k, _narrow(kind, values[k]))


@kernel
def _apply(
    method: int, factors: _Floats, step: int, g: _Floats, w: _Floats, m: int, v: int
) -> None:
    scale, lr, decay, shrink, a, b, not_a, not_b, eps, log_a, log_b, bias = factors
    if method == _ADAM:
        lr = np.float32(lr / -math.expm1((step + 1.0) * log_a))
        bias = np.float32(1 / math.sqrt(-math.expm1((step + 1.0) * log_b)))
    if method == _ADAGRAD:
        lr = np.float32(lr / (1 + step * a))
    for k in range(len(g)):
        grad, first = g[k] * scale + decay * w[k], load_f32(m + 4 * k) if m else np.float32(0)
        if method == _SGD:
            first = a * first + grad
            w[k] -= lr * (grad + a * first if b else first)
        elif method == _ADAM:
            first, second = a * first + not_a * grad, b * load_f32(v + 4 * k) + not_b * grad * grad
            store_f32(v + 4 * k, second)
            w[k] = w[k] * shrink - lr * first / (np.sqrt(second) * bias + eps)
        else:
            first = first + grad * grad if method == _ADAGRAD else a * first + not_a * grad * grad
            w[k] -= lr * grad / (np.sqrt(first + b) + eps)
        if m:
            store_f32(m + 4 * k, first)


@inlined
def _row(rows: StridedRows, ids: int, i: int) -> Any:
    return row_at(rows, id_at(ids, i)) if rows.length else 0


@kernel
def update_real(
    count: int,
    chains: _Chains,
    grads: StridedRows,
    grad_kind: int,
    numbers: int,
    weights: StridedRows,
    ids: int,
    kind: int,
    first: StridedRows,
    first_ids: int,
    second: StridedRows,
    second_ids: int,
    steps: StridedRows,
    step_ids: int,
    method: int,
    words: tuple[int, ...],
    rounding: tuple[int, ...],
) -> None:
    keys, rounding_seed = rounding
    g, w = np.empty(numbers, np.float32), np.empty(numbers, np.float32)
    packed = np.empty(len(words), np.int64)
    for k in range(len(words)):
        packed[k] = words[k]
    factors = packed.view(np.float32)
    for i in range(count):
        if load_i32(chains[0] + 4 * i) != i:
            continue
        for k in range(numbers):
            g[k] = w[k] = -0.0
        item, row = i, _row(weights, ids, i)
        while item >= 0:
            _add_row(grad_kind, row_at(grads, item), g)
            item = _next(chains, item)
        if method == _ADD:
            _add_row(kind, row, g)
            _store_row(kind, row, g)
            continue
        _add_row(kind, row, w)
        step_at = _row(steps, step_ids, i)
        step = load_i32(step_at) if step_at else 0
        _apply(method, factors, step, g, w, _row(first, first_ids, i), _row(second, second_ids, i))
        if keys:
            _round_stochastically(kind, w, fold(fold(0, rounding_seed), load_i64(keys + 8 * i)))
        _store_row(kind, row, w)
        if step_at and step < 0x7FFFFFFF:
            store_i32(step_at, step + 1)


@kernel
def update_double(
    count: int,
    chains: _Chains,
    grads: StridedRows,
    _: int,
    numbers: int,
    out: StridedRows,
    ids: int,
    *rest: Any,
) -> None:
    for i in range(count):
        leader = load_i32(chains[0] + 4 * i)
        if leader >= 0:
            row, more = _row(out, ids, leader), row_at(grads, i)
            for k in range(0, 8 * numbers, 8):
                store_f64(row + k, load_f64(row + k) + load_f64(more + k))


@kernel
def update_whole(
    count: int,
    chains: _Chains,
    grads: StridedRows,
    kind: int,
    numbers: int,
    out: StridedRows,
    ids: int,
    *_: Any,
) -> None:
    width = 1 << (kind - 1) % 4 if kind else 1
    for i in range(count):
        leader = load_i32(chains[0] + 4 * i)
        if leader < 0:
            continue
        row, more = _row(out, ids, leader), row_at(grads, i)
        for k in range(numbers):
            old, new = signed_at(row, width, k), signed_at(more, width, k)
            if width == 8:
                store_i64(row + 8 * k, np.uint64(old) + np.uint64(new))
            elif width == 4:
                store_i32(row + 4 * k, old + new)
            elif width == 2:
                store_i16(row + 2 * k, old + new)
            else:
                store_i8(row + k, np.int64(old | new != 0) if kind == _BOOL else old + new)


@kernel
def draw(count: int, keys: int, out: int, kind: int, numbers: int, seed: int, bits: int) -> None:
    spread = np.int64(bits).view(np.float64)
    for i in range(count):
        word = fold(fold(seed, load_i64(keys + 8 * (i // numbers))), i % numbers)
        radius = math.sqrt(-2 * math.log((shift_right(word, 32) + 0.5) * 2.0**-32))
        angle = math.pi * (word & 0xFFFFFFFF) * 2.0**-31
        store_f32(out + 4 * i, spread * radius * math.cos(angle))
