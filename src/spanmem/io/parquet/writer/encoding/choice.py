"""Chooses each column chunk's encoding, from the sizes that the kernels measured."""

import numpy as np

from spanmem.device.kernels.arguments import Records
from spanmem.io.parquet import enums
from spanmem.io.parquet.writer.encoding import structs
from spanmem.table.layout import Ints

_MAX_CODED_RATIO = 0.9
"""A dictionary must be this much smaller than the alternative, to repay being slower."""
_SKEW_ALLOWANCE = 1.5
"""How much larger codes may be than deltas, times the share of values that equal the one before.

Where a few values are very common, their codes compress better than their deltas.
"""


class EncodingChooser:
    """An EncodingChooser chooses for row groups that are alike, from any thread.

    Building a dictionary is the slowest step of encoding. So where one has lost, the leaf's next
    ones are given up after a few entries, except in a row group that is twice as large.
    """

    def __init__(self, leaf_count: int) -> None:
        self.dictionary_thresholds: Ints = np.zeros(leaf_count, np.int64)
        """For each leaf, the most items for which a large dictionary is not worth trying."""

    def choose(self, chunks: Records, pages: Records) -> Ints:
        """Return the encoding of each chunk's data pages, and set the chunks' ``code_bits``."""
        first_pages = np.flatnonzero(pages["number"] == 0)
        value_counts = np.add.reduceat(pages["value_count"], first_pages)
        plain_bytes = np.add.reduceat(pages["plain_bytes"], first_pages)
        delta_bytes = np.add.reduceat(pages["delta_bytes"], first_pages)
        has_deltas = np.minimum.reduceat(pages["delta_bytes"], first_pages) != structs.NONE
        has_deltas &= value_counts > 0

        entry_counts = chunks["entry_count"]
        _, chunks["code_bits"] = np.frexp(np.maximum(entry_counts - 1, 1))  # the bit length
        coded_bytes = chunks["entry_bytes"] + value_counts * chunks["code_bits"] // 8
        other_bytes = np.where(has_deltas, delta_bytes, plain_bytes)
        zero_deltas = np.add.reduceat(pages["zero_deltas"], first_pages)
        skew = has_deltas * zero_deltas / np.maximum(value_counts, 1)
        is_smaller = coded_bytes < (_MAX_CODED_RATIO + _SKEW_ALLOWANCE * skew) * other_bytes
        is_coded = (entry_counts > 0) & ((entry_counts <= structs.FEW_ENTRIES) | is_smaller)

        has_lost = (chunks["max_entries"] > structs.FEW_ENTRIES) & ~is_coded
        self.dictionary_thresholds = np.maximum(
            self.dictionary_thresholds, 2 * value_counts * has_lost
        )
        other_encodings = np.where(has_deltas, enums.DELTA_BINARY_PACKED, enums.PLAIN)
        return np.where(is_coded, enums.RLE_DICTIONARY, other_encodings)
