"""What the loaders of nodes and of links share: their data, their epochs and their ranks."""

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
from spanmem.pyg._conversion.tensors import as_places
from spanmem.pyg._data.graph_data import GraphData
from spanmem.pyg._data.reading import contents_of, context_of
from spanmem.pyg._data.resource_cache import LoaderResources
from spanmem.pyg._loaders.arguments import SHARDED_TWICE, checked_batching
from spanmem.pyg._loaders.batches import BatchBuilder, LoaderInputs, PartialBatch
from spanmem.pyg._loaders.epochs import EpochSeeds, RankSampler
from spanmem.pyg._loaders.prefetch import ahead
from spanmem.pyg._loaders.schedules import (
    BatchSamplerSchedule,
    BatchSchedule,
    ReplicatedSchedule,
    ShardedSchedule,
    draw_seeds,
)
from spanmem.pyg._sampling.options import SamplerOptions
from spanmem.pyg._sampling.sampler import SubgraphSampler

_NOT_JOINED = (
    "torch.distributed has several ranks, but spanmem has not joined them, so this loader gives "
    "all its inputs to this process; call spanmem.init() first to share them out"
)


@dataclass(frozen=True)
class _LoaderSetup:
    """``teams`` are those on which a batch makes collective calls."""

    contents: GraphData
    state: object
    inputs: LoaderInputs
    teams: list[ProcessGroup]
    holdings: LoaderResources


class BaseLoader(MemoryOwner, DataLoader):  # type: ignore[misc]
    """All ranks make one, and iterate over it, together.

    It is a `DataLoader` of its inputs' indices, but has no workers and makes its own batches.
    """

    def __init__(
        self,
        named: Mapping[str, Any],
        others: Mapping[str, Any],
        read_inputs: Callable[[Context, GraphData, SubgraphSampler], LoaderInputs],
    ) -> None:
        """``named`` has the arguments that the subclass names, and ``others`` the rest."""
        self._refuse_overrides()
        self.data = named["data"]
        self.transform = named["transform"]
        self.transform_sampler_output = named["transform_sampler_output"]
        self._ctx = ctx = context_of(self.data, named["ctx"])
        self._expose_arguments({**named, "ctx": ctx})
        self.__dict__["filter_per_worker"] = True

        self._batching = batching = check_consistent(
            ctx, lambda: checked_batching(named, others, ctx.size), str
        )
        if is_default(ctx) and _torch_has_ranks() and not batching.by_sampler:
            warnings.warn(_NOT_JOINED, stacklevel=3)
        self.batch_size = batching.batch_size
        self.drop_last = batching.drop_last
        self._wishes, self._read_inputs = SamplerOptions.of(named), read_inputs
        self._class = named["custom_cls"]
        self._epochs = EpochSeeds(named["seed"], named["generator"])
        self._setup: _LoaderSetup | None = self._set_up()
        self.dataset = range(len(self._setup.inputs))
        with closed_on_error(self):
            self._become_data_loader(named["generator"])

    def _expose_arguments(self, arguments: Mapping[str, Any]) -> None:
        """Keep them as attributes, from which Lightning makes a loader again.

        A name that a subclass already uses is left to it.
        """
        for name, value in arguments.items():
            if not hasattr(type(self), name):
                self.__dict__.setdefault(name, value)

    def _refuse_overrides(self) -> None:
        """An epoch calls neither of PyG's two steps, so a replacement would have no effect."""
        for name in "collate_fn", "filter_fn":
            if name in vars(self) or getattr(type(self), name) is not getattr(BaseLoader, name):
                raise TypeError(
                    f"this {type(self).__name__} replaces {name}, which spanmem's loader does not "
                    "call; change the batch with transform=, or the sample with "
                    "transform_sampler_output="
                )

    def _become_data_loader(self, generator: Any) -> None:
        batching = self._batching
        sampler, shuffle = batching.sampler, batching.shuffle
        if self._ctx.size > 1:
            replicated = batching.replicated
            sampler = RankSampler(self.dataset, self._ctx, self._epochs, replicated=replicated)
            shuffle = False
        DataLoader.__init__(
            self,
            self.dataset,
            batch_size=batching.batch_size,
            shuffle=shuffle and len(self.dataset) > 0,  # torch refuses to shuffle nothing
            sampler=sampler,
            batch_sampler=batching.batch_sampler,
            drop_last=batching.drop_last,
            generator=generator,
        )
        del self.collate_fn  # torch's default, which hides the method

    def _set_up(self) -> _LoaderSetup:
        ctx, wishes, holdings = self._ctx, self._wishes, LoaderResources(self._ctx)
        steering = wishes.time_attr, wishes.weight_attr
        ctx.runtime.activate()
        with closed_on_error(holdings):
            contents = contents_of(ctx, self.data, holdings, steering, self._class)
            drawer = SubgraphSampler(ctx, contents, wishes, holdings)
            teams = check_consistent(ctx, lambda: _teams(ctx, contents, drawer))
            inputs = self._read_inputs(ctx, contents, drawer)
            self._steps = self._own_schedule(len(inputs))
        return _LoaderSetup(contents, contents.state(), inputs, teams, holdings)

    def _own_schedule(self, count: int) -> BatchSchedule:
        ctx, batching = self._ctx, self._batching
        options = batching.batch_size, batching.shuffle, batching.drop_last
        if batching.replicated or ctx.size == 1:
            return ReplicatedSchedule(count, *options, ctx.rank, ctx.size)
        counts = all_gather(count, ctx)
        return ShardedSchedule(counts, *options, ctx.rank, batching.allow_empty_batches)

    def _schedule(self) -> BatchSchedule:
        if self._batching.by_sampler:
            return BatchSamplerSchedule(len(self.dataset), self.batch_sampler)
        return self._steps

    def __len__(self) -> int:
        """The steps of an epoch, which are as many on every rank."""
        return len(self._schedule())

    @property
    def input_data(self) -> Any:
        """A copy of this rank's inputs, as PyG's ``NodeSamplerInput`` or ``EdgeSamplerInput``."""
        return self._open().inputs.to_pyg()

    def set_epoch(self, epoch: int) -> None:
        """With ``seed``, go on as if so many epochs had begun."""
        self._epochs.resume_at(epoch)

    def __iter__(self) -> Iterator[Any]:
        """Begins an epoch, on all ranks together. It first takes up any change to the data."""
        setup, seed = self._begin("iter", self._epochs.begin)
        return self._epoch(setup, self._schedule(), seed)

    def __call__(self, index: Any) -> Any:
        """Return the batch of the inputs at these indices. All ranks call this together."""
        setup, seed = self._begin("call", self._epochs.seed_for_call)
        places = check_consistent(
            self._ctx, lambda: as_places(index, "the indices", len(setup.inputs))
        )
        (seed,) = draw_seeds(seed, self._ctx.rank, 1)
        subgraph = setup.inputs.epoch(places)(slice(None), seed)
        batches = self._batches(setup)
        return batches.finish(batches.draft(subgraph))

    def _begin(self, call: str, next_seed: Callable[[], int]) -> tuple[_LoaderSetup, int]:
        """Take up any change to the data, and agree on rank 0's seed."""
        ctx, setup = self._ctx, self._open()
        self._refuse_overrides()
        ctx.runtime.activate()
        seed = next_seed()
        data_changed = setup.state != setup.contents.state()
        answers = ctx.process_group.all_gather_small(
            f"{call}({type(self).__name__})", (seed, data_changed)
        )
        if any(changed for _, changed in answers):
            old, setup = setup, self._set_up()
            self._setup = setup
            self._release(old)
            self._resize(len(setup.inputs))
        return setup, answers[0][0]

    def _resize(self, count: int) -> None:
        self.__dict__["dataset"] = range(count)  # torch forbids setting it in the usual way
        if not self._batching.by_sampler:
            self.sampler.data_source = self.dataset

    def _batches(self, setup: _LoaderSetup) -> BatchBuilder:
        return BatchBuilder(
            setup.contents, setup.inputs, self.transform, self.transform_sampler_output
        )

    def _epoch(self, setup: _LoaderSetup, schedule: BatchSchedule, seed: int) -> Iterator[Any]:
        ctx, batches = self._ctx, self._batches(setup)
        order, parts = schedule.deal(seed)
        draw = setup.inputs.epoch(order)

        def make(part: slice, seed: int) -> PartialBatch:
            return batches.draft(draw(part, seed))

        each = zip(parts, draw_seeds(seed, ctx.rank, len(parts)), strict=True)
        tasks = (functools.partial(make, *step) for step in each)
        # The calls of one team can be kept in order, but not those of several.
        if self._batching.prefetch and len(setup.teams) <= 1:
            team = setup.teams[0] if setup.teams else ctx.process_group
            return self._finished(setup, batches, ahead(tasks, ctx, team, bool(setup.teams)))
        return self._finished(setup, batches, (task() for task in tasks))

    def _finished(
        self, setup: _LoaderSetup, batches: BatchBuilder, drafts: Iterator[PartialBatch]
    ) -> Iterator[Any]:
        while True:
            if self._open() is not setup:
                raise ValueError("the data changed and a new epoch began, so this one cannot go on")
            if (draft := next(drafts, None)) is None:
                return
            yield batches.finish(draft)

    def collate_fn(self, index: Any) -> Any:
        """Return the finished batch, as PyG's does with ``filter_per_worker``."""
        return self(index)

    def filter_fn(self, out: Any) -> Any:
        """Return what `collate_fn` gave, which is finished already."""
        if isinstance(out, SamplerOutput | HeteroSamplerOutput):
            raise TypeError("the loader uses only its own samples; call it with indices")
        return out

    def enable_cpu_affinity(self, loader_cores: Any = None) -> contextlib.nullcontext[None]:
        """Does nothing, since there are no workers."""
        return contextlib.nullcontext()

    def enable_multithreading(self, worker_threads: Any = None) -> contextlib.nullcontext[None]:
        """Does nothing, since there are no workers."""
        return contextlib.nullcontext()

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate leaves the loader as it is, unless there are processes that it alone knows.

        Then it shares the inputs out with a `DataLoader` of its own, which calls `collate_fn`.
        """
        if self._ctx.size > 1 or not _torch_has_ranks():
            return True
        if not self._batching.replicated:
            raise ValueError(SHARDED_TWICE)
        return False

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, prepared: bool) -> None:
        pass

    def _open(self) -> _LoaderSetup:
        if self._setup is None:
            raise ValueError(f"this {type(self).__name__} is closed")
        return self._setup

    def _release(self, setup: _LoaderSetup) -> None:
        for team in (self._ctx.process_group, *setup.teams):
            team.prefetch.wait()
        setup.holdings.close()

    def close(self) -> None:
        """Let the batch that is being made end, and free what no other loader shares."""
        setup, self._setup = self._setup, None
        if setup:
            self._release(setup)


def _torch_has_ranks() -> bool:
    return bool(dist.is_initialized() and dist.get_world_size() > 1)


def _teams(ctx: Context, contents: GraphData, drawer: SubgraphSampler) -> list[ProcessGroup]:
    teams = [] if drawer.team is None else [drawer.team]
    teams += [t.ctx.process_group for t in contents.tensors if not t.is_read_alone(check=False)]
    for team in teams:
        if not {*team.members} <= {*ctx.process_group.members}:
            raise ValueError(
                f"the stores are read by ranks {[*team.members]} together, but the loader has only "
                f"{[*ctx.process_group.members]}; make them in the same context"
            )
    return [team for team in dict.fromkeys(teams) if team.size > 1]
