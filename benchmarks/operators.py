"""The local join and group-by as direct calls, beside PyTorch."""

from functools import partial
from typing import Any

import spanmem as sm
from benchmarks import inputs
from benchmarks.measure import Absent, Result, agree, device_seconds, installed, median_of
from spanmem.runtime import buffer_access
from spanmem.runtime.runtime import Runtime
from spanmem.table.flat_column import FLOAT64, INT64, FlatColumn
from spanmem.table.kernels import hashtable
from spanmem.table.kernels.aggregate import ReductionKind, reduce
from spanmem.table.kernels.sort import sort_order
from spanmem.table.ops.join import JoinHashTable
from spanmem.table.record_batch import take_column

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


def _column(runtime: Runtime, tensor: Any) -> FlatColumn:
    type = FLOAT64 if tensor.is_floating_point() else INT64
    return FlatColumn.from_array(runtime, runtime.gpu.cupy.from_dlpack(tensor), type)


def _tensor(runtime: Runtime, column: FlatColumn, dtype: str) -> Any:
    data = buffer_access.borrow_view(runtime, column.data[0])[column.data[1] :].view(dtype)
    return _torch().from_dlpack(data[: column.rows])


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
        runtime = ctx.runtime
        sides = _column(runtime, stored), _column(runtime, probe)

        def ours() -> Any:
            hash_table = JoinHashTable(runtime, sides[:1], False)
            return next(hash_table.pairs(hash_table.find(sides[1:]), ROWS))

        for found, wanted in zip(ours(), theirs(), strict=True):
            agree(torch.equal(_tensor(runtime, found, "i4").long(), wanted), True)
        return _times(ours, theirs, "PyTorch sort and searchsorted")


def group_by(groups: int) -> Result:
    torch, keys = _torch(), _drawn(_distinct_keys(groups))
    values = torch.rand(ROWS, dtype=torch.float64, device="cuda")

    def theirs() -> tuple[Any, Any]:
        distinct, numbers = keys.unique(return_inverse=True)
        return distinct, values.new_zeros(len(distinct)).index_add_(0, numbers, values)

    with sm.init(device="cuda", device_memory="24GiB") as ctx:
        runtime = ctx.runtime
        key, value = _column(runtime, keys), _column(runtime, values)

        def ours() -> tuple[FlatColumn, FlatColumn]:
            table = hashtable.group(runtime, [key])
            sums = reduce(runtime, ROWS, table.group_ids, table.count, ReductionKind.SUM, value)
            return take_column(runtime, key, table.first_rows), sums

        found, wanted = ours(), theirs()
        distinct, order = _tensor(runtime, found[0], "i8").sort()
        agree(torch.equal(distinct, wanted[0]), True)
        agree(torch.allclose(_tensor(runtime, found[1], "f8")[order], wanted[1], 1e-9), True)
        return _times(ours, theirs, "PyTorch unique and index_add")


def sort() -> Result:
    torch, keys = _torch(), _distinct_keys(ROWS)
    with sm.init(device="cuda", device_memory="24GiB") as ctx:
        ours = partial(sort_order, ctx.runtime, [_column(ctx.runtime, keys)], [1])
        theirs = partial(keys.argsort, stable=True)
        agree(torch.equal(_tensor(ctx.runtime, ours(), "i4").long(), theirs()), True)
        return _times(ours, theirs, "PyTorch argsort")


CASES = {
    "join-small": partial(join, 1_000_000),
    "join-large": partial(join, ROWS),
    "groupby-100": partial(group_by, 100),
    "groupby-1m": partial(group_by, 1_000_000),
    "groupby-25m": partial(group_by, 25_000_000),
    "sort": sort,
}
