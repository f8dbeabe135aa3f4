"""Adds to rows or trains them, summing what equal ids bring. It also draws new random rows.

Start with `update`. rule.py describes an optimizer's step, and structs.py the kernels' arguments.
"""

import struct
from collections.abc import Sequence

from spanmem.device.kernels.module import KernelModule
from spanmem.memory.pools.ranges import round_up
from spanmem.store.kernels.dedup import DedupedIds
from spanmem.store.kernels.dtypes import FLOAT32, TRAINABLE_DTYPES, TYPE_CODES, RowType
from spanmem.store.kernels.rows import THREADS, StridedRows, access_width, cast, scratch_rows
from spanmem.store.kernels.scratch import ScratchSpace
from spanmem.store.kernels.update.rule import ADD, UpdateRule
from spanmem.store.kernels.update.structs import (
    NO_STATE,
    TO_NEAREST,
    GradientChains,
    IndexedRows,
    Rounding,
)

KERNELS = KernelModule(__file__)

_LONGEST_CHAIN = 32  # as in kernels.cu
_FLOAT_CODES = {TYPE_CODES[dtype] for dtype in TRAINABLE_DTYPES}


def update(
    scratch: ScratchSpace,
    ids: DedupedIds,
    grads: StridedRows,
    grad_type: RowType,
    weights: IndexedRows,
    weight_type: RowType,
    *,
    states: Sequence[IndexedRows] = (NO_STATE, NO_STATE, NO_STATE),
    rule: UpdateRule = ADD,
    rounding: Rounding = TO_NEAREST,
) -> None:
    """Apply ``rule`` once to the row of each distinct id, with the sum of its items' ``grads``.

    Item i brings row i of ``grads``. ``weights`` and ``states``, which are in the order of
    `StateNames`, must have a row for each representative.
    """
    count = ids.count
    scalars = weight_type.scalars
    if not (count and scalars):
        return
    first, second, steps = states
    method = int(rule.method)
    factors = rule.factors().to_words()
    accumulator = _accumulator_for(weight_type)
    sum_bytes = scalars * (4 if accumulator == "float" else 8)
    chains = _allocate_chains(scratch, ids, sum_bytes, counts_steps=steps is not NO_STATE)
    gradients = chains, grads, grad_type.type_code
    targets = weights, weight_type.type_code, first, second
    settings = method, factors, rounding

    if scratch.gpu is None:
        KERNELS.run(scratch, "link", count, chains)
        name = f"update_{accumulator}"
        KERNELS.run(scratch, name, count, *gradients, scalars, *targets, steps, *settings)
        return

    KERNELS.run(scratch, "link", count, chains, steps, method, factors)
    KERNELS.run(scratch, f"overflow_{accumulator}", count, *gradients, scalars)
    name = f"update_{accumulator}"
    packs = scalars
    if (
        accumulator == "float"
        and scalars % 4 == 0
        and _is_aligned_for_four(grads, grad_type)
        and _is_aligned_for_four(weights.rows, weight_type)
    ):
        name = "update_float4"
        packs = scalars // 4
    if rounding.keys:
        name += "_stochastic"
    lane_bits = min((packs - 1).bit_length(), 5)  # up to a warp shares a row
    arguments = *gradients, packs, lane_bits, *targets, *settings
    KERNELS.run(scratch, name, count, *arguments, tile=THREADS >> lane_bits)


def _accumulator_for(row_type: RowType) -> str:
    """Return the type that such rows are summed in, as the kernels' names have it."""
    if row_type.type_code in _FLOAT_CODES:
        return "float"
    return "double" if row_type.dtype.kind in "fc" else "integer"


def _allocate_chains(
    scratch: ScratchSpace, ids: DedupedIds, sum_bytes: int, *, counts_steps: bool
) -> GradientChains:
    count = ids.count
    overflow_bytes = _overflow_bytes(count, sum_bytes) if scratch.gpu else 0
    overflow_rows = scratch.take_zeros(overflow_bytes + 8 * count + 8, uncleared=12 * count)
    links = overflow_rows + overflow_bytes
    overflow_count = links + 8 * count
    step_sizes = overflow_count + 8
    return GradientChains(
        representatives=ids.representatives,
        links=links,
        overflow_count=overflow_count,
        overflow_row_of=step_sizes + 8 * count,
        overflow_rows=overflow_rows,
        step_sizes=step_sizes if counts_steps else 0,
    )


def _overflow_bytes(count: int, sum_bytes: int) -> int:
    """Return the room for overflow rows. Each needs a representative, a full chain and one more."""
    return round_up(count // (_LONGEST_CHAIN + 2) * sum_bytes, 16)


def _is_aligned_for_four(rows: StridedRows, row_type: RowType) -> bool:
    return access_width(rows.origin, rows.stride) >= 4 * row_type.nbytes // row_type.scalars


def training_scratch_bytes(count: int, row_type: RowType) -> int:
    """Return the scratch memory that `DedupedIds` and `update` take to train ``count`` items."""
    return 32 * count + _overflow_bytes(count, row_type.for_sums().nbytes) + 1024


def random_normal_rows(
    scratch: ScratchSpace, count: int, keys: int, row_type: RowType, seed: int, deviation: float
) -> StridedRows:
    """Return rows of a trainable dtype, each a function of only the seed and its key."""
    drawn_type = row_type if scratch.gpu else row_type.with_dtype(FLOAT32)
    drawn = scratch_rows(scratch, count, drawn_type.nbytes)
    (deviation_bits,) = struct.unpack("q", struct.pack("d", deviation))
    scalars = row_type.scalars
    arguments = keys, drawn.origin, drawn_type.type_code, scalars, seed, deviation_bits
    KERNELS.run(scratch, "random_normal", count * scalars, *arguments)
    if drawn_type is row_type:
        return drawn
    narrowed = scratch_rows(scratch, count, row_type.nbytes)
    cast(scratch, count, drawn, drawn_type, narrowed.origin, row_type)
    return narrowed
