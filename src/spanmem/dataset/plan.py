"""The steps that plans are made of, and those that look at one row at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import pyarrow as pa

from spanmem.context import Context
from spanmem.dataset.flow import Chunk, Inlet, Placement, Run, renamed
from spanmem.streaming import Sender
from spanmem.table.frame import Frame


class Step(ABC):
    """Immutable, but for ``note``, which says what its last run chose.

    A step makes all its collective calls, then sends its `Placement` as metadata, and only then
    any rows. So a full channel never holds up a call that another rank is waiting for.
    """

    placement: Placement | None = None
    """As far as it is known before running."""
    inputs_in_order = 1
    """Above 1, the rows are in order by `Chunk.part`, and only within that by rank."""
    is_local = False
    """Whether it makes no collective call."""
    note = ""

    def __init__(self, schema: pa.Schema, *inputs: "Step") -> None:
        self.schema, self.inputs = schema, inputs

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    async def run(
        self, ctx: Context, run: Run, inlets: list[Inlet], sink: Sender[Chunk]
    ) -> None: ...

    def narrowed(self, names: Sequence[str]) -> "Step":
        """The same rows with only these columns, so that the others are not carried along."""
        if list(names) == self.schema.names:
            return self
        return select(self._with_at_least(names), {name: name for name in names})

    def _with_at_least(self, names: Sequence[str]) -> "Step":
        return self

    def walk(self) -> Iterator["Step"]:
        yield self
        for step in self.inputs:
            yield from step.walk()

    def explain(self, depth: int = 0) -> Iterator[str]:
        yield "  " * depth + self.describe() + (f" [last run: {self.note}]" if self.note else "")
        for step in self.inputs:
            yield from step.explain(depth + 1)


def fields_of(schema: pa.Schema, names: Sequence[str]) -> pa.Schema:
    return pa.schema([schema.field(name) for name in names], schema.metadata)


def places_of(schema: pa.Schema, names: Sequence[str]) -> tuple[int, ...]:
    return tuple(map(schema.get_field_index, names))


def among(schema: pa.Schema, *wanted: Sequence[str]) -> list[str]:
    """Those of the schema's names that are in any of the lists, in its order."""
    return [name for name in schema.names if any(name in names for names in wanted)]


class Rowwise(Step):
    """``kept`` has the new name of each input column that passes unchanged."""

    is_local = True

    def __init__(self, schema: pa.Schema, source: Step, kept: Mapping[str, str]) -> None:
        super().__init__(schema, source)
        self.kept, self.inputs_in_order = kept, source.inputs_in_order
        self.placement = renamed(source.placement, kept)

    @abstractmethod
    def apply(self, frame: Frame) -> Iterator[Frame]: ...

    async def run(self, ctx: Context, run: Run, inlets: list[Inlet], sink: Sender[Chunk]) -> None:
        await run_together([self], run, inlets[0], sink)


async def run_together(
    steps: Sequence[Rowwise], run: Run, inlet: Inlet, sink: Sender[Chunk]
) -> None:
    """Takes each frame through them all, while it is in the cache."""
    placement = await inlet.open()
    for step in steps:
        placement = renamed(placement, step.kept)
    sink.send_metadata(placement)
    lost = inlet.placement is not None and placement is None
    apply = partial(_through, steps)
    if all(isinstance(step, Select) for step in steps):
        async for part, frame in inlet.receiver:
            await sink.send(Chunk(0 if lost else part, next(apply(frame))))
    else:
        await run.each(inlet.receiver, apply, lambda c: sink.send(Chunk(0, c.frame) if lost else c))


def _through(steps: Sequence[Rowwise], frame: Frame) -> Iterator[Frame]:
    for made in steps[0].apply(frame):
        if made.rows:
            yield from _through(steps[1:], made) if steps[1:] else [made]


class Select(Rowwise):
    def __init__(self, source: Step, columns: Mapping[str, str]) -> None:
        fields = [source.schema.field(old).with_name(new) for new, old in columns.items()]
        kept = {old: new for new, old in columns.items()}
        super().__init__(pa.schema(fields, source.schema.metadata), source, kept)
        self.columns, self._places = columns, places_of(source.schema, list(columns.values()))

    def describe(self) -> str:
        named = (new if new == old else f"{old} as {new}" for new, old in self.columns.items())
        return f"select {', '.join(named)}"

    def apply(self, frame: Frame) -> Iterator[Frame]:
        yield frame.select(self._places)

    def _with_at_least(self, names: Sequence[str]) -> Step:
        columns = {name: self.columns[name] for name in names}
        source = self.inputs[0]
        return select(source.narrowed(among(source.schema, list(columns.values()))), columns)


def select(source: Step, columns: Mapping[str, str]) -> Step:
    """``columns`` has the old name for each new one."""
    if isinstance(source, Select):
        return select(source.inputs[0], {new: source.columns[old] for new, old in columns.items()})
    if list(columns) == list(columns.values()) == source.schema.names:
        return source
    return Select(source, columns)
