"""An embedding and its optimizer's state as the files of WholeGraph's ``save`` and ``load``."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from spanmem.collectives.row_ranges import split_rows
from spanmem.device.arrays import Array
from spanmem.store.files.formats import parts
from spanmem.store.kernels.update import UpdateMethod, UpdateRule
from spanmem.store.tensor import DistTensor

if TYPE_CHECKING:
    from spanmem.torch._embedding import Embedding

WHOLEGRAPH_STATE_NAMES = {"exp_avg": "m", "exp_avg_sq": "v", "sum": "state_sum", "square_avg": "v"}
_ROWS_AT_ONCE = 1 << 16
_LEAST_POWER = float(np.finfo(np.float32).tiny)


def write(embedding: "Embedding", prefix: str, overwrite: bool) -> None:
    with _tensors(embedding) as (tensors, rule):
        if "beta12t" in tensors:
            betas, steps = np.array([rule.a, rule.b]), tensors["embedding_tensor"].states()["step"]
            _convert(steps, tensors["beta12t"], lambda counts: betas**counts)
        for name, tensor in tensors.items():
            tensor.to_parts(f"{prefix}_{name}", overwrite)


def read(embedding: "Embedding", prefix: str) -> None:
    with _tensors(embedding) as (tensors, rule):
        for name, tensor in tensors.items():
            parts.matching_files(tensor, f"{prefix}_{name}")
        for name, tensor in tensors.items():
            tensor.read_parts(f"{prefix}_{name}")
        if "beta12t" in tensors:
            betas, steps = (rule.a, rule.b), tensors["embedding_tensor"].states()["step"]
            _convert(tensors["beta12t"], steps, lambda powers: step_counts_of(powers, betas))


def step_counts_of(powers: Array, betas: tuple[float, ...]) -> Array:
    """A column of the exponents, read from the beta whose powers vanish last."""
    slower, beta = int(np.argmax(betas)), max(*betas, _LEAST_POWER)
    power = np.maximum(powers[:, [slower]].astype(float), _LEAST_POWER)
    return np.rint(np.log(power) / np.log(beta)).astype(np.int32)


@contextlib.contextmanager
def _tensors(embedding: "Embedding") -> Iterator[tuple[dict[str, DistTensor], UpdateRule]]:
    """By the names in the files. In place of Adam's step counts it has the betas' powers."""
    store, optimizer = embedding.store, embedding._stand_in.optimizer()
    if not isinstance(store, DistTensor):
        raise TypeError("WholeGraph's files have no keys; use save() for a KVStore's embedding")
    rule, states = optimizer._rule_for(embedding) if optimizer else UpdateRule(), store.states()
    tensors = {"embedding_tensor": store}
    tensors |= {
        WHOLEGRAPH_STATE_NAMES[n]: states[n] for n in rule.states if n in WHOLEGRAPH_STATE_NAMES
    }
    with contextlib.ExitStack() as stack:
        if rule.method is UpdateMethod.ADAM:
            shares = np.diff(store.backend.sharding.bounds).tolist()
            powers = DistTensor((len(store), 2), np.float32, partition=shares, ctx=store.ctx)
            tensors["beta12t"] = stack.enter_context(powers)
        yield tensors, rule


def _convert(source: DistTensor, target: DistTensor, function: Callable[[Array], Array]) -> None:
    for start, stop in split_rows(source.local_range, _ROWS_AT_ONCE):
        values = function(source.read_local(start, stop))
        target.write_local(start, values.astype(target.numpy_dtype))
    target.flush()
