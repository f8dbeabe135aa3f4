"""Turns a pyarrow expression into a tree that can be inspected, and back.

pyarrow shows an expression's parts only in its pickled form. That is an Arrow IPC file whose
schema's metadata lists the nodes in prefix order, and whose columns hold the literals and options.
The form is private to Arrow, and this file holds every use of it.
"""

import ctypes
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc


@dataclass(frozen=True, eq=False)
class FieldRef:
    """A column, or with a longer ``path`` a field within one."""

    path: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class LiteralValue:
    """A constant."""

    value: pa.Scalar


@dataclass(frozen=True, eq=False)
class FunctionCall:
    """A call of one of Arrow's compute functions. ``options`` is a struct of its options."""

    function: str
    arguments: tuple["ExpressionNode", ...]
    options: pa.StructScalar | None = None


ExpressionNode = FieldRef | LiteralValue | FunctionCall


def parse(expression: pc.Expression) -> ExpressionNode:
    """Return the tree of an expression. Arrow raises if it has no pickled form."""
    _, (pickled,) = expression.__reduce__()
    record = pa.ipc.open_file(pickled).get_batch(0)
    entries = _metadata_entries(record.schema)
    open_calls: list[list[ExpressionNode]] = [[]]
    options = None
    for key, value in entries:
        if key == "call":
            open_calls.append([])
        elif key == "options":
            options = record.column(int(value))[0]
        elif key == "end":
            arguments = tuple(open_calls.pop())
            open_calls[-1].append(FunctionCall(value, arguments, options))
            options = None
        elif key == "literal":
            open_calls[-1].append(LiteralValue(record.column(int(value))[0]))
        elif key == "field_ref":
            open_calls[-1].append(FieldRef((value,)))
        elif key == "nested_field_ref":
            path = tuple(next(entries)[1] for _ in range(int(value)))
            open_calls[-1].append(FieldRef(path))
        else:
            raise pa.ArrowNotImplementedError(f"spanmem does not know the part {key!r}")
    return open_calls[0][0]


def walk(root: ExpressionNode) -> list[ExpressionNode]:
    """Return the nodes of a tree, each after its arguments.

    A filter that is built in a loop may be thousands of calls deep, so nothing here recurses.
    """
    found, waiting = [], [root]
    while waiting:
        found.append(waiting.pop())
        if isinstance(found[-1], FunctionCall):
            waiting += found[-1].arguments
    return found[::-1]


def build(root: ExpressionNode) -> pc.Expression:
    """Return the expression of a tree."""
    built: dict[ExpressionNode, pc.Expression] = {}
    for node in walk(root):
        if isinstance(node, FieldRef):
            built[node] = pc.field(*node.path)
        elif isinstance(node, LiteralValue):
            built[node] = pc.scalar(node.value)
        else:
            arguments = [built[argument] for argument in node.arguments]
            options = _options_of(node)
            built[node] = pc.Expression._call(node.function, arguments, options)  # noqa: SLF001
    return built[root]


def columns_of(root: ExpressionNode) -> list[str]:
    """Return the names of the columns that a tree uses."""
    return list(dict.fromkeys(node.path[0] for node in walk(root) if isinstance(node, FieldRef)))


def nodes_using_only(root: ExpressionNode, columns: Collection[str]) -> set[ExpressionNode]:
    """Return the nodes of a tree that use some of these columns, and no other."""
    using_these: set[ExpressionNode] = set()
    using_others: set[ExpressionNode] = set()
    for node in walk(root):
        if isinstance(node, FieldRef):
            users = using_these if node.path[0] in columns else using_others
            users.add(node)
        elif isinstance(node, FunctionCall):
            for users in (using_these, using_others):
                if not users.isdisjoint(node.arguments):
                    users.add(node)
    return using_these - using_others


def is_in(operand: ExpressionNode, values: pa.Array, skip_nulls: bool) -> FunctionCall:
    """Return the call that tests whether an operand is among some values."""
    options = pc.SetLookupOptions(values, skip_nulls=skip_nulls)
    record = pa.ipc.open_file(options.serialize()).get_batch(0)
    return FunctionCall("is_in", (operand,), record.column(0)[0])


def value_set(call: FunctionCall) -> tuple[pa.Array, bool]:
    """Return the values of an ``is_in`` call, and whether a null among them matches nothing."""
    assert call.options is not None
    return call.options["value_set"].values, call.options["null_matching_behavior"].as_py() != 0


def _options_of(call: FunctionCall) -> pc.FunctionOptions | None:
    """Rebuild a call's options from their struct, through the IPC file that Arrow parses."""
    if call.options is None:
        return None
    record = pa.record_batch({"": pa.repeat(call.options, 1)})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, record.schema) as writer:
        writer.write_batch(record)
    return pc.FunctionOptions.deserialize(sink.getvalue())


class _ArrowSchemaPrefix(ctypes.Structure):
    """The start of the C data interface's ``ArrowSchema``."""

    _fields_ = (
        ("format", ctypes.c_char_p),
        ("name", ctypes.c_char_p),
        ("metadata", ctypes.c_void_p),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _metadata_entries(schema: pa.Schema) -> Iterator[tuple[str, str]]:
    """Yield a schema's metadata in order. Keys repeat, and ``schema.metadata`` is a dict."""
    capsule = schema.__arrow_c_schema__()
    at = _ArrowSchemaPrefix.from_address(_capsule_pointer(capsule, b"arrow_schema")).metadata

    def take(nbytes: int) -> bytes:
        nonlocal at
        at += nbytes
        return ctypes.string_at(at - nbytes, nbytes)

    def take_count() -> int:
        return int.from_bytes(take(4), sys.byteorder)

    for _ in range(take_count()):
        key = take(take_count()).decode()
        value = take(take_count()).decode()
        yield key, value
