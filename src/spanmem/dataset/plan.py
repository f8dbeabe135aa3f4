"""The steps that plans are made of, and those that look at one row at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import pyarrow as pa

from spanmem.context import Context
from spanmem.dataset.flow import Chunk, Halving, Inlet, Placement, Run, renamed
from spanmem.streaming import Sender
from spanmem.table import schemas
from spanmem.table.frame import Frame


class Step(ABC):
    """Immutable, but for ``notes``, which say what its last run chose.

    A step starts when its reader opens it. It makes all its collective calls, then sends its
    `Placement` as metadata, and only then any rows. So a full channel never holds up a call that
    another rank is waiting for.
    """

    placement: Placement | None = None
    """As far as it is known before running."""
    inputs_in_order = 1
    """Above 1, the rows are in order by `Chunk.part`, and only within that by rank."""
    is_local = False
    """Whether it makes no collective call."""

    def __init__(self, schema: pa.Schema, *inputs: "Step") -> None:
        moves_rows = inputs and not isinstance(self, Rowwise)
        self.schema = schemas.without_row_labels(schema) if moves_rows else schema
        self.inputs, self.notes = inputs, list[str]()
        self.all_local: bool = self.is_local and all(step.all_local for step in inputs)
        self.open_scans: int = max((step.open_scans for step in inputs), default=0)
        """The most that are reading at once, and so share the memory for decoding."""

    def signature(self) -> str:
        """What all ranks must have alike."""
        return self.describe()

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
        if type(narrow := self._with_at_least(names)) is type(self):
            narrow.notes = self.notes
        return select(narrow, {name: name for name in names})

    def _with_at_least(self, names: Sequence[str]) -> "Step":
        return self

    def walk(self) -> Iterator["Step"]:
        """This and each step that it depends on, once."""
        waiting, seen = [self], {self}
        while waiting:
            yield (step := waiting.pop())
            fresh = [source for source in dict.fromkeys(step.inputs) if source not in seen]
            waiting += fresh
            seen.update(fresh)

    def explain(self) -> Iterator[str]:
        waiting, seen = [(self, 0)], set[Step]()
        while waiting:
            step, depth = waiting.pop()
            line = "  " * depth + step.describe()
            if step in seen and step.inputs:
                yield f"{line} [shared with the one above]"
                continue
            yield line + (f" [last run: {', '.join(step.notes)}]" if step.notes else "")
            waiting += [(source, depth + 1) for source in reversed(step.inputs)]
            seen.add(step)


def fields_of(schema: pa.Schema, names: Sequence[str]) -> pa.Schema:
    return pa.schema([schema.field(name) for name in names], schema.metadata)


def places_of(schema: pa.Schema, names: Sequence[str]) -> tuple[int, ...]:
    return tuple(map(schema.get_field_index, names))


def among(schema: pa.Schema, *wanted: Sequence[str | None]) -> list[str]:
    """Those of the schema's names that are in any of the lists, in its order."""
    return [name for name in schema.names if any(name in names for names in wanted)]


class Rowwise(Step):
    """``kept`` has the new name of each input column that passes unchanged."""

    is_local = True

    def __init__(self, schema: pa.Schema, source: Step, kept: Mapping[str, str]) -> None:
        changed = [name for name in schema.names if kept.get(name) != name]
        super().__init__(schemas.without_dtypes(schema, changed), source)
        self.kept, self.inputs_in_order = kept, source.inputs_in_order
        self.placement, self.halving = renamed(source.placement, kept), Halving()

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
    for made in steps[0].halving(steps[0].apply, frame):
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
