"""Adds to rows or trains them, summing what repeated ids bring."""

import enum
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from spanmem.device.kernels.module import KernelModule
from spanmem.memory.pools.ranges import round_up
from spanmem.store.kernels.dedup import DedupedIds
from spanmem.store.kernels.dtypes import FLOAT32, TRAINABLE_DTYPES, TYPE_CODES, RowType
from spanmem.store.kernels.rows import THREADS, StridedRows, access_width, cast, scratch_rows
from spanmem.store.kernels.scratch import ScratchSpace

Picked = tuple[StridedRows, int]
"""Rows, and the ids of each item's."""

_KERNELS = KernelModule(__file__)
_LONGEST_CHAIN = 32
_REAL_KINDS = {TYPE_CODES[dtype] for dtype in TRAINABLE_DTYPES}
_ABSENT = (StridedRows(0, 0, 0, 0), 0)


class UpdateMethod(enum.IntEnum):
    ADD = 0
    SGD = 1
    ADAM = 2
    ADAGRAD = 3
    RMSPROP = 4


class UpdateRule(NamedTuple):
    """A row's gradient is ``scale`` times the sum of those given, plus ``decay`` times the row.

    ``a`` and ``b`` are: SGD's momentum, and 1 for Nesterov's; Adam's betas; Adagrad's decay of
    ``lr``, and where its sums start; RMSprop's alpha. Adam first multiplies the row by ``shrink``.
    ``states`` names the columns of the first and second moments and the step count, or has None.
    """

    method: UpdateMethod = UpdateMethod.ADD
    scale: float = 1.0
    lr: float = 0.0
    decay: float = 0.0
    shrink: float = 1.0
    a: float = 0.0
    b: float = 0.0
    eps: float = 0.0
    states: tuple[str | None, str | None, str | None] = (None, None, None)

    @property
    def factors(self) -> tuple[int, ...]:
        """As in kernels.cu."""
        a, b = self.a, self.b
        logs = (math.log(beta) if beta > 0 else -math.inf for beta in (a, b))
        values = self.scale, self.lr, self.decay, self.shrink, a, b, 1 - a, 1 - b, self.eps
        return struct.unpack("6q", struct.pack("12f", *values, *logs, 1))


class Rounding(NamedTuple):
    """Seeds the stochastic rounding of half-precision rows, which keeps small steps on average.

    A draw depends only on ``seed``, the column and the item's key, so not on the ranks. ``keys`` is
    the address of those, or 0 to round to the nearest.
    """

    keys: int = 0
    seed: int = 0


ADD = UpdateRule()
TO_NEAREST = Rounding()


def update(
    step: ScratchSpace,
    repeats: DedupedIds,
    grads: tuple[StridedRows, RowType],
    weights: tuple[Picked, RowType],
    states: Sequence[Picked | None] = (None, None, None),
    rule: UpdateRule = ADD,
    rounding: Rounding = TO_NEAREST,
) -> None:
    """Item i brings row i of ``grads``. The other rows must exist for each leader."""
    count, (given, given_form), (rows, form) = repeats.count, grads, weights
    if not (count and (numbers := form.numbers)):
        return
    name = "real" if form.kind in _REAL_KINDS else "double" if form.dtype.kind in "fc" else "whole"
    first, second, steps = [state or _ABSENT for state in states]
    method, factors = int(rule.method), rule.factors
    spare_bytes = _spare_bytes(count, numbers * (4 if name == "real" else 8)) if step.gpu else 0
    spares = step.take_zeros(spare_bytes + 8 * count + 8, 12 * count)
    links = spares + spare_bytes
    paces = links + 8 * count + 8
    chains = repeats.leaders, links, paces - 8, paces + 8 * count, spares, paces * bool(states[2])
    if step.gpu is None:
        _KERNELS.run(step, "link", count, chains)
        rest = *rows, form.kind, *first, *second, *steps, method, factors, tuple(rounding)
        _KERNELS.run(step, f"update_{name}", count, chains, given, given_form.kind, numbers, *rest)
        return
    _KERNELS.run(step, "link", count, chains, (*steps[0], steps[1]), method, factors)
    _KERNELS.run(step, f"overflow_{name}", count, chains, given, given_form.kind, numbers)
    if name == "real" and numbers % 4 == 0 and _packs(given, given_form) and _packs(rows[0], form):
        name, numbers = "reals", numbers // 4
    if rounding.keys:
        name += "_stochastic"
    shift = min((numbers - 1).bit_length(), 5)
    columns = (*rows[0], rows[1]), form.kind, (*first[0], first[1]), (*second[0], second[1])
    arguments = chains, given, given_form.kind, numbers, shift, *columns, method, factors
    _KERNELS.run(step, f"update_{name}", count, *arguments, tuple(rounding), tile=THREADS >> shift)


def _spare_bytes(count: int, width: int) -> int:
    return round_up(count // (_LONGEST_CHAIN + 2) * width, 16)


def scratch_bytes(count: int, form: RowType) -> int:
    """What `DedupedIds` and `update` take to train rows."""
    return 32 * count + _spare_bytes(count, form.for_sums().nbytes) + 1024


def _packs(rows: StridedRows, form: RowType) -> bool:
    return access_width(*rows[:2]) >= 4 * form.nbytes // form.numbers


def draw(
    step: ScratchSpace, count: int, keys: int, form: RowType, seed: int, spread: float
) -> StridedRows:
    """Normal rows, each a function of the seed and its key. ``form`` is one of the `TRAINABLE_DTYPES`."""
    wide = form.of(FLOAT32) if step.gpu is None else form
    rows, (bits,) = (
        scratch_rows(step, count, wide.nbytes),
        struct.unpack("q", struct.pack("d", spread)),
    )
    arguments = keys, rows.origin, wide.kind, form.numbers, seed, bits
    _KERNELS.run(step, "draw", count * form.numbers, *arguments)
    if wide is form:
        return rows
    narrow = scratch_rows(step, count, form.nbytes)
    cast(step, count, (rows, 0), narrow.origin, wide, form)
    return narrow
