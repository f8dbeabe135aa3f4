"""The structs and numbers that the decoding kernels take. structs.cuh has the same."""

from typing import NamedTuple

from spanmem.device.kernels.arguments import dtype_of

MAX_DEFINITION = 8
"""The highest definition level that the kernels take, and so the most null masks of a leaf."""
VIEW_BYTES = 8
"""The size of a view, which locates a byte array in its page by a 32-bit start and length."""

# The conversions of a stored value into ours.
LITTLE_ENDIAN, BIG_ENDIAN, JULIAN_TIME, FIXED_BYTES, TEXT = range(5)

# What can be wrong with a page, by its header and then by its body. ../faults.py has the words.
NO_FAULT, BAD_HEADER, CUT_OFF, BAD_SIZE, BAD_ENCODING, BAD_DICTIONARY = range(6)
BAD_LEVELS, BAD_VALUES, BAD_CODE, WIDE_DECIMAL, BAD_LIST_SIZE = range(6, 11)
BEGINS_IN_LIST, BAD_ROW_COUNT = range(11, 13)

# The traits of a page, as bits. An unusual page may be valid, but is not for the kernels.
IS_DICTIONARY, HOLDS_CODES, HOLDS_VALUES, IS_FIRST_DATA_PAGE = 1, 2, 4, 8
HAS_CHECKSUM, IS_UNUSUAL = 16, 32


class ChunkWindow(NamedTuple):
    """Some bytes of a column chunk that begin with a page header, for `list_pages`."""

    leaf: int
    data: int
    nbytes: int
    chunk_bytes: int
    """The bytes from ``data`` to the end of the chunk."""
    chunk_values: int
    codec: int
    max_plain_bytes: int
    """The largest size that a page may state for itself, once it is decompressed."""
    earlier_pages: int
    headers: int
    capacity: int
    values_left: int
    """The values that the chunk has from here on. The kernel subtracts those that it lists."""

    # From the kernel.
    fault: int
    page_count: int
    """Unless this is less than ``capacity``, some of the headers may be missing."""
    listed_bytes: int
    """The offset after the last page listed, which may exceed ``nbytes``."""
    scratch_bytes: int
    traits: int
    """Those that any of the pages has."""
    dictionary_entries: int
    dictionary_bytes: int


class PageHeader(NamedTuple):
    """The header of a dictionary page, or of a data page that has values."""

    position: int
    """Where the page's body begins. The kernel counts from its window."""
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
    """A V2 page may do without its chunk's codec, and one with no body does."""
    scratch_bytes: int
    """The room for the page decompressed, for its levels and for its views."""
    traits: int


class PageRange(NamedTuple):
    """Neighbouring pages of a column chunk, which `describe_pages` adds to a batch's tables."""

    leaf: int
    codec: int
    headers: int
    page_count: int
    origin: int
    """The address from which the headers' positions count."""
    scratch: int
    first_page: int
    """The number of the range's first page in the batch."""
    first_page_of_chunk: int
    first_kept_row: int
    """For each of the pages, as in `Page`."""
    end_kept_row: int
    end_row: int
    """The row of the batch at which the range must end, or -1 if that is not known."""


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
    scratch: int
    """Scratch space for the slot numbers and the expanded values of its pages."""


class LeafTotals(NamedTuple):
    """The pages of one leaf in a batch, and what `sum_pages` finds of them."""

    pages: int
    page_count: int

    # From the kernel.
    fault: int
    faulty_page: int
    """The first page with a fault, counted within the leaf."""
    slots: int
    definitions: int
    """A bit for each definition level that occurs in the kept rows."""
    max_present: int
    expanded_bytes: int
    scratch_bytes: int
    text_bytes: int


class CodedDictionary(NamedTuple):
    """A dictionary page of text that may stay coded. All but ``page`` lies in host memory."""

    page: int
    text: int
    """Where `copy_entries` puts the page's bytes."""
    text_offset: int
    bounds: int
    """Where it puts each entry's start and end, counted as if the page began at ``text_offset``."""
    new_codes: int
    """The 32-bit codes that `recode_entries` puts in place of the entries, or 0."""


class Page(NamedTuple):
    """A page of a batch. The kernels fill it in by turns, from top to bottom."""

    # From `describe_pages`.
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
    traits: int
    first_of_chunk: int
    """The address of the page that has the dictionary, if there is one."""
    end_row: int
    """The row of the batch at which the page must end, or -1."""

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

    # From `sum_pages`.
    first_row: int
    first_slot: int
    scratch_offset: int
    first_text_byte: int

    # From `decode_pages`.
    slot_numbers: int
    """Scratch space for each stored value's slot, or 0 if the values fill the slots in order."""
    expanded: int
    text_bytes: int


CHUNK_WINDOW = dtype_of(ChunkWindow)
PAGE_HEADER = dtype_of(PageHeader)
PAGE_RANGE = dtype_of(PageRange)
NULL_MASK = dtype_of(NullMask)
LEAF = dtype_of(Leaf)
LEAF_TOTALS = dtype_of(LeafTotals)
CODED_DICTIONARY = dtype_of(CodedDictionary)
PAGE = dtype_of(Page)
