"""Turns the tokens of JSON Lines into columns of chosen types."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from spanmem.device.kernels.intrinsics import kernel
from spanmem.io.json.key_paths import JsonBlock, KeyPath, KeyPathFinder, KeySelection, format_path
from spanmem.io.json.tokenizer import Int32s
from spanmem.io.text.batches import ParsedRows, StackedColumns, record_batch
from spanmem.io.text.conversion import (
    TextConversion,
    check_convertible,
    convert,
    describe_invalid,
    describe_null,
    first_invalid,
    group_positions,
    with_type,
)
from spanmem.io.text.value_kinds import ARRAY, OBJECT

_NESTING_NAMES = {0: "a plain value", OBJECT: "an object", ARRAY: "an array"}


@dataclass(frozen=True)
class _SchemaNode:
    """A field at some depth of a schema. ``nesting`` is OBJECT, ARRAY, or 0 for plain values."""

    path: KeyPath
    field: pa.Field
    nesting: int

    @property
    def owner(self) -> KeyPath:
        """The path of the rows or array items, for each of which this has a value or a null."""
        path = self.path
        while path and path[-1] is not None:
            path = path[:-1]
        return path


def check_types(given: pa.Schema) -> None:
    """Raise `TypeError` unless JSON can be read as these types."""
    for node in _walk_schema((), pa.field("", pa.struct(given))):
        if not node.nesting:
            check_convertible(format_path(node.path), node.field.type, "JSON Lines")


class JsonParser:
    """The `BlockParser` of the columns ``schema``. The types of those in ``typed`` are the user's.

    The `ParsedRows` have a column for each field at any depth. That of an object or an array holds
    its number of items, or null.
    """

    def __init__(self, schema: pa.Schema, typed: frozenset[str]) -> None:
        self._schema = schema
        self._finder = KeyPathFinder(KeySelection(frozenset(schema.names)))
        self._paths = list[KeyPath]()
        self._nodes_of_paths = np.zeros(0, np.int32)
        nodes = list(_walk_schema((), pa.field("", pa.struct(schema))))
        conversions = [_conversion_of(node, typed) for node in nodes]
        # The nodes of a group are numbered in a run, so that their values lie together.
        self._nodes = list[_SchemaNode]()
        self._groups = list[tuple[TextConversion | None, slice]]()
        for conversion, members in group_positions(conversions):
            first = len(self._nodes)
            self._nodes += [nodes[member] for member in members]
            self._groups.append((conversion, slice(first, len(self._nodes))))
        # These say of each node, by its number, what the kernels and the checks need.
        self._numbers = {node.path: number for number, node in enumerate(self._nodes)}
        self._owners = np.array([self._numbers[node.owner] for node in self._nodes], np.int32)
        self._parents = np.array([self._numbers[node.path[:-1]] for node in self._nodes])
        self._nestings = np.array([node.nesting for node in self._nodes], np.int32)
        self._required = np.flatnonzero([not node.field.nullable for node in self._nodes])

    def parse(self, block: JsonBlock) -> Iterator[ParsedRows]:
        if not len(block.kinds):
            return
        nodes = self._find_nodes(block)
        self._check_nesting(block, nodes)
        if len(self._required):
            self._check_required(block, nodes)
        start = 0
        while start < len(nodes):
            start, cells, lengths, sizes = _assign_cells(
                start, nodes, block.parents, block.kinds, self._owners, block.max_cells
            )
            offsets = np.concatenate([[0], lengths.cumsum()])
            groups = []
            for conversion, members in self._groups:
                own = cells[offsets[members.start] : offsets[members.stop]]
                if conversion:
                    values = self._convert(block, nodes, own, conversion)
                else:
                    values = pa.array(sizes[own], mask=own < 0)
                groups.append(StackedColumns(values, lengths[members]))
            yield ParsedRows(int(lengths[0]), groups)

    def assemble(self, arrays: list[pa.Array], rows: int) -> pa.RecordBatch:
        columns = [self._build((name,), arrays) for name in self._schema.names]
        return record_batch(columns, self._schema, rows)

    def _build(self, path: KeyPath, arrays: list[pa.Array]) -> pa.Array:
        """Nest the arrays of the node at ``path`` and of all that it holds."""
        number = self._numbers[path]
        node = self._nodes[number]
        values = arrays[number]
        type = node.field.type
        length = len(values)
        if not node.field.nullable and values.null_count:
            # These nulls lie within null objects, but Arrow's casts and writers refuse them.
            values = pa.Array.from_buffers(values.type, length, [None, *values.buffers()[1:]])
        if node.nesting == OBJECT:
            children = [self._build((*path, field.name), arrays) for field in type]
            return pa.Array.from_buffers(type, length, values.buffers()[:1], children=children)
        if node.nesting == ARRAY:
            offsets = np.concatenate([[0], values.fill_null(0)]).cumsum(dtype=np.int32)
            buffers = [values.buffers()[0], pa.py_buffer(offsets)]
            items = self._build((*path, None), arrays)
            values = pa.Array.from_buffers(
                pa.list_(type.value_field), length, buffers, children=[items]
            )
        return with_type(values, node.field)

    def _find_nodes(self, block: JsonBlock) -> Int32s:
        """Return the number of each token's node, or -1 if the schema has none for it."""
        indices = self._finder.find(block)
        if self._finder.paths is not self._paths:
            self._paths = self._finder.paths
            numbers = [self._numbers.get(path, -1) for path in self._paths]
            self._nodes_of_paths = np.array([*numbers, -1], np.int32)  # The last is for index -1.
        return self._nodes_of_paths[indices]

    def _convert(
        self, block: JsonBlock, nodes: Int32s, tokens: Int32s, conversion: TextConversion
    ) -> pa.Array:
        """Convert the texts of some tokens, where -1 stands for a null."""
        texts = block.texts.take(pa.array(tokens, mask=tokens < 0))
        try:
            return convert(texts, conversion)
        except ValueError:
            token = tokens[first_invalid(texts, conversion)]
            column = format_path(self._nodes[nodes[token]].path)
            message = describe_invalid(block.texts[token].as_py(), column, conversion)
            raise block.error_at(token, message) from None

    def _check_nesting(self, block: JsonBlock, nodes: Int32s) -> None:
        """Raise if a value is an object, an array or plain where its type is another of these."""
        nestings = block.kinds & (OBJECT | ARRAY)
        is_wrong = (nestings != self._nestings[nodes]) & (nodes >= 0) & (block.kinds != 0)
        if is_wrong.any():
            token = int(is_wrong.argmax())
            node = self._nodes[nodes[token]]
            found = _NESTING_NAMES[nestings[token]]
            raise block.error_at(
                token,
                f"column {format_path(node.path)!r} has {found}, which is not "
                f"of type {node.field.type}; mend it, or give the column another type in schema=",
            )

    def _check_required(self, block: JsonBlock, nodes: Int32s) -> None:
        """Raise if a field that is not nullable is null, or absent from an object."""
        has_value = (nodes >= 0) & (block.kinds != 0)
        values = np.bincount(nodes[has_value], minlength=len(self._nodes))
        tokens = np.bincount(nodes[nodes >= 0], minlength=len(self._nodes))
        is_item = self._nestings[self._parents] == ARRAY
        needed = np.where(is_item, tokens, values[self._parents])
        lacking = self._required[values[self._required] < needed[self._required]]
        if not len(lacking):
            return
        number = lacking[0]
        if is_item[number]:
            offending = np.flatnonzero((nodes == number) & ~has_value)
        else:
            objects = np.flatnonzero((nodes == self._parents[number]) & has_value)
            offending = np.setdiff1d(objects, block.parents[(nodes == number) & has_value])
        raise block.error_at(offending[0], describe_null(format_path(self._nodes[number].path)))


def _conversion_of(node: _SchemaNode, typed: frozenset[str]) -> TextConversion | None:
    """Return the conversion of a node's values, or None for an object or an array."""
    if node.nesting:
        return None
    return TextConversion(node.field.type, inferred=node.path[0] not in typed)


def _walk_schema(path: KeyPath, field: pa.Field) -> Iterator[_SchemaNode]:
    """Yield the node of ``field``, and then those of all that it holds."""
    if pa.types.is_struct(field.type):
        yield _SchemaNode(path, field, OBJECT)
        for inner in field.type:
            yield from _walk_schema((*path, inner.name), inner)
    elif isinstance(field.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        yield _SchemaNode(path, field, ARRAY)
        yield from _walk_schema((*path, None), field.type.value_field)
    else:
        yield _SchemaNode(path, field, 0)


@kernel
def _assign_cells(
    start: int, nodes: Int32s, parents: Int32s, kinds: Int32s, owners: Int32s, max_cells: int
) -> tuple[int, Int32s, npt.NDArray[np.int64], Int32s]:
    """Give each node a cell for each of its owner's tokens, in the rows from token ``start`` on.

    A key that a line lacks has a cell too, so this stops at the row after ``max_cells``. Returns
    the token there, each cell's token or -1 (node by node), each node's number of cells, and each
    token's number of items.
    """
    # Each token of an owner adds a cell to every node that it owns.
    owned = np.zeros(len(owners), np.int64)
    for owner in owners:
        owned[owner] += 1
    counts = np.zeros(len(owners), np.int64)
    slots = np.empty(len(nodes), np.int32)
    sizes = np.zeros(len(nodes), np.int32)
    end, total = start, 0
    while end < len(nodes) and (parents[end] >= 0 or total == 0 or total < max_cells):
        node = nodes[end]
        if node >= 0 and owners[node] == node:
            slots[end] = counts[node]
            counts[node] += 1
            total += owned[node]
            if parents[end] >= 0:
                sizes[parents[end]] += 1
        elif node >= 0:
            slots[end] = slots[parents[end]]
        end += 1

    # Lay the nodes' cells end to end, and put each token that is not null in its cell.
    lengths = np.empty(len(owners), np.int64)
    firsts = np.empty(len(owners), np.int64)
    first = 0
    for node in range(len(owners)):
        firsts[node] = first
        lengths[node] = counts[owners[node]]
        first += lengths[node]
    cells = np.full(total, -1, np.int32)
    for token in range(start, end):
        if nodes[token] >= 0 and kinds[token]:
            cells[firsts[nodes[token]] + slots[token]] = token
    return end, cells, lengths, sizes
