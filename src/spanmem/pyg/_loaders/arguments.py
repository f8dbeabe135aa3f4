"""Checks the arguments that both loaders take, other than those that say how to sample."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from spanmem.config import whole_number
from spanmem.pyg._loaders.epochs import RankSampler

_IGNORED = {
    # These are torch's, for its workers.
    "collate_fn",
    "dataset",
    "in_order",
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "pin_memory_device",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
    # These are cuGraph-PyG's, for its sampler's memory.
    "compression",
    "local_seeds_per_call",
}
_USE_TIME_WINDOW = (
    "give each seed's latest time as input_time, and the window's length as time_window"
)
_REFUSED = {
    "neighbor_sampler": "the loader has its own, so give it the sampler's arguments",
    "input_start_time": _USE_TIME_WINDOW,
    "input_end_time": _USE_TIME_WINDOW,
}
"""The arguments that must be None, each with its remedy."""
_SAMPLERS = ("sampler", "batch_sampler")
SHARDED_TWICE = (
    "replicated=False says that the inputs are this process's own share, but the loader has only "
    "one rank, so Lightning, Accelerate or a DistributedSampler would shard them again and lose "
    "some. Make it within spanmem.init(), or give every process all the inputs without "
    "replicated=False"
)


@dataclass(frozen=True)
class BatchingOptions:
    """How a loader cuts its inputs into batches. The samplers are torch's, or None."""

    batch_size: int
    shuffle: bool
    drop_last: bool
    replicated: bool
    allow_empty_batches: bool
    prefetch: bool
    sampler: Any
    batch_sampler: Any

    @property
    def has_torch_sampler(self) -> bool:
        return self.sampler is not None or self.batch_sampler is not None

    def __str__(self) -> str:
        """Say what the ranks must agree on."""
        names = (
            "batch_size",
            "shuffle",
            "drop_last",
            "replicated",
            "allow_empty_batches",
            "prefetch",
        )
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


def named_arguments(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Return a constructor's named arguments, from the ``locals()`` at its start."""
    left_out = "self", "kwargs", "__class__"
    return {name: value for name, value in variables.items() if name not in left_out}


def checked_batching(
    named: Mapping[str, Any], others: Mapping[str, Any], ranks: int
) -> BatchingOptions:
    """Check the arguments that the constructor names, and the others that it was given."""
    unusual = {**others, "neighbor_sampler": named["neighbor_sampler"]}
    for name, value in unusual.items():
        if name in _REFUSED and value is not None:
            raise ValueError(f"{name} cannot be given: {_REFUSED[name]}")
        if name not in {*_REFUSED, *_IGNORED, *_SAMPLERS}:
            raise TypeError(f"a loader has no argument {name!r}")
    if named["seed"] is not None:
        whole_number("seed", named["seed"], -(1 << 63))
    if not isinstance(named["generator"], torch.Generator | None):
        raise TypeError(f"generator must be a torch.Generator, not {named['generator']!r:.80}")
    for name in "replicated", "allow_empty_batches":
        if not isinstance(named[name], bool):
            raise TypeError(f"{name} must be True or False, not {named[name]!r:.80}")

    batch_size = named["batch_size"]
    drop_last = named["drop_last"]
    sampler = others.get("sampler")
    batch_sampler: Any = others.get("batch_sampler")
    if isinstance(getattr(batch_sampler, "sampler", None), RankSampler):
        # To predict, Lightning makes the loader again, with a batch sampler around its old sampler.
        batch_size = batch_sampler.batch_size
        drop_last = batch_sampler.drop_last
        batch_sampler = None
    for name, value in zip(_SAMPLERS, (sampler, batch_sampler), strict=True):
        if value is not None and ranks > 1:
            raise ValueError(
                f"{name} cannot be given on several ranks, where the loader shares its inputs out "
                "itself; use shuffle=, or give each rank its own inputs with replicated=False"
            )
        if not isinstance(value, Sized | None):
            raise TypeError(f"{name} must have a length, but {value!r:.80} has none")
    if not named["replicated"] and _is_sharding_sampler(getattr(batch_sampler, "sampler", sampler)):
        raise ValueError(SHARDED_TWICE)
    return BatchingOptions(
        batch_size=whole_number("batch_size", batch_size, 1),
        shuffle=bool(named["shuffle"]),
        drop_last=bool(drop_last),
        replicated=named["replicated"],
        allow_empty_batches=named["allow_empty_batches"],
        prefetch=bool(named["prefetch"]),
        sampler=sampler,
        batch_sampler=batch_sampler,
    )


def _is_sharding_sampler(sampler: Any) -> bool:
    return isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1
