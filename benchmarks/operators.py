"""The local join and group-by at their doors, beside PyTorch."""

from functools import partial
from typing import Any

import spanmem as sm
from benchmarks import inputs
from benchmarks.measure import Absent, Result, agree, device_seconds, installed, median_of
from spanmem.memory import access
from spanmem.memory.manager import Manager
from spanmem.table import hashtable
from spanmem.table.aggregate import Reduction, reduce
from spanmem.table.frame import take_vector
from spanmem.table.join import Index
from spanmem.table.sort import sort_order
from spanmem.table.vector import FLOAT64, INT64, Vector

ROWS = 100_000_000
_MATCHING = 0.9


def _torch() -> Any:
    if not installed("torch"):
        raise Absent("torch")
    import torch

    return torch


def _distinct_keys(count: int) -> Any:
    """Spread over all of int64."""
    import cupy

    return _torch().from_dlpack(inputs.fill_random(cupy.empty(count, "int64"), 0))


def _drawn(keys: Any) -> Any:
    return keys[_torch().randint(len(keys), (ROWS,), device="cuda")]


def _vector(memory: Manager, tensor: Any) -> Vector:
    type = FLOAT64 if tensor.is_floating_point() else INT64
    return Vector.of_array(memory, memory.gpu.cupy.from_dlpack(tensor), type)


def _tensor(memory: Manager, vector: Vector, dtype: str) -> Any:
    data = access.lend(memory, vector.data[0])[vector.data[1] :].view(dtype)
    return _torch().from_dlpack(data[: vector.rows])


def _times(ours: Any, theirs: Any, baseline: str) -> Result:
    ours_s, theirs_s = (median_of(11, partial(device_seconds, run)) for run in (ours, theirs))
    return Result(ours_s, baseline, theirs_s)


def join(stored_rows: int) -> Result:
    torch, keys = _torch(), _distinct_keys(int(stored_rows / _MATCHING))
    stored, probe = keys[:stored_rows], _drawn(keys)

    def theirs() -> tuple[Any, Any]:
        ordered, order = stored.sort()
        places = torch.searchsorted(ordered, probe).clamp_(max=stored_rows - 1)
        rows = (ordered[places] == probe).nonzero().squeeze(1)
        return rows, order[places[rows]]

    with sm.init(device="cuda", device_memory="24GiB") as ctx:
        memory = ctx._manager
        sides = _vector(memory, stored), _vector(memory, probe)

        def ours() -> Any:
            index = Index(memory, sides[:1], False)
            return next(index.pairs(index.find(sides[1:]), ROWS))

        for found, wanted in zip(ours(), theirs(), strict=True):
            agree(torch.equal(_tensor(memory, found, "i4").long(), wanted), True)
        return _times(ours, theirs, "PyTorch sort and searchsorted")


def group_by(groups: int) -> Result:
    torch, keys = _torch(), _drawn(_distinct_keys(groups))
    values = torch.rand(ROWS, dtype=torch.float64, device="cuda")

    def theirs() -> tuple[Any, Any]:
        distinct, numbers = keys.unique(return_inverse=True)
        return distinct, values.new_zeros(len(distinct)).index_add_(0, numbers, values)

    with sm.init(device="cuda", device_memory="24GiB") as ctx:
        memory = ctx._manager
        key, value = _vector(memory, keys), _vector(memory, values)

        def ours() -> tuple[Vector, Vector]:
            table = hashtable.group(memory, [key])
            sums = reduce(memory, ROWS, table.numbers, table.count, Reduction.SUM, value)
            return take_vector(memory, key, table.firsts), sums

        found, wanted = ours(), theirs()
        distinct, order = _tensor(memory, found[0], "i8").sort()
        agree(torch.equal(distinct, wanted[0]), True)
        agree(torch.allclose(_tensor(memory, found[1], "f8")[order], wanted[1], 1e-9), True)
        return _times(ours, theirs, "PyTorch unique and index_add")


def sort() -> Result:
    torch, keys = _torch(), _distinct_keys(ROWS)
    with sm.init(device="cuda", device_memory="24GiB") as ctx:
        ours = partial(sort_order, ctx._manager, [_vector(ctx._manager, keys)], [1])
        theirs = partial(keys.argsort, stable=True)
        agree(torch.equal(_tensor(ctx._manager, ours(), "i4").long(), theirs()), True)
        return _times(ours, theirs, "PyTorch argsort")


CASES = {
    "join-small": partial(join, 1_000_000),
    "join-large": partial(join, ROWS),
    "groupby-100": partial(group_by, 100),
    "groupby-1m": partial(group_by, 1_000_000),
    "groupby-25m": partial(group_by, 25_000_000),
    "sort": sort,
}
