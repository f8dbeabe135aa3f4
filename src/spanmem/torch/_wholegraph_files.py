"""Writes and reads an embedding and its optimizer's state as the files of WholeGraph's ``save``.

Where spanmem counts each row's steps, WholeGraph's Adam has "beta12t": its betas to that power.
"""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from spanmem.collectives.row_ranges import split_rows
from spanmem.device.arrays import Array
from spanmem.store.files.formats import parts
from spanmem.store.kernels.update.rule import UpdateMethod, UpdateRule
from spanmem.store.tensor import DistTensor
from spanmem.torch._trainable_store import TrainableStore

WHOLEGRAPH_STATE_NAMES = {"exp_avg": "m", "exp_avg_sq": "v", "sum": "state_sum", "square_avg": "v"}
_ROWS = "embedding_tensor"
_BETA_POWERS = "beta12t"
_ROWS_PER_BATCH = 1 << 16
_SMALLEST_POWER = float(np.finfo(np.float32).tiny)


def write(trainable: TrainableStore, prefix: str, overwrite: bool) -> None:
    with _tensors_by_file_name(trainable) as (tensors, rule):
        if _BETA_POWERS in tensors:
            betas = np.array(rule.betas)
            steps = tensors[_ROWS].states()["step"]
            _convert(steps, tensors[_BETA_POWERS], lambda counts: betas**counts)
        for name, tensor in tensors.items():
            tensor.to_parts(f"{prefix}_{name}", overwrite)


def read(trainable: TrainableStore, prefix: str) -> None:
    """Read all the files, once all are known to fit."""
    with _tensors_by_file_name(trainable) as (tensors, rule):
        for name, tensor in tensors.items():
            parts.matching_files(tensor, f"{prefix}_{name}")
        for name, tensor in tensors.items():
            tensor.read_parts(f"{prefix}_{name}")
        if _BETA_POWERS in tensors:
            betas = rule.betas
            steps = tensors[_ROWS].states()["step"]
            _convert(tensors[_BETA_POWERS], steps, lambda powers: step_counts_of(powers, betas))


def step_counts_of(powers: Array, betas: tuple[float, ...]) -> Array:
    """Return a column of the exponents, read from the larger beta, whose powers vanish last."""
    column = int(np.argmax(betas))
    beta = max(*betas, _SMALLEST_POWER)
    power = np.maximum(powers[:, [column]].astype(float), _SMALLEST_POWER)
    return np.rint(np.log(power) / np.log(beta)).astype(np.int32)


@contextlib.contextmanager
def _tensors_by_file_name(
    trainable: TrainableStore,
) -> Iterator[tuple[dict[str, DistTensor], UpdateRule]]:
    """Yield the tensors and the optimizer's rule. The tensor for the betas' powers is temporary."""
    store = trainable.store
    if not isinstance(store, DistTensor):
        raise TypeError("WholeGraph's files have no keys; use save() for a KVStore's embedding")
    placeholder = trainable.placeholder
    optimizer = placeholder.optimizer()
    rule = optimizer.rule_for(placeholder.embedding()) if optimizer else UpdateRule()

    states = store.states()
    tensors = {_ROWS: store}
    for name in rule.states:
        if name in WHOLEGRAPH_STATE_NAMES:
            tensors[WHOLEGRAPH_STATE_NAMES[name]] = states[name]
    with contextlib.ExitStack() as stack:
        if rule.method is UpdateMethod.ADAM:
            partition = np.diff(store.backend.sharding.bounds).tolist()
            powers = DistTensor((len(store), 2), np.float32, partition=partition, ctx=store.ctx)
            tensors[_BETA_POWERS] = stack.enter_context(powers)
        yield tensors, rule


def _convert(source: DistTensor, target: DistTensor, function: Callable[[Array], Array]) -> None:
    """Fill a tensor with a function of the rows of another, which is sharded alike."""
    for start, stop in split_rows(source.local_range, _ROWS_PER_BATCH):
        values = function(source.read_local(start, stop))
        target.write_local(start, values.astype(target.numpy_dtype))
    target.flush()
