"""Finds the one order of an ordered dictionary whose chunks have different categories.

Each chunk's dictionary says that its categories ascend. Together they give an order only if they
do not contradict each other, and place every category against every other.
"""

import graphlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from spanmem.table import types
from spanmem.table.layout import ArrowLayout, arrow_layout_of, as_large

ORDER_REMEDY = "give every chunk the same categories, or cast the column to its values' type"


class NoCommonOrder(ValueError):
    """The dictionaries of an ordered column contradict each other, or leave its order open."""


@dataclass(frozen=True)
class CategoryOrder:
    """A CategoryOrder lists categories in ascending order, each once and none null.

    ``positions`` has, for each dictionary that it was made from, where each of its entries is
    among the categories. That is -1 for a null entry.
    """

    categories: pa.Array
    positions: list[NDArray[np.int64]]


def common_order(dictionaries: Sequence[pa.Array]) -> CategoryOrder:
    """Unite one dictionary or more of one type. Raises `NoCommonOrder` if they give no order."""
    entries = _end_to_end(dictionaries)
    numbers = _numbered(entries)
    distinct, firsts = np.unique(numbers, return_index=True)
    values = entries.take(firsts[distinct >= 0])
    by_dictionary = np.split(numbers, np.cumsum([len(part) for part in dictionaries])[:-1])
    ascending = _ascending(by_dictionary, values)
    position_of = np.append(np.argsort(ascending), -1)  # a null's number, -1, finds the -1
    return CategoryOrder(
        categories=values.take(ascending).cast(dictionaries[0].type),
        positions=[position_of[own] for own in by_dictionary],
    )


def can_append(first: pa.Array, second: pa.Array) -> bool:
    """Say whether ``second`` keeps its order if its new categories follow those of ``first``."""
    numbers = _numbered(_end_to_end([first, second]))[len(first) :]
    return still_ascend(numbers[numbers >= 0])


def still_ascend(new_codes: NDArray[np.int64]) -> bool:
    """Say whether a dictionary's categories keep their order when its entries get these codes."""
    distinct = list(dict.fromkeys(new_codes.tolist()))
    return distinct == sorted(distinct)


def _end_to_end(dictionaries: Sequence[pa.Array]) -> pa.Array:
    type = dictionaries[0].type
    return pa.concat_arrays([part.cast(as_large(type) or type) for part in dictionaries])


def _numbered(entries: pa.Array) -> NDArray[np.int64]:
    """Number the distinct values from 0 as they first appear, and nulls as -1."""
    while isinstance(entries, pa.ExtensionArray):
        entries = entries.storage
    if arrow_layout_of(entries.type) is ArrowLayout.FIXED:  # Arrow cannot hash every such type
        entries = entries.view(pa.binary(entries.type.byte_width))
    return np.array(entries.dictionary_encode().indices.fill_null(-1), np.int64)


def _ascending(dictionaries: list[NDArray[np.int64]], values: pa.Array) -> NDArray[np.int64]:
    """Sort the numbers of ``values`` topologically, and raise unless there is just one way."""
    chains = {tuple(dict.fromkeys(own[own >= 0].tolist())) for own in dictionaries} - {()}
    if len(chains) <= 1:
        return np.arange(len(values))
    sorter = graphlib.TopologicalSorter[int]()
    for chain in sorted(chains):
        sorter.add(chain[0])
        for lower, higher in pairwise(chain):
            sorter.add(higher, lower)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        a, b = (values[number].as_py() for number in error.args[1][:2])
        raise NoCommonOrder(
            f"the chunks of an ordered dictionary disagree on whether {a!r} is below {b!r}; "
            f"{ORDER_REMEDY}"
        ) from None
    ascending = list[int]()
    while ready := sorter.get_ready():
        if len(ready) > 1:
            a, b = (values[number].as_py() for number in ready[:2])
            raise NoCommonOrder(
                f"no chunk of an ordered dictionary says whether {a!r} is below {b!r}; "
                f"{ORDER_REMEDY}"
            )
        ascending += ready
        sorter.done(*ready)
    return np.array(ascending, np.int64)


def check_codes(type: pa.DictionaryType, categories: int) -> None:
    """Raise if there are more categories than the type's codes can number."""
    if categories > types.range_of(type.index_type)[1] + 1:
        raise OverflowError(
            f"the chunks of a {type} column have {categories:,} entries between them, "
            "which is more than its codes can number; cast it to wider codes"
        )


def with_one_dictionary(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Give all chunks of an ordered dictionary the same categories. Other columns pass unchanged.

    pyarrow, pandas and Parquet's readers unite dictionaries as their entries first appear, which
    need not be their order.
    """
    type, chunks = column.type, column.chunks
    if not types.has_category_order(type):
        return column
    if all(a.dictionary.equals(b.dictionary) for a, b in pairwise(chunks)):
        return column
    order = common_order([chunk.dictionary for chunk in chunks])
    check_codes(type, len(order.categories))
    recoded = []
    for chunk, positions in zip(chunks, order.positions, strict=True):
        codes = pa.array(positions, type.index_type, mask=positions < 0).take(chunk.indices)
        recoded.append(pa.DictionaryArray.from_arrays(codes, order.categories, ordered=True))
    return pa.chunked_array(recoded, type)
