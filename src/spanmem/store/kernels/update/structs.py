"""The arguments of the update kernels. Each struct has its fields in kernels.cu's order."""

import struct
from typing import NamedTuple

from spanmem.store.kernels.rows import NO_ROWS, StridedRows


class IndexedRows(NamedTuple):
    """Some rows, and the address of each item's id among them, or 0 for its own position."""

    rows: StridedRows
    ids: int = 0


NO_STATE = IndexedRows(rows=NO_ROWS)


class GradientChains(NamedTuple):
    """The addresses of the linked lists that lead from a representative to its duplicates."""

    representatives: int
    links: int
    """For each item, an int32 count of its duplicates, and the next item in its chain plus 1."""
    overflow_count: int
    """The number of ``overflow_rows`` in use. Only a GPU uses this and the fields below."""
    overflow_row_of: int
    """The overflow row of each representative whose chain is full."""
    overflow_rows: int
    """The sums of the gradients that did not fit in their chains."""
    step_sizes: int
    """Each representative's learning rate and bias correction, or 0 if rows count no steps."""


class UpdateFactors(NamedTuple):
    """The numbers of an `UpdateRule`, and those that follow from them."""

    scale: float
    lr: float
    decay: float
    shrink: float
    method_param1: float
    method_param2: float
    one_minus_param1: float
    one_minus_param2: float
    eps: float
    log_beta1: float
    log_beta2: float
    padding: float = 1.0

    def to_words(self) -> tuple[int, ...]:
        """Return the fields as pairs of float32, since kernels take only 64-bit words."""
        return struct.unpack("6q", struct.pack("12f", *self))


class Rounding(NamedTuple):
    """Seeds the stochastic rounding of half-precision rows, which keeps small steps on average.

    A draw depends only on ``seed``, the column and the item's key, so not on the ranks.
    """

    keys: int = 0
    """The address of each item's key, or 0 to round to the nearest."""
    seed: int = 0


TO_NEAREST = Rounding()
