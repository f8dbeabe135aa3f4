"""The struct that the gather's kernels take. kernels.cu has the same fields."""

from typing import NamedTuple


class BufferMove(NamedTuple):
    """One column buffer to gather."""

    source: int
    """With 0 here, the target is a mask that says which rows exist."""
    target: int
    width: int


MOVE_BYTES = 8 * len(BufferMove._fields)
