"""Compiles the C++ of expressions for the host, and runs it over a frame's rows."""

import ctypes
import subprocess
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from spanmem.query.codegen.builder import CodeBuilder, Value
from spanmem.query.codegen.expressions import c_type, emit
from spanmem.query.codegen.kernel import HEADERS
from spanmem.table import types
from spanmem.table.layout import value_width

PRELUDE = """#include "row_functions.cuh"
struct Parameters { const i64* words; const u8* bytes; };
"""
_FUNCTION = """
extern "C" {qualifier} void {name}(
    i64 rows, Parameters p, void** data, bool** masks, {type}* values, bool* valid, bool* fails) {{
  for (i64 row = 0; row < rows; ++row) {{
    bool failed = false;
    {lines}
    values[row] = {value.code}, valid[row] = {value.valid}, fails[row] = failed;
  }}
}}
"""


class _Parameters(ctypes.Structure):
    _fields_ = [("words", ctypes.c_void_p), ("bytes", ctypes.c_void_p)]


class Scope:
    """Reads columns from arrays. Those whose fields are not nullable have no mask."""

    def __init__(self, code, schema):
        self.code, self.schema, self.names = code, schema, []

    def value(self, name):
        if name not in self.names:
            self.names.append(name)
        index, field = self.names.index(name), self.schema.field(name)
        value = f"(({c_type(field.type)}*)data[{index}])[row]"
        return Value(value, f"masks[{index}][row]") if field.nullable else Value(value)


@dataclass
class Program:
    type: pa.DataType
    code: CodeBuilder
    scope: Scope
    value: Value

    @classmethod
    def of(cls, expr, schema):
        code = CodeBuilder()
        scope = Scope(code, schema)
        return cls(expr.type, code, scope, emit(code, expr, scope))

    def source(self, name, qualifier=""):
        lines, type = "\n    ".join(self.code.lines), c_type(self.type)
        return _FUNCTION.format(
            qualifier=qualifier, name=name, type=type, lines=lines, value=self.value
        )

    def run(self, function, columns, rows):
        """Return the values as `reference.stored` lists them, and which rows set ``failed``."""
        words = np.array([*self.code.words, 0], np.int64)
        constants = pa.allocate_buffer(len(self.code.bytes))  # which is aligned
        memoryview(constants).cast("B")[:] = self.code.bytes
        used = [columns[name] for name in self.scope.names]
        data = np.array([column.data.ctypes.data for column in used], np.int64)
        masks = np.array([column.mask.ctypes.data for column in used], np.int64)
        values = np.zeros((rows, _width(self.type)), np.uint8)
        valid, fails = np.zeros((2, rows), bool)
        arrays = [ctypes.c_void_p(each.ctypes.data) for each in (data, masks, values, valid, fails)]
        function(ctypes.c_int64(rows), _Parameters(words.ctypes.data, constants.address), *arrays)
        listed = [
            _decoded(self.type, value.tobytes() if is_valid else None)
            for value, is_valid in zip(values[~fails], valid[~fails], strict=True)
        ]
        return listed, fails


def compiled(programs, folder):
    """Return the function of each program, from one run of the compiler."""
    source, library = folder / "expressions.cpp", folder / "expressions.so"
    texts = [program.source("FUNCTION") for program in programs]
    names = {text: f"f{number}" for number, text in enumerate(dict.fromkeys(texts))}
    source.write_text(PRELUDE + "".join(text.replace("FUNCTION", names[text]) for text in names))
    flags = ["-std=c++20", "-shared", "-fPIC", "-ffp-contract=off", f"-I{HEADERS}"]
    subprocess.run(["g++", *flags, source, "-o", library], check=True)
    loaded = ctypes.CDLL(str(library))
    return [loaded[names[text]] for text in texts]


class StoredColumn:
    """A column as generated code reads it, with random bits under its nulls."""

    def __init__(self, series, type, random):
        self.mask = series.is_not_null().to_numpy()
        if types.is_text(type):
            texts = [value or b"\xbf?" * (value is None) for value in series.cast(pl.Binary)]
            lengths = np.array([len(text) for text in texts], np.int64)
            self.text = np.frombuffer(b"".join(texts) + bytes(8), np.uint8)
            starts = self.text.ctypes.data + lengths.cumsum() - lengths
            self.data = np.stack([starts, lengths], axis=1)
        elif pa.types.is_floating(type):
            self.data = series.to_numpy()
        else:
            width = _width(type)
            bits = 1 if pa.types.is_boolean(type) else 8 * width
            values = [
                random.choice([0, -1, random.getrandbits(bits)]) if value is None else value
                for value in series.to_physical()
            ]
            encoded = b"".join((value % (1 << bits)).to_bytes(width, "little") for value in values)
            self.data = np.frombuffer(encoded, np.uint8).copy()


def _width(type):
    return 16 if types.is_text(type) else value_width(type)


def _decoded(type, data):
    if pa.types.is_floating(type):
        return repr(data and float(np.frombuffer(data, f"f{len(data)}")[0]))
    if data is None:
        return None
    if types.is_text(type):
        text = ctypes.string_at(*np.frombuffer(data, np.int64).tolist())
        return text.decode() if types.is_string(type) else text
    return int.from_bytes(data, "little", signed=not pa.types.is_unsigned_integer(type))
