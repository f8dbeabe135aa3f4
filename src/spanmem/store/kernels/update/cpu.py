"""The CPU kernels for what kernels.cu does. A chain here has any length, and is in item order."""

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
from spanmem.store.kernels.dtypes import BFLOAT16, FLOAT32, TYPE_CODES
from spanmem.store.kernels.rows import StridedRows
from spanmem.store.kernels.rows.cpu import id_at, row_at
from spanmem.store.kernels.update.rule import UpdateMethod
from spanmem.store.kernels.update.structs import GradientChains, IndexedRows, Rounding
from spanmem.table.kernels.hash.cpu import fold, shift_right, signed_at

_BOOL = TYPE_CODES[np.dtype(np.bool_)]
_BF16 = TYPE_CODES[BFLOAT16]
_F32 = TYPE_CODES[FLOAT32]
_ADD = int(UpdateMethod.ADD)
_SGD = int(UpdateMethod.SGD)
_ADAM = int(UpdateMethod.ADAM)
_ADAGRAD = int(UpdateMethod.ADAGRAD)
_HALF_EXPONENT_SHIFT = np.float32(2.0**112)  # from float16's exponent bias to float32's
_Floats = np.ndarray[Any, np.dtype[np.float32]]


@kernel
def link(count: int, chains: GradientChains) -> None:
    """Put each duplicate at the head of its representative's chain, the last one first."""
    links = chains.links
    for i in range(count - 1, -1, -1):
        representative = load_i32(chains.representatives + 4 * i)
        if representative >= 0 and representative != i:
            head = links + 8 * representative + 4
            store_i32(links + 8 * i + 4, load_i32(head))
            store_i32(head, i + 1)


@inlined
def _next_item(chains: GradientChains, item: int) -> Any:
    """Return the item after this one in its chain, or -1."""
    return load_i32(chains.links + 8 * item + 4) - 1


@inlined
def _as_float(bits: int) -> Any:
    return np.uint32(bits).view(np.float32)


@inlined
def _widen(type_code: int, bits: int) -> Any:
    """Return the value of the bits of a float16 or bfloat16."""
    if type_code == _BF16:
        return _as_float(bits << 16)
    sign = (bits & 0x8000) << 16
    magnitude = (bits & 0x7FFF) << 13
    if bits & 0x7C00 == 0x7C00:  # an infinity or a NaN
        return _as_float(sign | magnitude | 0x7F800000)
    return _as_float(sign | magnitude) * _HALF_EXPONENT_SHIFT


@inlined
def _narrow(type_code: int, value: Any) -> Any:
    """Return the bits of the nearest float16 or bfloat16. A tie goes to the even one."""
    bits: Any = np.int64(np.float32(value).view(np.uint32))
    if value != value:
        return 0x7FFF
    if type_code == _BF16:
        return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    sign = bits >> 16 & 0x8000
    magnitude = bits & 0x7FFFFFFF
    if magnitude < 113 << 23:  # subnormal, in units of 2^-24
        return sign | np.int64(np.rint(abs(value) * 2.0**24))
    rounded = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
    return sign | min(rounded, 0x7C00)


@kernel
def _round_stochastically(type_code: int, values: _Floats, row_seed: int) -> None:
    """Round each value to one of its two nearest half-precision values, with no bias."""
    for k in range(len(values)):
        nearest_bits = _narrow(type_code, values[k])
        nearest = _widen(type_code, nearest_bits)
        if nearest == values[k] or not math.isfinite(nearest):
            continue
        other = _widen(type_code, nearest_bits + (1 if abs(values[k]) > abs(nearest) else -1))
        chance = (values[k] - nearest) / (other - nearest)
        if shift_right(fold(row_seed, k), 40) * 2.0**-24 < chance:
            values[k] = other


@kernel
def _add_row(type_code: int, row: int, sums: _Floats) -> None:
    if type_code == _F32:
        for k in range(len(sums)):
            sums[k] += load_f32(row + 4 * k)
    else:
        for k in range(len(sums)):
            sums[k] += _widen(type_code, load_i16(row + 2 * k) & 0xFFFF)


@kernel
def _store_row(type_code: int, row: int, values: _Floats) -> None:
    if type_code == _F32:
        for k in range(len(values)):
            store_f32(row + 4 * k, values[k])
    else:
        for k in range(len(values)):
            store_i16(row + 2 * k, _narrow(type_code, values[k]))


@kernel
def _apply(
    method: int,
    factors: _Floats,
    step: int,
    grads: _Floats,
    weights: _Floats,
    first_row: int,
    second_row: int,
) -> None:
    """Take one optimizer step on a row. ``factors`` has the fields of `UpdateFactors`."""
    (
        scale,
        lr,
        decay,
        shrink,
        method_param1,
        method_param2,
        one_minus_param1,
        one_minus_param2,
        eps,
        log_beta1,
        log_beta2,
        _,
    ) = factors
    second_bias = np.float32(1)
    if method == _ADAM:
        lr = np.float32(lr / -math.expm1((step + 1.0) * log_beta1))
        second_bias = np.float32(1 / math.sqrt(-math.expm1((step + 1.0) * log_beta2)))
    if method == _ADAGRAD:
        lr_decay = method_param1
        lr = np.float32(lr / (1 + step * lr_decay))
    for k in range(len(grads)):
        grad = grads[k] * scale + decay * weights[k]
        first = load_f32(first_row + 4 * k) if first_row else np.float32(0)
        if method == _SGD:
            momentum, nesterov = method_param1, method_param2
            first = momentum * first + grad
            weights[k] -= lr * (grad + momentum * first if nesterov else first)
        elif method == _ADAM:
            beta1, beta2 = method_param1, method_param2
            first = beta1 * first + one_minus_param1 * grad
            second = beta2 * load_f32(second_row + 4 * k) + one_minus_param2 * grad * grad
            store_f32(second_row + 4 * k, second)
            weights[k] = weights[k] * shrink - lr * first / (np.sqrt(second) * second_bias + eps)
        else:
            if method == _ADAGRAD:
                first = first + grad * grad
            else:
                alpha = method_param1
                first = alpha * first + one_minus_param1 * grad * grad
            initial_sum = method_param2  # Adagrad's, and 0 for RMSprop
            weights[k] -= lr * grad / (np.sqrt(first + initial_sum) + eps)
        if first_row:
            store_f32(first_row + 4 * k, first)


@inlined
def _row_of(column: IndexedRows, i: int) -> Any:
    """Return the address of item ``i``'s row, or 0 for a state that the rule lacks."""
    return row_at(column.rows, id_at(column.ids, i)) if column.rows.length else 0


@kernel
def update_float(
    count: int,
    chains: GradientChains,
    grads: StridedRows,
    grad_type: int,
    scalars: int,
    weights: IndexedRows,
    weight_type: int,
    first: IndexedRows,
    second: IndexedRows,
    steps: IndexedRows,
    method: int,
    factor_words: tuple[int, ...],
    rounding: Rounding,
) -> None:
    """Add to or train rows that are computed in float32."""
    sums = np.empty(scalars, np.float32)
    values = np.empty(scalars, np.float32)
    words = np.empty(len(factor_words), np.int64)
    for k in range(len(factor_words)):
        words[k] = factor_words[k]
    factors = words.view(np.float32)

    for i in range(count):
        if load_i32(chains.representatives + 4 * i) != i:
            continue
        for k in range(scalars):
            sums[k] = values[k] = -0.0  # which, unlike 0.0, changes nothing that it is added to
        item = i
        while item >= 0:
            _add_row(grad_type, row_at(grads, item), sums)
            item = _next_item(chains, item)

        row = _row_of(weights, i)
        if method == _ADD:
            _add_row(weight_type, row, sums)
            _store_row(weight_type, row, sums)
            continue
        _add_row(weight_type, row, values)
        step_address = _row_of(steps, i)
        step = load_i32(step_address) if step_address else 0
        _apply(method, factors, step, sums, values, _row_of(first, i), _row_of(second, i))
        if rounding.keys:
            row_seed = fold(fold(0, rounding.seed), load_i64(rounding.keys + 8 * i))
            _round_stochastically(weight_type, values, row_seed)
        _store_row(weight_type, row, values)
        if step_address and step < 0x7FFFFFFF:
            store_i32(step_address, step + 1)


@kernel
def update_double(
    count: int,
    chains: GradientChains,
    grads: StridedRows,
    grad_type: int,
    scalars: int,
    weights: IndexedRows,
    *unused: Any,
) -> None:
    """Add to rows of float64. The arguments are those of `update_float`."""
    for i in range(count):
        representative = load_i32(chains.representatives + 4 * i)
        if representative >= 0:
            row = _row_of(weights, representative)
            added = row_at(grads, i)
            for k in range(0, 8 * scalars, 8):
                store_f64(row + k, load_f64(row + k) + load_f64(added + k))


@kernel
def update_integer(
    count: int,
    chains: GradientChains,
    grads: StridedRows,
    grad_type: int,
    scalars: int,
    weights: IndexedRows,
    *unused: Any,
) -> None:
    """Add to rows of integers, which wrap, or booleans. The arguments are `update_float`'s."""
    # The type codes after bool's run through 1, 2, 4 and 8 bytes, signed and then unsigned.
    width = 1 << (grad_type - 1) % 4 if grad_type else 1
    for i in range(count):
        representative = load_i32(chains.representatives + 4 * i)
        if representative < 0:
            continue
        row = _row_of(weights, representative)
        added = row_at(grads, i)
        for k in range(scalars):
            old = signed_at(row, width, k)
            new = signed_at(added, width, k)
            if width == 8:
                store_i64(row + 8 * k, np.uint64(old) + np.uint64(new))
            elif width == 4:
                store_i32(row + 4 * k, old + new)
            elif width == 2:
                store_i16(row + 2 * k, old + new)
            else:
                store_i8(row + k, np.int64((old | new) != 0) if grad_type == _BOOL else old + new)


@kernel
def random_normal(
    count: int, keys: int, out: int, type_code: int, scalars: int, seed: int, deviation_bits: int
) -> None:
    """Write float32 values by the Box-Muller transform, whatever ``type_code`` is."""
    deviation = np.int64(deviation_bits).view(np.float64)
    for i in range(count):
        word = fold(fold(seed, load_i64(keys + 8 * (i // scalars))), i % scalars)
        radius = math.sqrt(-2 * math.log((shift_right(word, 32) + 0.5) * 2.0**-32))
        angle = math.pi * (word & 0xFFFFFFFF) * 2.0**-31
        store_f32(out + 4 * i, deviation * radius * math.cos(angle))
