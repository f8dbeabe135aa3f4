"""What the host knows of some pages: totals for ranges of them, or an index of each one.

Row groups that fit one batch have a range for each column chunk, so that the host's work does not
grow with their pages. Only the kernels see those pages' headers.
"""

from dataclasses import dataclass

import numpy as np

from spanmem.device.forks import cached_property
from spanmem.device.kernels.arguments import Records
from spanmem.io.parquet.decoder.chunks import ColumnChunks, Flags
from spanmem.io.parquet.decoder.kernels import structs
from spanmem.table.layout import Ints


@dataclass(eq=False)
class PageRanges:
    """Ranges of neighbouring pages, sorted by chunk and position, and so by leaf.

    Each array has an entry a range. ``chunk`` says which of ``chunks`` the range lies in.
    """

    chunks: ColumnChunks
    chunk: Ints
    page_counts: Ints
    stored_bytes: Ints
    scratch_bytes: Ints
    data_values: Ints
    """The values of the data pages, with their nulls."""
    dictionary_entries: Ints
    dictionary_bytes: Ints
    traits: Ints
    """The bits of `structs.PageHeader.traits` that any of the pages has."""

    def __len__(self) -> int:
        return len(self.chunk)

    @cached_property
    def leaf(self) -> Ints:
        return self.chunks.leaf_of[self.chunk]

    @cached_property
    def first_of_leaf(self) -> Ints:
        """The number of each leaf's first range."""
        return self.leaf.searchsorted(np.arange(len(self.chunks.leaves)))

    def have(self, trait: int) -> Flags:
        """Say which ranges have a page with some trait."""
        return (self.traits & trait).astype(np.bool_)

    def by_leaf(self, values: Ints | Flags, combine: np.ufunc = np.add) -> Ints:
        """Sum or ``combine`` a value of each range for each leaf. Every leaf must have a range."""
        combined: Ints = combine.reduceat(values, self.first_of_leaf, dtype=np.int64)
        return combined

    def leaves_with(self, trait: int) -> Flags:
        """Say which leaves have a page with some trait."""
        return (self.by_leaf(self.traits, np.bitwise_or) & trait).astype(np.bool_)


class PageIndex(PageRanges):
    """Ranges of one page each, with their ``headers``, whose positions count in the file."""

    def __init__(self, chunks: ColumnChunks, chunk: Ints, headers: Records) -> None:
        self.headers = headers
        self.is_dictionary: Flags = headers["traits"] & structs.IS_DICTIONARY != 0
        super().__init__(
            chunks=chunks,
            chunk=chunk,
            page_counts=np.ones_like(chunk),
            stored_bytes=headers["stored_bytes"],
            scratch_bytes=headers["scratch_bytes"],
            data_values=headers["values"] * ~self.is_dictionary,
            dictionary_entries=headers["values"] * self.is_dictionary,
            dictionary_bytes=headers["plain_bytes"] * self.is_dictionary,
            traits=headers["traits"],
        )

    def take(self, numbers: Ints) -> "PageIndex":
        """Return the pages with these numbers, which ascend."""
        return PageIndex(self.chunks, self.chunk[numbers], self.headers.take(numbers))

    def renumbered(self, chunks: ColumnChunks, new_numbers: Ints) -> "PageIndex":
        """Return the pages of fewer ``chunks``, given each old chunk's number in those, or -1."""
        owners = new_numbers[self.chunk]
        return PageIndex(chunks, owners[owners >= 0], self.headers.compress(owners >= 0))

    def before_in_leaf(self, values: Ints) -> Ints:
        """Sum, for each page, a value of the earlier pages of its leaf."""
        before = values.cumsum() - values
        within: Ints = before - before[self.first_of_leaf][self.leaf]
        return within
