"""The structs and numbers that the decoding kernels take. structs.cuh has the same."""

from typing import NamedTuple

from spanmem.device.kernels.arguments import dtype_of

MAX_DEFINITION = 8
"""The highest definition level that the kernels take, and so the most null masks of a leaf."""
VIEW_BYTES = 8
"""The size of a view, which locates a byte array in its page by a 32-bit start and length."""

# The conversions of a stored value into ours.
LITTLE_ENDIAN, BIG_ENDIAN, JULIAN_TIME, FIXED_BYTES, TEXT = range(5)

# What can be wrong with a page. ../measuring.py has the words for each.
NO_FAULT, BAD_LEVELS, BAD_VALUES, BAD_CODE, WIDE_DECIMAL, BAD_LIST_SIZE = range(6)


class ChunkWindow(NamedTuple):
    """Some bytes of a column chunk that begin with a page header. The kernel lists their pages."""

    data: int
    nbytes: int
    values_left: int
    """The values that the chunk has from here on. The kernel subtracts those that it lists."""
    headers: int
    capacity: int
    page_count: int
    """The kernel's result. If it exceeds ``capacity``, only that many headers were written."""
    listed_bytes: int
    """The kernel's result: the offset after the last page listed, which may exceed ``nbytes``."""


class PageHeader(NamedTuple):
    """The header of a dictionary page, or of a data page that has values."""

    chunk: int
    """Which column chunk the page belongs to. The host fills this in."""
    position: int
    """Where the page's body begins. The kernel counts from its window, and the host in the file."""
    kind: int
    stored_bytes: int
    plain_bytes: int
    checksum: int
    values: int
    encoding: int
    definition_encoding: int
    repetition_encoding: int
    definition_bytes: int
    repetition_bytes: int
    is_compressed: int


class NullMask(NamedTuple):
    """The mask of a leaf, or of a list or a struct above it."""

    mask: int
    definition: int
    """The least definition level at which the item is not null."""
    is_in_list: int


class Leaf(NamedTuple):
    """How one of Parquet's physical columns is stored, and where its values go in a batch.

    A *slot* is the place for a value or a null: a row, or in a list an element.
    """

    physical_type: int
    value_bytes: int
    """The size of a stored value, or 0 for booleans and byte arrays."""
    max_definition: int
    max_repetition: int
    slot_definition: int
    """The least definition level that takes a slot. A lower one is an empty or a null list."""
    list_size: int
    """The size of a fixed-size list, which takes that many slots even if it is null; else 0."""
    conversion: int
    nanoseconds_per_unit: int
    decimal_limit: int
    """The least magnitude that is too large for a decimal of up to 18 digits; else 0."""
    width: int
    """The bytes that a slot takes in ``values``."""
    rows: int
    slots: int
    values: int
    offsets: int
    """The offsets of text or of fixed-size bytes, which themselves go to ``values``."""
    text_sources: int
    """Scratch space for the address of each slot's text."""
    list_offsets: int
    masks: int
    mask_count: int


class Page(NamedTuple):
    """A decompressed page. The host and the kernels fill it in by turns, from top to bottom."""

    leaf: int
    kind: int
    encoding: int
    values: int
    """The number of values, with nulls and empty lists."""
    data: int
    """The page's bytes, without a V2 page's levels. `measure_pages` skips a V1 page's too."""
    data_bytes: int
    stored_levels: int
    repetition_bytes: int
    definition_bytes: int
    first_kept_row: int
    """The batch's rows, by their numbers in the page. Row -1 began in an earlier page."""
    end_kept_row: int
    repetitions: int
    """Scratch space for a byte a value."""
    definitions: int
    """The same. `measure_pages` makes this 0 if it sees at once that no value is null."""
    views: int
    """Scratch space for a view of each byte array."""

    # From `measure_pages`.
    fault: int
    rows: int
    """The rows that begin in the page."""
    continues_row: int
    present: int
    """The values that are stored, because they are not null."""
    kept_present: int
    kept_slots: int
    kept_definitions: int
    """A bit for each definition level that occurs in the kept rows."""
    expanded_bytes: int
    """The scratch space that the values need, if their encoding stores each in pieces."""

    # For `decode_pages`.
    dictionary: int
    dictionary_views: int
    dictionary_size: int
    first_row: int
    first_slot: int
    slot_numbers: int
    """Scratch space for each stored value's slot, or 0 if the values fill the slots in order."""
    expanded: int

    text_bytes: int
    """From `decode_pages`."""
    first_text_byte: int
    """For `copy_text`."""


CHUNK_WINDOW = dtype_of(ChunkWindow)
PAGE_HEADER = dtype_of(PageHeader)
NULL_MASK = dtype_of(NullMask)
LEAF = dtype_of(Leaf)
PAGE = dtype_of(Page)
