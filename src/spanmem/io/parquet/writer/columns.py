"""Prepares columns for pyarrow's Parquet writer, and names a column that cannot be written."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from spanmem.io.parquet.writer.options import WRITER_OPTIONS, empty_file
from spanmem.table.interop.to_arrow import arrow_batches
from spanmem.table.layout import ArrowLayout, LayoutNode, as_large, storage_of
from spanmem.table.record_batch import RecordBatch
from spanmem.table.types import has_category_order

_SMALL_DICTIONARY = 4096
READS_NULL_FIXED_LISTS = int(pa.__version__.partition(".")[0]) >= 26


def check_writable(schema: pa.Schema) -> None:
    """Raise `TypeError`, naming the column, if Parquet cannot hold one of a schema's types."""
    checked = set()
    for field in schema:
        reason = None if field.type in checked else _why_unwritable(field)
        if reason:
            raise TypeError(
                f"column {field.name!r} is {field.type}, which cannot be written as Parquet "
                f"({reason}); cast it or drop it"
            )
        checked.add(field.type)


def _why_unwritable(field: pa.Field) -> str | None:
    for type in _types_within(field.type):
        # pyarrow accepts these in a schema, and then fails to write or to read their rows.
        if pa.types.is_dictionary(type) and pa.types.is_nested(storage_of(type.value_type)):
            return "a dictionary's entries must be flat"
        if pa.types.is_fixed_size_list(type) and type.list_size == 0:
            return "a list of fixed size must have elements"
    try:
        empty_file(pa.schema([field]), {})
    except (pa.ArrowException, OSError) as error:
        return str(error).partition("\n")[0]
    return None


def _types_within(type: pa.DataType) -> Iterator[pa.DataType]:
    """Yield a type's storage type, and those of its children at every depth."""
    type = storage_of(type)
    yield type
    for index in range(type.num_fields):
        yield from _types_within(type.field(index).type)


def check_readable(table: pa.Table) -> None:
    """Raise `ValueError` for a column that this version of pyarrow would write but not read."""
    if READS_NULL_FIXED_LISTS:
        return
    for field, column in zip(table.schema, table.columns, strict=True):
        if pa.types.is_nested(storage_of(field.type)) and any(map(_has_null_list, column.chunks)):
            raise ValueError(
                f"column {field.name!r} cannot be written as Parquet, since pyarrow "
                f"{pa.__version__} cannot read a null list of fixed size; install pyarrow 26"
            )


def check_batch_is_readable(batch: RecordBatch, schema: pa.Schema) -> None:
    """`check_readable` a batch. Only a column that may have such a null is brought to the host."""
    if READS_NULL_FIXED_LISTS or ArrowLayout.FIXED_LIST not in batch.layout.arrow_layouts:
        return

    def may_have_null_list(node: LayoutNode, is_under_mask: bool) -> bool:
        is_masked = is_under_mask or (node.mask >= 0 and batch.mask_of(node) is not None)
        if is_masked and node.arrow_layout is ArrowLayout.FIXED_LIST:
            return True
        return any(may_have_null_list(child, is_masked) for child in node.children)

    for index, node in enumerate(batch.layout.columns):
        if may_have_null_list(node, is_under_mask=False):
            for column in arrow_batches([batch.select([index])], pa.schema([schema[index]])):
                check_readable(pa.Table.from_batches([column]))


def _has_null_list(array: pa.Array) -> bool:
    """Say whether a list of fixed size is null, at any depth, or lies in a struct that is."""
    if isinstance(array, pa.ExtensionArray):
        return _has_null_list(array.storage)
    if pa.types.is_fixed_size_list(array.type) and array.null_count:
        return True
    if pa.types.is_struct(array.type):
        return any(map(_has_null_list, array.flatten()))
    return pa.types.is_nested(array.type) and _has_null_list(array.values)


def check_orders_are_kept(group: pa.Table) -> None:
    """Raise `ValueError` if a row group's ordered dictionary would be read in another order.

    Parquet's readers give back a dictionary only of text or bytes, and only if the row group has
    just one. Other categories come back as plain values, and so must ascend as those do.
    """
    for field, column in zip(group.schema, group.columns, strict=True):
        if not any(map(has_category_order, _types_within(field.type))):
            continue
        by_chunk = map(_ordered_categories, column.chunks)
        for first, *others in zip(*by_chunk, strict=True):
            if as_large(first.type):
                is_kept = all(first.equals(other) for other in others)
                remedy = "give all its chunks the same categories"
            else:
                is_kept = all(map(_ascend, [first, *others]))
                remedy = "cast the categories to text"
            if not is_kept:
                raise ValueError(
                    f"column {field.name!r} cannot be written as Parquet, which would lose the "
                    f"order of its categories; {remedy}, or cast the column to plain values"
                )


def _ordered_categories(array: pa.Array) -> Iterator[pa.Array]:
    """Yield the categories of each ordered dictionary within an array."""
    if isinstance(array, pa.ExtensionArray):
        yield from _ordered_categories(array.storage)
    elif has_category_order(array.type):
        yield array.dictionary
    elif pa.types.is_struct(array.type):
        for index in range(array.type.num_fields):
            yield from _ordered_categories(array.field(index))
    elif pa.types.is_nested(array.type):
        yield from _ordered_categories(array.values)


def _ascend(categories: pa.Array) -> bool:
    values = categories.view(storage_of(categories.type)).drop_null()
    if pa.types.is_float16(values.type):  # Arrow cannot compare these
        values = values.cast(pa.float32())
    return not pc.any(pc.less(values[1:], values[:-1])).as_py()


def unwritable_values_error(name: str, cause: Exception) -> ValueError:
    return ValueError(f"column {name!r} cannot be written as Parquet ({cause}); cast it or drop it")


@contextmanager
def naming_the_column(table: pa.Table) -> Iterator[None]:
    """If pyarrow refuses a table's values, find the column by writing each alone to nowhere."""
    try:
        yield
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        for index, field in enumerate(table.schema):
            try:
                pq.write_table(table.select([index]), pa.MockOutputStream(), **WRITER_OPTIONS)
            except pa.ArrowException as error:
                raise unwritable_values_error(field.name, error) from None
        raise


def with_large_text(field: pa.Field) -> pa.Field:
    """Give a column of text or bytes 64-bit offsets, and replace views at any depth likewise.

    A row group's text may then exceed 2 GiB, and pyarrow cannot write string views inside a struct.
    """
    type, kinds = field.type, pa.types
    if large := as_large(type):
        return field.with_type(large)
    if not any(map(_is_view, _types_within(type))):
        return field
    type = storage_of(type)
    children = [with_large_text(type.field(index)) for index in range(type.num_fields)]
    if kinds.is_struct(type):
        return field.with_type(pa.struct(children))
    if kinds.is_map(type):
        return field.with_type(pa.map_(*children[0].type, type.keys_sorted))
    if kinds.is_fixed_size_list(type):
        return field.with_type(pa.list_(children[0], type.list_size))
    return field.with_type(pa.large_list(children[0])) if children else field


def _is_view(type: pa.DataType) -> bool:
    return bool(pa.types.is_string_view(type) or pa.types.is_binary_view(type))


def with_tidy_dictionaries(table: pa.Table) -> pa.Table:
    """Drop null entries, which pyarrow refuses, and the unused entries of a large dictionary."""
    for index, field in enumerate(table.schema):
        if pa.types.is_dictionary(field.type):
            chunks = map(_without_views, table[index].chunks)
            column = pa.chunked_array([_without_unused(_without_nulls(chunk)) for chunk in chunks])
            table = table.set_column(index, field.with_type(column.type), column)
    return table


def _without_views(chunk: pa.DictionaryArray) -> pa.DictionaryArray:
    entry_type = chunk.type.value_type
    if not _is_view(entry_type):
        return chunk
    entries = chunk.dictionary.cast(as_large(entry_type))
    return pa.DictionaryArray.from_arrays(chunk.indices, entries, ordered=chunk.type.ordered)


def _without_nulls(chunk: pa.DictionaryArray) -> pa.DictionaryArray:
    """Turn a dictionary's null entries into null codes."""
    if not chunk.dictionary.null_count:
        return chunk
    is_kept = chunk.dictionary.is_valid()
    new_codes = pc.subtract(pc.cumulative_sum(is_kept.cast(pa.int64())), 1)
    codes = pc.if_else(is_kept, new_codes, None).take(chunk.indices)
    return _recoded(chunk, codes, pc.indices_nonzero(is_kept))


def _without_unused(chunk: pa.DictionaryArray) -> pa.DictionaryArray:
    """Drop a large dictionary's unused entries, which each row group would otherwise store."""
    if chunk.type.ordered or len(chunk.dictionary) <= max(len(chunk), _SMALL_DICTIONARY):
        return chunk
    renumbered = chunk.indices.dictionary_encode()
    return _recoded(chunk, renumbered.indices, renumbered.dictionary)


def _recoded(chunk: pa.DictionaryArray, codes: pa.Array, kept: pa.Array) -> pa.DictionaryArray:
    """Return the same values as ``codes`` into the entries that ``kept`` numbers."""
    codes = codes.cast(chunk.type.index_type)
    entries = chunk.dictionary.take(kept)
    return pa.DictionaryArray.from_arrays(codes, entries, ordered=chunk.type.ordered)
