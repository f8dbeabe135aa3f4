"""The rows of the tables that the encoding kernels read and fill. structs.cuh has the same fields.

An *item* is a position on a level of the record batch (see table/layout.py). A *value* is an item
of a leaf column that is not null, and has no null above it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spanmem.device.kernels.arguments import dtype_of

Words = NDArray[np.int64]

# The kinds of value. Up to FLOATING a value fits a word, and from there on it is a string of bytes.
BOOLEAN, SIGNED, UNSIGNED, FLOATING, WIDE_DECIMAL, TEXT, FIXED_TEXT = range(7)

MAX_DEPTH = 8
"""The most `PathStep`s from a column down to a leaf."""
MAX_DICTIONARY_BYTES = 1 << 20
FEW_ENTRIES = 256
"""A dictionary of so few entries is used, and the other encodings are not measured."""
MAX_EXTREME_BYTES = 4096
"""A column chunk has no minimum and maximum if either is longer."""
TILE_VALUES = 2048
"""How many values are encoded at a time, and so the longest run of levels or codes."""
MAX_TILE_RUNS = 256
"""A tile whose value changes more often is bit-packed."""
MAX_DELTA_BITS = 28
"""Wider deltas save little, and fastparquet misreads them."""
NONE = -1


class PathStep(NamedTuple):
    """A list or a struct on the way from a column to a leaf, or the leaf itself."""

    mask: int
    """The address of its null mask, or 0."""
    offsets: int
    """The address of a list's offsets, or 0."""
    offset_width: int
    is_nullable: int
    definition: int
    """The definition level of a null here."""
    repetition: int
    """The repetition level of each item here that is not the first of its list."""


class OutputChunk(NamedTuple):
    """One leaf column of the row group that is being encoded."""

    rows: int
    steps: int
    """The address of its `depth` `PathStep`s."""
    depth: int
    max_definition: int
    max_repetition: int
    kind: int
    size: int
    """The bytes of a plain value in the file, or 0 for `TEXT`."""
    values: int
    """The address of the values, or of a text's offsets. Each takes `width` bytes."""
    width: int
    text: int = 0
    text_end: int = 0
    """The address after the last byte of a text or a wide decimal."""
    input_codes: int = 0
    """For coded text, the address of each item's index into `values`. Otherwise it is 0."""
    input_code_width: int = 0
    item_cost: int = 0
    """Pages are cut at equal costs. A level or a byte of text costs 1, and an item this much."""
    page_cost: int = 0
    page_count: int = 0
    max_entries: int = 0
    """The most entries that its dictionary may have, or 0 to build none."""

    # The addresses of scratch arrays, or 0 for those that it does not need.
    definitions: int = 0
    repetitions: int = 0
    selection: int = 0
    """The items that are values, as int32."""
    counters: int = 0
    """Two words, which count the dictionary's entries and their bytes."""
    slots: int = 0
    """A hash table of twice `max_entries` int32, in which 0 is a free slot."""
    keys: int = 0
    """A word for each entry, which saves a CPU from comparing values. A GPU has none."""
    entries: int = 0
    """An item for each entry of the dictionary, as int32."""
    codes: int = 0
    """An int32 for each item: its code, or else the complement of an equal item that has one."""

    # Set by `measure_pages`.
    entry_count: int = 0
    """It is 0 if the dictionary outgrew its limits."""
    entry_bytes: int = 0

    # Set once the encoding has been chosen.
    code_bits: int = 0
    candidates: int = 0
    """The address of the least and the greatest item of each of its pages, as int32."""
    candidate_count: int = 0
    least: int = 0
    """The address for the least value, as statistics hold it."""
    greatest: int = 0

    # Set by `put_statistics`.
    least_bytes: int = NONE
    greatest_bytes: int = NONE


class OutputPage(NamedTuple):
    """One page of an `OutputChunk`. A data page holds whole rows."""

    chunk: int
    number: int
    """Its place among the chunk's data pages, or `NONE` for the dictionary page."""

    # Set by `shred_pages`.
    first_level: int
    """Where its levels lie in the chunk's `definitions` and `repetitions`."""
    level_count: int
    selection: int
    """The address of its values' items as int32, or 0 if they count up from `first_item`."""
    first_item: int
    value_count: int
    has_forbidden_null: int

    # Set by `measure_pages`.
    plain_bytes: int
    delta_bytes: int
    """It is `NONE` if the values cannot be stored as deltas."""
    zero_deltas: int
    """How many of its values equal the one before."""

    # Set once the encoding has been chosen.
    encoding: int
    target: int
    candidates: int
    """The address for its least and greatest item, which are `NONE` if it has no such items."""

    # Set by `encode_pages`.
    nbytes: int


STEP_DTYPE = dtype_of(PathStep)
CHUNK_DTYPE = dtype_of(OutputChunk)
PAGE_DTYPE = dtype_of(OutputPage)
