"""The base class of both loaders, which reads their data and runs their epochs."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.utils.data import DataLoader
from torch_geometric.sampler import HeteroSamplerOutput, SamplerOutput

from spanmem.collectives.consistency import check_consistent
from spanmem.collectives.values import all_gather
from spanmem.comm.groups.process_group import ProcessGroup
from spanmem.context import Context, is_default
from spanmem.memory.owner import MemoryOwner, closed_on_error
from spanmem.pyg._conversion.tensors import as_input_indices
from spanmem.pyg._data.graph_data import GraphData
from spanmem.pyg._data.reading import context_of, read_graph_data
from spanmem.pyg._data.resource_cache import LoaderResources
from spanmem.pyg._loaders.arguments import SHARDED_TWICE, checked_batching
from spanmem.pyg._loaders.batches import BatchBuilder, LoaderInputs, PartialBatch
from spanmem.pyg._loaders.epochs import EpochSeeds, RankSampler
from spanmem.pyg._loaders.prefetch import prefetched
from spanmem.pyg._loaders.schedules import (
    BatchSamplerSchedule,
    BatchSchedule,
    ReplicatedSchedule,
    ShardedSchedule,
    step_seeds,
)
from spanmem.pyg._sampling.options import SamplerOptions
from spanmem.pyg._sampling.sampler import SubgraphSampler

_NOT_JOINED = (
    "torch.distributed has several ranks, but spanmem has not joined them, so this loader gives "
    "all its inputs to this process; call spanmem.init() first to share them out"
)


@dataclass(frozen=True)
class _LoaderSetup:
    """All that a loader builds from its data, and builds again when that has changed."""

    data: GraphData
    version: object
    """What ``data.version()`` gave when this was built."""
    inputs: LoaderInputs
    process_groups: list[ProcessGroup]
    """The groups on which making a batch involves collective calls."""
    resources: LoaderResources


class BaseLoader(MemoryOwner, DataLoader):  # type: ignore[misc]
    """A loader that all ranks make, and iterate over, together.

    It is a `DataLoader` of its inputs' indices, but has no workers and makes its own batches.
    """

    def __init__(
        self,
        named: Mapping[str, Any],
        others: Mapping[str, Any],
        read_inputs: Callable[[Context, GraphData, SubgraphSampler], LoaderInputs],
    ) -> None:
        """Take the arguments that the subclass names in ``named``, and the rest in ``others``."""
        self._refuse_overrides()
        self.data = named["data"]
        self.transform = named["transform"]
        self.transform_sampler_output = named["transform_sampler_output"]
        ctx = context_of(self.data, named["ctx"])
        self._ctx = ctx
        self._expose_arguments({**named, "ctx": ctx})
        self.__dict__["filter_per_worker"] = True

        batching = check_consistent(ctx, lambda: checked_batching(named, others, ctx.size), str)
        if is_default(ctx) and _torch_has_ranks() and not batching.has_torch_sampler:
            warnings.warn(_NOT_JOINED, stacklevel=3)
        self._batching = batching
        self.batch_size = batching.batch_size
        self.drop_last = batching.drop_last

        self._sampler_options = SamplerOptions.from_arguments(named)
        self._read_inputs = read_inputs
        self._batch_class = named["custom_cls"]
        self._epochs = EpochSeeds(named["seed"], named["generator"])
        self._setup: _LoaderSetup | None = self._build_setup()
        self.dataset = range(len(self._setup.inputs))
        with closed_on_error(self):
            self._init_data_loader(named["generator"])

    def _expose_arguments(self, arguments: Mapping[str, Any]) -> None:
        """Keep the arguments as attributes, from which Lightning makes a loader again.

        A name that a subclass already uses is left to it.
        """
        for name, value in arguments.items():
            if not hasattr(type(self), name):
                self.__dict__.setdefault(name, value)

    def _refuse_overrides(self) -> None:
        """Raise if either of PyG's two steps has been replaced, since an epoch calls neither."""
        for name in "collate_fn", "filter_fn":
            if name in vars(self) or getattr(type(self), name) is not getattr(BaseLoader, name):
                raise TypeError(
                    f"this {type(self).__name__} replaces {name}, which spanmem's loader does not "
                    "call; change the batch with transform=, or the sample with "
                    "transform_sampler_output="
                )

    def _init_data_loader(self, generator: Any) -> None:
        """Set the attributes of a `DataLoader`, which torch's tools read."""
        batching = self._batching
        sampler = batching.sampler
        shuffle = batching.shuffle
        if self._ctx.size > 1:
            replicated = batching.replicated
            sampler = RankSampler(self.dataset, self._ctx, self._epochs, replicated=replicated)
            shuffle = False
        DataLoader.__init__(
            self,
            self.dataset,
            batch_size=batching.batch_size,
            shuffle=shuffle and len(self.dataset) > 0,  # torch refuses to shuffle nothing.
            sampler=sampler,
            batch_sampler=batching.batch_sampler,
            drop_last=batching.drop_last,
            generator=generator,
        )
        del self.collate_fn  # This is torch's default, which hides the method.

    def _build_setup(self) -> _LoaderSetup:
        """Read the data and the inputs as they are now. All ranks call this together."""
        ctx = self._ctx
        options = self._sampler_options
        sampler_attrs = options.time_attr, options.weight_attr
        ctx.runtime.activate()
        with closed_on_error(LoaderResources(ctx)) as resources:
            data = read_graph_data(ctx, self.data, resources, sampler_attrs, self._batch_class)
            sampler = SubgraphSampler(ctx, data, options, resources)
            process_groups = check_consistent(ctx, lambda: _process_groups(ctx, data, sampler))
            inputs = self._read_inputs(ctx, data, sampler)
            self._own_schedule = self._make_schedule(len(inputs))
        return _LoaderSetup(
            data=data,
            version=data.version(),
            inputs=inputs,
            process_groups=process_groups,
            resources=resources,
        )

    def _make_schedule(self, count: int) -> BatchSchedule:
        ctx, batching = self._ctx, self._batching
        if batching.replicated or ctx.size == 1:
            return ReplicatedSchedule(
                count=count,
                batch_size=batching.batch_size,
                shuffle=batching.shuffle,
                drop_last=batching.drop_last,
                rank=ctx.rank,
                ranks=ctx.size,
            )
        return ShardedSchedule(
            counts=all_gather(count, ctx),
            batch_size=batching.batch_size,
            shuffle=batching.shuffle,
            drop_last=batching.drop_last,
            rank=ctx.rank,
            allow_empty_batches=batching.allow_empty_batches,
        )

    def _schedule(self) -> BatchSchedule:
        if self._batching.has_torch_sampler:
            return BatchSamplerSchedule(len(self.dataset), self.batch_sampler)
        return self._own_schedule

    def __len__(self) -> int:
        """Return the number of steps in an epoch, which is the same on every rank."""
        return len(self._schedule())

    @property
    def input_data(self) -> Any:
        """A copy of this rank's inputs, as PyG's ``NodeSamplerInput`` or ``EdgeSamplerInput``."""
        return self._current_setup().inputs.to_pyg()

    def set_epoch(self, epoch: int) -> None:
        """With ``seed``, go on as if so many epochs had begun."""
        self._epochs.resume_at(epoch)

    def __iter__(self) -> Iterator[Any]:
        """Begin an epoch, on all ranks together. It first takes up any change to the data."""
        setup, seed = self._begin("iter", self._epochs.begin)
        return self._epoch(setup, self._schedule(), seed)

    def __call__(self, index: Any) -> Any:
        """Return the batch of the inputs at these indices. All ranks call this together."""
        setup, seed = self._begin("call", self._epochs.seed_for_call)
        indices = check_consistent(
            self._ctx, lambda: as_input_indices(index, "the indices", len(setup.inputs))
        )
        (step_seed,) = step_seeds(seed, self._ctx.rank, 1)
        sample_step = setup.inputs.start_epoch(indices)
        subgraph = sample_step(slice(None), step_seed)
        builder = self._batch_builder(setup)
        return builder.finish(builder.prepare(subgraph))

    def _begin(self, call: str, next_seed: Callable[[], int]) -> tuple[_LoaderSetup, int]:
        """Take up any rank's change to the data, and return the setup and rank 0's seed.

        ``call`` names this collective call, so that ranks in different ones get an error.
        """
        setup = self._current_setup()
        self._refuse_overrides()
        self._ctx.runtime.activate()
        seed = next_seed()
        data_changed = setup.version != setup.data.version()
        answers = self._ctx.process_group.all_gather_small(
            f"{call}({type(self).__name__})", (seed, data_changed)
        )
        seeds, changed_by_rank = zip(*answers, strict=True)
        if any(changed_by_rank):
            # The new setup is built first, so that it shares whatever has not changed.
            old_setup = setup
            setup = self._build_setup()
            self._setup = setup
            self._release(old_setup)
            self._resize(len(setup.inputs))
        return setup, seeds[0]

    def _resize(self, count: int) -> None:
        self.__dict__["dataset"] = range(count)  # torch forbids setting it in the usual way.
        if not self._batching.has_torch_sampler:
            self.sampler.data_source = self.dataset

    def _batch_builder(self, setup: _LoaderSetup) -> BatchBuilder:
        return BatchBuilder(setup.data, setup.inputs, self.transform, self.transform_sampler_output)

    def _epoch(self, setup: _LoaderSetup, schedule: BatchSchedule, seed: int) -> Iterator[Any]:
        """Plan an epoch now, and return an iterator that makes its batches."""
        ctx = self._ctx
        builder = self._batch_builder(setup)
        order, steps = schedule.plan_epoch(seed)
        sample_step = setup.inputs.start_epoch(order)

        def prepare(step: slice, step_seed: int) -> PartialBatch:
            return builder.prepare(sample_step(step, step_seed))

        seeds = step_seeds(seed, ctx.rank, len(steps))
        tasks = (
            functools.partial(prepare, step, step_seed)
            for step, step_seed in zip(steps, seeds, strict=True)
        )
        groups = setup.process_groups
        # Prefetching can keep the collective calls of one group in order, but not those of several.
        if self._batching.prefetch and len(groups) <= 1:
            group = groups[0] if groups else ctx.process_group
            partials = prefetched(tasks, ctx, group, is_collective=bool(groups))
        else:
            partials = (task() for task in tasks)
        return self._finish_batches(setup, builder, partials)

    def _finish_batches(
        self, setup: _LoaderSetup, builder: BatchBuilder, partials: Iterator[PartialBatch]
    ) -> Iterator[Any]:
        while True:
            # This is checked before the next task can start, since that would use the old setup.
            if self._current_setup() is not setup:
                raise ValueError("the data changed and a new epoch began, so this one cannot go on")
            partial = next(partials, None)
            if partial is None:
                return
            yield builder.finish(partial)

    def collate_fn(self, index: Any) -> Any:
        """Return the finished batch, as PyG's does with ``filter_per_worker``."""
        return self(index)

    def filter_fn(self, out: Any) -> Any:
        """Return what `collate_fn` gave, which is finished already."""
        if isinstance(out, SamplerOutput | HeteroSamplerOutput):
            raise TypeError("the loader uses only its own samples; call it with indices")
        return out

    def enable_cpu_affinity(self, loader_cores: Any = None) -> contextlib.nullcontext[None]:
        """Do nothing, since there are no workers."""
        return contextlib.nullcontext()

    def enable_multithreading(self, worker_threads: Any = None) -> contextlib.nullcontext[None]:
        """Do nothing, since there are no workers."""
        return contextlib.nullcontext()

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Whether Accelerate should leave the loader as it is.

        It should, unless there are processes that spanmem has not joined. Then it shares the inputs
        out with a `DataLoader` of its own, which calls `collate_fn`.
        """
        if self._ctx.size > 1 or not _torch_has_ranks():
            return True
        if not self._batching.replicated:
            raise ValueError(SHARDED_TWICE)
        return False

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, prepared: bool) -> None:
        pass

    def _current_setup(self) -> _LoaderSetup:
        if self._setup is None:
            raise ValueError(f"this {type(self).__name__} is closed")
        return self._setup

    def _release(self, setup: _LoaderSetup) -> None:
        for group in (self._ctx.process_group, *setup.process_groups):
            group.prefetch.wait()
        setup.resources.close()

    def close(self) -> None:
        """Let the batch that is being made end, and free what no other loader shares."""
        setup, self._setup = self._setup, None
        if setup:
            self._release(setup)


def _torch_has_ranks() -> bool:
    return bool(dist.is_initialized() and dist.get_world_size() > 1)


def _process_groups(ctx: Context, data: GraphData, sampler: SubgraphSampler) -> list[ProcessGroup]:
    """Return the distinct groups of several ranks that sampling or gathering calls on."""
    groups = [] if sampler.process_group is None else [sampler.process_group]
    for tensor in data.dist_tensors():
        if not tensor.is_read_alone(check=False):
            groups.append(tensor.ctx.process_group)
    own_members = list(ctx.process_group.members)
    for group in groups:
        if not set(group.members) <= set(own_members):
            raise ValueError(
                f"the stores are read by ranks {list(group.members)} together, but the loader has "
                f"only {own_members}; make them in the same context"
            )
    return [group for group in dict.fromkeys(groups) if group.size > 1]
