"""The pages of some column chunks, as arrays with an entry a page, and their checks."""

import numpy as np

from spanmem.device.forks import cached_property
from spanmem.io.parquet import enums
from spanmem.io.parquet.decoder.chunks import ColumnChunks, Flags
from spanmem.io.parquet.decoder.kernels import structs
from spanmem.table.layout import Ints

MALFORMED_HEADER = "has a page header that is malformed or cut off"
_LARGE_PAGE_BYTES = 64 << 20

# The most bytes that a stored byte can stand for, by codec.
_MAX_RATIOS = np.ones(enums.LZ4_RAW + 1, np.int64)
_MAX_RATIOS[[enums.SNAPPY, enums.GZIP, enums.ZSTD]] = 22, 1032, 32768


def _valid_encodings() -> Flags:
    """Say, by physical type and encoding, which pairs the format allows."""
    valid = np.zeros((len(enums.PHYSICAL_TYPE_NAMES), enums.BYTE_STREAM_SPLIT + 1), np.bool_)
    integers, floats = [enums.INT32, enums.INT64], [enums.FLOAT, enums.DOUBLE]
    valid[:, [enums.PLAIN, enums.PLAIN_DICTIONARY, enums.RLE_DICTIONARY]] = True
    valid[enums.BOOLEAN, enums.RLE] = True
    valid[integers, enums.DELTA_BINARY_PACKED] = True
    valid[enums.BYTE_ARRAY, enums.DELTA_LENGTH_BYTE_ARRAY] = True
    valid[[enums.BYTE_ARRAY, enums.FIXED_LEN_BYTE_ARRAY], enums.DELTA_BYTE_ARRAY] = True
    valid[[*integers, *floats, enums.FIXED_LEN_BYTE_ARRAY], enums.BYTE_STREAM_SPLIT] = True
    return valid


_VALID_ENCODINGS = _valid_encodings()


class PageIndex:
    """Some pages of ``chunks``, sorted by chunk and position, and so by leaf.

    ``headers`` has a row for each field of `structs.PageHeader`, and a column for each page.
    """

    def __init__(self, chunks: ColumnChunks, headers: Ints) -> None:
        fields = dict(zip(structs.PageHeader._fields, headers, strict=True))
        self.chunks = chunks
        self.headers = headers
        self.chunk: Ints = fields["chunk"]
        self.position: Ints = fields["position"]
        self.kind: Ints = fields["kind"]
        self.stored_bytes: Ints = fields["stored_bytes"]
        self.plain_bytes: Ints = fields["plain_bytes"]
        self.checksum: Ints = fields["checksum"]
        self.values: Ints = fields["values"]
        self.encoding: Ints = fields["encoding"]
        self.repetition_bytes: Ints = fields["repetition_bytes"]
        self.definition_bytes: Ints = fields["definition_bytes"]
        self._level_encodings = {
            "max_repetition": fields["repetition_encoding"],
            "max_definition": fields["definition_encoding"],
        }

        self.leaf: Ints = chunks.leaf_of[self.chunk]
        self.is_dictionary: Flags = self.kind == enums.DICTIONARY_PAGE
        self.data_values: Ints = np.where(self.is_dictionary, 0, self.values)
        """The values of a data page, with its nulls; 0 for a dictionary."""
        is_coded = (self.encoding == enums.RLE_DICTIONARY) | (
            self.encoding == enums.PLAIN_DICTIONARY
        )
        self.holds_codes: Flags = is_coded & ~self.is_dictionary
        self.level_bytes: Ints = self.repetition_bytes + self.definition_bytes
        """The levels with which a V2 page begins, outside its compressed part."""
        is_compressed = (fields["is_compressed"] != 0) & (self.stored_bytes > self.level_bytes)
        self.codec: Ints = np.where(is_compressed, chunks.codecs[self.chunk], enums.UNCOMPRESSED)
        """A V2 page may do without its chunk's codec, and one with no body does."""

    def __len__(self) -> int:
        return len(self.chunk)

    def take(self, numbers: Ints) -> "PageIndex":
        """Return the pages with these numbers, which ascend."""
        return PageIndex(self.chunks, self.headers.take(numbers, axis=1))

    def renumbered(self, chunks: ColumnChunks, new_numbers: Ints) -> "PageIndex":
        """Return the pages of fewer ``chunks``, given each old chunk's number in those, or -1."""
        owners = new_numbers[self.chunk]
        headers = self.headers.compress(owners >= 0, axis=1)
        headers[structs.PageHeader._fields.index("chunk")] = owners[owners >= 0]
        return PageIndex(chunks, headers)

    def of_leaf(self, field: str) -> Ints:
        """Return a field of each page's `structs.Leaf`."""
        values: Ints = self.chunks.leaves.records[field][self.leaf]
        return values

    @cached_property
    def first_of_leaf(self) -> Ints:
        """The number of each leaf's first page. What uses this needs a page of every leaf."""
        return self.leaf.searchsorted(np.arange(len(self.chunks.leaves)))

    def by_leaf(self, values: Ints | Flags, combine: np.ufunc = np.add) -> Ints:
        """Sum a value of each page for each leaf, or else ``combine`` them."""
        combined: Ints = combine.reduceat(values, self.first_of_leaf, dtype=np.int64)
        return combined

    def before_in_leaf(self, values: Ints) -> Ints:
        """Sum, for each page, a value of the earlier pages of its leaf."""
        before = values.cumsum() - values
        within: Ints = before - before[self.first_of_leaf][self.leaf]
        return within

    @cached_property
    def scratch_sizes(self) -> Ints:
        """In four rows, each page's bytes decompressed, of its two levels, and of its views."""
        has_views = (self.of_leaf("physical_type") == enums.BYTE_ARRAY) & ~self.holds_codes
        views = self.values * np.where(self.encoding == enums.DELTA_BYTE_ARRAY, 2, has_views)
        data_bytes = np.maximum(self.plain_bytes - self.level_bytes, 1)
        return np.stack(
            [
                np.where(self.codec == enums.UNCOMPRESSED, 0, data_bytes),
                self.data_values * self.of_leaf("max_repetition"),
                self.data_values * np.sign(self.of_leaf("max_definition")),
                views * structs.VIEW_BYTES,
            ]
        )

    def require(self, is_sound: Flags, fault: str) -> None:
        """Raise for the first page that is not sound, naming its column."""
        self.chunks.require(is_sound, fault, self.chunk)

    def check(self) -> None:
        """Raise unless the sizes and the encoding of each page of whole chunks are possible."""
        chunks, stored, plain = self.chunks, self.stored_bytes, self.plain_bytes
        self.require(
            self.position + stored <= chunks.ends[self.chunk], "has a page that is cut off"
        )
        has_fields = (self.encoding | self.repetition_bytes | self.definition_bytes) >= 0
        max_level_bytes = np.minimum(stored, plain) * (self.kind == enums.DATA_PAGE_V2)
        has_room = (self.level_bytes >= 0) & (self.level_bytes <= max_level_bytes)
        self.require(has_fields & has_room & (plain >= 0), MALFORMED_HEADER)

        # Some writers state a chunk's size loosely, so that counts only against a large page.
        by_footer = np.clip(chunks.plain_bytes, _LARGE_PAGE_BYTES, (1 << 31) - 1)[self.chunk]
        by_codec = stored * _MAX_RATIOS[chunks.codecs][self.chunk]
        is_possible = plain <= np.minimum(by_footer, by_codec)
        self.require(is_possible, "has a page that states an impossible size")

        known_encodings = np.where(
            self.encoding <= enums.BYTE_STREAM_SPLIT, self.encoding, enums.PLAIN
        )
        is_valid = _VALID_ENCODINGS[self.of_leaf("physical_type"), known_encodings]
        self.require(is_valid, "has a page whose encoding does not suit its type")
        self._check_dictionaries()

    def _check_dictionaries(self) -> None:
        numbers = np.flatnonzero(self.is_dictionary)
        owners, encodings = self.chunk[numbers], self.encoding[numbers]
        records = self.chunks.leaves.records
        entry_bytes = np.where(
            records["physical_type"] == enums.BYTE_ARRAY, 4, records["value_bytes"]
        )
        least_bytes = self.values[numbers] * entry_bytes[self.leaf[numbers]]
        is_first = (numbers == 0) | (self.chunk[numbers - 1] != owners)
        is_plain = (encodings == enums.PLAIN) | (encodings == enums.PLAIN_DICTIONARY)
        is_sound = is_first & is_plain & (least_bytes <= self.plain_bytes[numbers])
        self.chunks.require(
            is_sound, "has a dictionary page that is malformed or misplaced", owners
        )

    def unusual_leaves(self) -> Flags:
        """Say which leaves have a page that may be valid, but is not for the kernels."""
        is_unusual = self.encoding > enums.BYTE_STREAM_SPLIT
        is_unusual |= self.holds_codes & (self.of_leaf("physical_type") == enums.BOOLEAN)
        for max_level, encodings in self._level_encodings.items():  # BIT_PACKED is deprecated.
            is_unusual |= (encodings != enums.RLE) & (self.of_leaf(max_level) > 0)

        # Arrow 2 and earlier compressed V2 pages that they marked as not compressed.
        is_unusual |= (self.codec == enums.UNCOMPRESSED) & (self.stored_bytes != self.plain_bytes)
        return self.by_leaf(is_unusual) > 0
