"""Builds a shuffle's tasks. Dask tracks every piece, so it recomputes those of a dead worker.

A shuffle has one or more stages. In each, a *cut* task splits a frame into pieces, one for each
range of output partitions. Dask sends only whole results, so *pick* tasks take the pieces out of a
cut. The next stage, or the output's own task, concatenates the pieces of neighbouring frames.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from dask.task_spec import Task, TaskRef

from spanmem.dask._keys.hash_keys import HashKey
from spanmem.dask._shuffle.pieces import FramePiece, concat_pieces, split_frame
from spanmem.table.kernels.partition.plan import MAX_SLOTS

_PICK = "split-shuffle"
"""The scheduler never moves tasks of this name to an idle worker, with all that they pick from."""
_MAX_FAN = 32
"""No stage has more pieces than about this many for each partition."""
_MAX_UNBUNDLED_PIECES = 256
_MAX_BUNDLE_SIZE = 4

_Bundle = list[FramePiece]
"""One input's pieces for neighbouring outputs, which travel together."""
_FrameRefs = list[TaskRef]
"""The tasks that give a frame: an input partition, or a gate and then bundles to concatenate."""


def shuffle_tasks(
    inputs: list[Any], name: str, outputs: int, keys: Sequence[HashKey], meta: Any
) -> dict[Any, Task]:
    """Return the tasks that make the partitions called ``name``, with their rows in input order.

    ``inputs`` are the task keys of the frames, and ``meta`` is an empty frame like them.
    """
    graph = _ShuffleTaskGraph(name, outputs, keys, meta)
    stages = _stage_count(len(inputs), outputs)
    fan_in = _root_rounded_up(len(inputs), stages)
    fan_out = _root_rounded_up(outputs, stages)

    # For each range of outputs, the frames that hold its rows, in input order.
    frames_by_range = {range(outputs): [[TaskRef(key)] for key in inputs]}
    for stage in range(stages):
        outputs_per_piece = fan_out ** (stages - stage - 1)
        bundle_size = _bundle_size(fan_in, fan_out) if outputs_per_piece == 1 else 1
        finer_ranges = defaultdict(list)
        for output_range, frames in frames_by_range.items():
            starts = output_range[::outputs_per_piece]
            for first in range(0, len(frames), fan_in):
                neighbours = dict(enumerate(frames[first : first + fan_in], first))
                exchanged = graph.add_exchange(stage, starts, bundle_size, neighbours)
                for finer_range, frame in exchanged.items():
                    finer_ranges[finer_range].append(frame)
        frames_by_range = finer_ranges

    for output_range, (frame,) in frames_by_range.items():
        graph.add_outputs(output_range, frame)
    return graph.tasks


class _ShuffleTaskGraph:
    """The tasks of one shuffle, as they are added."""

    def __init__(self, name: str, outputs: int, keys: Sequence[HashKey], meta: Any) -> None:
        self._name = name
        self._outputs = outputs
        self._keys = keys
        self._meta = meta
        self.tasks: dict[Any, Task] = {}

    def add_exchange(
        self, stage: int, starts: range, bundle_size: int, frames: dict[int, _FrameRefs]
    ) -> dict[range, _FrameRefs]:
        """Cut some frames at ``starts``, and return the frame of each finer range of outputs.

        Dask would put a pick off until its piece is wanted, and read a spilled cut back for each.
        So all that follows waits for a *gate* task, which waits until every piece has been picked.
        """
        first_slots = range(0, len(starts), bundle_size)
        bundles: dict[int, list[TaskRef]] = {slot: [] for slot in first_slots}
        frames_picked = []
        for number, frame in frames.items():
            cut = self._add_cut(stage, starts, number, frame)
            picks = []
            for slot in first_slots:
                pieces = slice(slot, slot + bundle_size)
                pick = self._add(
                    _PICK, stage, (starts[slot], number), operator.getitem, cut, pieces
                )
                picks.append(pick)
                bundles[slot].append(pick)
            # This is named as a pick, so that it stays on the picks' worker too.
            frames_picked.append(self._add(f"{_PICK}-0", stage, (starts[0], number), _wait, *picks))
        gate = self._add("gate", stage, (starts[0], min(frames)), _wait, *frames_picked)

        finer_ranges = {}
        for slot in first_slots:
            stop = min(starts[slot] + bundle_size * starts.step, starts.stop)
            finer_ranges[range(starts[slot], stop)] = [gate, *bundles[slot]]
        return finer_ranges

    def add_outputs(self, output_range: range, frame: _FrameRefs) -> None:
        """Add the tasks that concatenate the pieces of each output in a range."""
        concat: Callable[..., Any] = _concat_slot
        if len(output_range) > 1:
            # Otherwise each output could be made on another worker, which would fetch all bundles.
            concat = _concat_gathered_slot
            frame = [self._add("gather", 0, (output_range.start,), _gather, *frame)]
        for slot, output in enumerate(output_range):
            key = self._name, output
            self.tasks[key] = Task(key, concat, self._meta, slot, *frame)

    def _add_cut(self, stage: int, starts: range, number: int, frame: _FrameRefs) -> TaskRef:
        position = starts[0], number
        how = self._keys, self._outputs, starts
        if stage == 0:
            return self._add("cut", stage, position, split_frame, *frame, *how)
        return self._add("cut", stage, position, _concat_and_split, how, self._meta, *frame)

    def _add(
        self, prefix: str, stage: int, position: tuple[int, ...], call: Any, *args: Any
    ) -> TaskRef:
        key: Any = f"{prefix}-{stage}-{self._name}", *position
        self.tasks[key] = Task(key, call, *args)
        return TaskRef(key)


def _wait(*dependencies: object) -> None:
    """Do nothing. The task exists only to make one task wait for others."""


def _concat_and_split(
    how: tuple[Sequence[HashKey], int, range], meta: Any, gate: None, *bundles: _Bundle
) -> list[FramePiece]:
    return split_frame(_concat_slot(meta, 0, gate, *bundles), *how)


def _concat_slot(meta: Any, slot: int, gate: None, *bundles: _Bundle) -> Any:
    return concat_pieces(meta, [bundle[slot] for bundle in bundles])


def _gather(gate: None, *bundles: _Bundle) -> list[_Bundle]:
    return list(bundles)


def _concat_gathered_slot(meta: Any, slot: int, bundles: list[_Bundle]) -> Any:
    return _concat_slot(meta, slot, None, *bundles)


def _stage_count(inputs: int, outputs: int) -> int:
    stages = 1
    while min(inputs, outputs) > _MAX_FAN**stages or outputs > MAX_SLOTS**stages:
        stages += 1
    return stages


def _bundle_size(fan_in: int, fan_out: int) -> int:
    """Return how many outputs' pieces travel together.

    Bundling saves tasks, which cost a millisecond each, but those outputs must fit a worker's
    memory together.
    """
    if fan_in * fan_out <= _MAX_UNBUNDLED_PIECES:
        return 1
    return max(min(_MAX_BUNDLE_SIZE, fan_out // 8), 1)


def _root_rounded_up(number: int, degree: int) -> int:
    root = math.floor(math.pow(number, 1 / degree))
    return root if root**degree >= number else root + 1
