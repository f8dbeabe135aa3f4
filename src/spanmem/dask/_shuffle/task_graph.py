"""A shuffle's tasks. Dask tracks every piece, and so recomputes those that a dead worker held."""

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from dask.task_spec import Task, TaskRef

from spanmem.dask._keys.hash_keys import HashKey
from spanmem.dask._shuffle.pieces import FramePiece, join, split
from spanmem.table.kernels.partition.plan import MAX_SLOTS

_FAN = 32
"""No stage has more pieces than about this many for each partition."""
_FEW_PIECES = 256
_MOST_BUNDLED = 4

Bundle = list[FramePiece]
"""One input's pieces for neighbouring outputs."""


class ShuffleTaskGraph:
    """``tasks`` make the partitions called ``name``, with their rows in input order.

    Each stage cuts frames into pieces for runs of outputs, and joins the pieces of neighbouring
    frames. Dask sends only whole results, so tasks called ``pick`` take the pieces out of a cut.
    """

    def __init__(
        self,
        inputs: list[Any],
        name: str,
        outputs: int,
        keys: Sequence[HashKey],
        meta: Any,
        pick: str,
    ) -> None:
        self._name, self._outputs, self._keys, self._meta = name, outputs, keys, meta
        self._pick = pick
        self.tasks: dict[Any, Task] = {}
        stages = 1
        while min(len(inputs), outputs) > _FAN**stages or outputs > MAX_SLOTS**stages:
            stages += 1
        fan_in, fan_out = _root(len(inputs), stages), _root(outputs, stages)
        # For each run of outputs, what a cut or a join of it takes, in input order.
        runs = {range(outputs): [[TaskRef(key)] for key in inputs]}
        for stage in range(stages):
            step, finer = fan_out ** (stages - stage - 1), defaultdict(list)
            bundled = _bundled(fan_in, fan_out) if step == 1 else 1
            for run, frames in runs.items():
                for first in range(0, len(frames), fan_in):
                    neighbours = dict(enumerate(frames[first : first + fan_in], first))
                    for part, given in self._exchange(stage, run[::step], bundled, neighbours):
                        finer[part].append(given)
            runs = finer
        for run, (given,) in runs.items():
            self._finish(run, given)

    def _exchange(
        self, stage: int, starts: range, bundled: int, frames: dict[int, list[TaskRef]]
    ) -> list[tuple[range, list[TaskRef]]]:
        """Cut some frames. Gives each finer run of outputs, with a gate and then its bundles.

        Dask would put a pick off until its piece is wanted, and read a spilled cut back for each.
        So nothing passes the gate before every piece has been picked.
        """
        slots, picks, emptied = range(0, len(starts), bundled), [], []
        how = self._keys, self._outputs, starts
        for number, given in frames.items():
            if stage:
                cut = self._add("cut", (stage, starts[0], number), _recut, how, self._meta, *given)
            else:
                cut = self._add("cut", (stage, starts[0], number), split, *given, *how)
            places = (((stage, starts[s], number), slice(s, s + bundled)) for s in slots)
            picks.append([self._add(self._pick, at, operator.getitem, cut, s) for at, s in places])
            # Named as a pick, so that it stays on their worker too.
            place = stage, starts[0], number
            emptied.append(self._add(self._pick + "-0", place, _pass, *picks[-1]))
        gate = self._add("gate", (stage, starts[0], min(frames)), _pass, *emptied)
        return [
            (range(starts[s], min(starts[s] + bundled * starts.step, starts.stop)), [gate, *given])
            for s, given in zip(slots, zip(*picks, strict=True), strict=True)
        ]

    def _finish(self, run: range, given: list[TaskRef]) -> None:
        call: Any = _join_one
        if len(run) > 1:
            # Otherwise each output could be made on another worker, which would fetch them all.
            call, given = _join_gathered, [self._add("gather", (0, run.start), _gather, *given)]
        for slot, output in enumerate(run):
            key = self._name, output
            self.tasks[key] = Task(key, call, self._meta, slot, *given)

    def _add(self, kind: str, place: tuple[int, ...], call: Any, *args: Any) -> TaskRef:
        key: Any = f"{kind}-{place[0]}-{self._name}", *place[1:]
        self.tasks[key] = Task(key, call, *args)
        return TaskRef(key)


def _pass(*given: object) -> None:
    """Only makes one task wait for others."""


def _recut(how: tuple[Sequence[HashKey], int, range], meta: Any, *given: Any) -> list[FramePiece]:
    return split(_join_one(meta, 0, *given), *how)


def _join_one(meta: Any, slot: int, gate: None, *bundles: Bundle) -> Any:
    return join(meta, [bundle[slot] for bundle in bundles])


def _gather(gate: None, *bundles: Bundle) -> list[Bundle]:
    return list(bundles)


def _join_gathered(meta: Any, slot: int, bundles: list[Bundle]) -> Any:
    return _join_one(meta, slot, None, *bundles)


def _bundled(fan_in: int, fan_out: int) -> int:
    """How many outputs' pieces travel together. That saves tasks, which cost a millisecond each,
    but the outputs must fit a worker's memory together.
    """
    return 1 if fan_in * fan_out <= _FEW_PIECES else max(min(_MOST_BUNDLED, fan_out // 8), 1)


def _root(number: int, degree: int) -> int:
    """Rounded up."""
    root = math.floor(math.pow(number, 1 / degree))
    return root if root**degree >= number else root + 1
