"""A user's pyarrow expression: which columns it needs, what it rules out, and the rows it keeps."""

import pickle
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import and_

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs as pafs

from spanmem.table.schemas import find_column

_MOST_CASES = 32

Facts = list[list[pc.Expression]]
"""For some columns, cases of which each row is in one: a range, a value, or null."""


@dataclass(frozen=True)
class Predicate:
    """``schema`` has the columns that it needs, in types that Arrow's kernels take."""

    expression: pc.Expression
    schema: pa.Schema

    @classmethod
    def bind(cls, expression: pc.Expression, schema: pa.Schema, where: str) -> "Predicate":
        if not isinstance(expression, pc.Expression):
            raise TypeError(
                f"filter must be a pyarrow expression like pc.field('x') > 1, not {expression!r}"
            )
        # pyarrow does not list an expression's columns, so try it without each that it may name.
        text = str(expression)
        fields = [pa.field(f.name, _comparable(f.type)) for f in schema if f.name in text]
        try:
            pickle.dumps(expression)
            result = cls(expression, pa.schema(fields))._type()
        except pa.ArrowException as error:
            for name in re.findall(r"match(?:es)? for .*?FieldRef\.Name\((.*?)\)[ )]", str(error)):
                find_column(schema, name, where)
            types = ", ".join(f"{f.name} is {f.type}" for f in schema if f.name in text)
            reason = str(error).partition("\n")[0]
            raise TypeError(
                f"cannot filter {where} by {text}: {reason}; {types}. Give each value its column's "
                "type, such as Decimal(24) or date(2024, 1, 31)"
            ) from None
        if result != pa.bool_():
            raise TypeError(f"the filter {text} gives {result}; it must give true or false")
        for field in list(fields):
            others = [other for other in fields if other is not field]
            try:
                cls(expression, pa.schema(others))._type()
            except pa.ArrowInvalid:
                continue
            fields = others
        return cls(expression, pa.schema(fields))

    def __str__(self) -> str:
        return " ".join(str(self.expression).split())

    def may_match(self, places: Sequence[Facts]) -> list[bool]:
        """For each file or row group, False if its facts prove that no row matches."""
        import pyarrow.dataset as ds

        cases = [(i, case) for i, facts in enumerate(places) for case in _cases(facts)]
        # Arrow simplifies an expression only for the fragments of a dataset. These are not opened.
        fragments = ds.FileSystemDataset.from_paths(
            [f"/{index}" for index, _ in cases],
            self.schema,
            ds.ParquetFileFormat(),
            pafs.LocalFileSystem(),
            [case for _, case in cases],
        )
        try:
            kept = {int(found.path[1:]) for found in fragments.get_fragments(self.expression)}
        except pa.ArrowException:
            return [True] * len(places)
        return [index in kept for index in range(len(places))]

    def keep(self, record: pa.RecordBatch, names: Sequence[str]) -> pa.RecordBatch:
        """The matching rows of some columns, with string views as large strings."""
        plain = record.cast(pa.schema(map(_without_views, record.schema)))
        inputs = plain.select(self.schema.names)
        inputs = inputs.cast(self.schema) if self.schema.names else plain
        mask = self._evaluate(pa.Table.from_batches([inputs])).combine_chunks()
        chosen = plain.select(names)
        return chosen if mask.true_count == len(mask) else chosen.filter(mask)

    def _type(self) -> pa.DataType:
        return self._evaluate(pa.Table.from_batches([], self.schema)).type

    def _evaluate(self, table: pa.Table) -> pa.ChunkedArray:
        from pyarrow import acero

        steps = [
            acero.Declaration("table_source", acero.TableSourceNodeOptions(table)),
            acero.Declaration("project", acero.ProjectNodeOptions([self.expression])),
        ]
        return acero.Declaration.from_sequence(steps).to_table(use_threads=False)[0]


def is_value(name: str, value: pa.Scalar) -> pc.Expression:
    return pc.field(name) == value if value.is_valid else pc.field(name).is_null()


def _cases(facts: Facts) -> list[pc.Expression]:
    used, count = [], 1
    for cases in facts:
        if count * len(cases) <= _MOST_CASES:
            used.append(cases)
            count *= len(cases)
    return [reduce(and_, case) if case else pc.scalar(True) for case in product(*used)]


def _comparable(type: pa.DataType) -> pa.DataType:
    type = _plain(type.value_type if pa.types.is_dictionary(type) else type)
    if type == pa.string():
        return pa.large_string()
    return pa.large_binary() if type == pa.binary() else type


def _without_views(field: pa.Field) -> pa.Field:
    return field.with_type(_plain(field.type))


def _plain(type: pa.DataType) -> pa.DataType:
    """Most of Arrow's kernels refuse views, at any depth."""
    if isinstance(type, pa.BaseExtensionType):
        storage = _plain(type.storage_type)
        return type if storage == type.storage_type else storage
    if pa.types.is_string_view(type):
        return pa.large_string()
    if pa.types.is_binary_view(type):
        return pa.large_binary()
    if pa.types.is_struct(type):
        return pa.struct(map(_without_views, type))
    if pa.types.is_map(type):
        return pa.map_(*map(_without_views, (type.key_field, type.item_field)), type.keys_sorted)
    if pa.types.is_list(type):
        return pa.list_(_without_views(type.value_field))
    if pa.types.is_large_list(type):
        return pa.large_list(_without_views(type.value_field))
    if pa.types.is_fixed_size_list(type):
        return pa.list_(_without_views(type.value_field), type.list_size)
    return type
