"""Any number of copies at once, from whichever tier the sources lie in."""

from collections.abc import Callable

from spanmem.runtime.work import Work
from spanmem.table.layout import Ints

Copier = Callable[[Ints, bool], None]
"""Takes rows of (source, target, bytes, addend), and whether any source is across the bus.

A source of 0 fills with ones, and the addend is added to each int64.
"""


def copier(work: Work, most_copies: int, nbytes: int) -> Copier:
    """For one call. It takes its memory now, because the sources may later hold the rest."""
    if work.gpu:
        from spanmem.table.kernels.copies.cuda import prepare
    else:
        from spanmem.table.kernels.copies.cpu import prepare
    return prepare(work, most_copies, nbytes)
