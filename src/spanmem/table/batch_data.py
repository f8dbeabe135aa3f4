"""Rows that are small enough to work on at once."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from spanmem.device.forks import cached_property
from spanmem.memory.buffer import Buffer
from spanmem.runtime import buffer_access
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.work import Work
from spanmem.table.layout import Ints, PhysicalLayout


@dataclass(frozen=True, eq=False)
class BatchData:
    """The data of a `PhysicalLayout`, in spillable buffers.

    ``counts`` has an entry for each level. For each strip, ``homes`` names its buffer, ``offsets``
    its start there, and ``widths`` its width: 0 for a mask left out because nothing is null.
    A batch that is a dictionary has a ``digest``; equal digests mean equal contents.
    """

    counts: Ints
    widths: Ints
    buffers: tuple[Buffer, ...]
    buffer_indices: Ints
    byte_offsets: Ints
    dictionaries: tuple["BatchData", ...] = ()
    digest: bytes = b""

    @classmethod
    def empty(cls, runtime: Runtime, form: PhysicalLayout) -> "BatchData":
        zero = buffer_access.copy_in(runtime, np.zeros(8, np.uint8))
        inner = tuple(cls.empty(runtime, values) for values in form.dictionaries)
        nowhere = np.zeros_like(form.widths)
        counts, digest = np.zeros(form.level_count, np.int64), repr(form.types).encode()
        return cls(counts, form.widths, (zero,), nowhere, nowhere, inner, digest)

    @property
    def rows(self) -> int:
        return int(self.counts[0])

    @cached_property
    def lists(self) -> list[list[int]]:
        """The counts, widths, homes and offsets, which Python reads faster so."""
        return [
            array.tolist()
            for array in (self.counts, self.widths, self.buffer_indices, self.byte_offsets)
        ]

    def addresses(self, work: Work) -> Ints:
        """Where each strip lies in the compute tier during ``work``; 0 for an absent mask."""
        bases = np.array([work.read(buffer) for buffer in self.buffers], np.int64)
        found: Ints = (bases[self.buffer_indices] + self.byte_offsets) * (self.widths > 0)
        return found

    def column(self, form: PhysicalLayout, index: int) -> "BatchData":
        return side_by_side(self.rows, [(form, self, range(index, index + 1))])


def side_by_side(
    rows: int, columns: Iterable[tuple[PhysicalLayout, BatchData, range]]
) -> BatchData:
    """Columns of any batches as one, with no copy. It keeps only the buffers that they lie in."""
    counts, widths, homes, offsets = [rows], list[int](), list[int](), list[int]()
    buffers: dict[Buffer, int] = {}
    dictionaries: list[BatchData] = []
    for form, batch, run in columns:
        strips, levels, own = form.extent_of(run)
        all_counts, all_widths, all_homes, all_offsets = batch.lists
        own_widths, own_homes = all_widths[strips], all_homes[strips]
        counts += all_counts[levels]
        widths += own_widths
        offsets += all_offsets[strips]
        dictionaries += batch.dictionaries[own]
        renumbered = dict.fromkeys(own_homes, 0)
        for home in dict.fromkeys(compress(own_homes, own_widths)):
            renumbered[home] = buffers.setdefault(batch.buffers[home], len(buffers))
        homes += map(renumbered.__getitem__, own_homes)
    table = np.array([widths, homes, offsets], np.int64)
    return BatchData(
        np.array(counts), table[0], tuple(buffers), table[1], table[2], tuple(dictionaries)
    )


_known: weakref.WeakKeyDictionary[Runtime, weakref.WeakValueDictionary[bytes, BatchData]]
_known = weakref.WeakKeyDictionary()


def intern_dictionary(runtime: Runtime, dictionary: BatchData) -> BatchData:
    """The one copy that a process keeps of a dictionary."""
    known = _known.setdefault(runtime, weakref.WeakValueDictionary())
    return known.setdefault(dictionary.digest, dictionary)


def with_shared_dictionaries(runtime: Runtime, batch: BatchData) -> BatchData:
    """For a batch that was unpickled."""
    shared = (intern_dictionary(runtime, d) if d.digest else d for d in batch.dictionaries)
    return replace(batch, dictionaries=tuple(shared))
