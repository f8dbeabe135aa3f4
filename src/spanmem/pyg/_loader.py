"""What the loaders of nodes and of links share: their data, their epochs and their ranks."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch_geometric.data import Data, HeteroData

from spanmem.comm.team import Team
from spanmem.config import whole_number
from spanmem.context import Context, is_default, resolve
from spanmem.files.agreement import alike
from spanmem.memory.holder import Holder, closed_on_error
from spanmem.pyg import _from_data, _from_stores
from spanmem.pyg._batches import Batches, Draft, Inputs
from spanmem.pyg._contents import Contents
from spanmem.pyg._drawing import Drawer
from spanmem.pyg._feature_store import FeatureStore
from spanmem.pyg._graph_store import GraphStore
from spanmem.pyg._holdings import Holdings
from spanmem.pyg._prefetch import ahead
from spanmem.pyg._steps import Steps
from spanmem.pyg._wishes import Wishes

_FOR_WORKERS = {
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
}
_REFUSED = {
    "sampler": "the loader shares its inputs out itself, so choose them, and use shuffle=",
    "batch_sampler": "the loader shares its inputs out itself, so use batch_size= and shuffle=",
    "neighbor_sampler": "the loader has its own, so give it the sampler's arguments",
}
_NOT_JOINED = (
    "torch.distributed has several ranks, but spanmem has not joined them, so this loader gives "
    "all its inputs to this process; call spanmem.init() first to share them out"
)


@dataclass(frozen=True)
class _Setup:
    """``teams`` are those on which a batch makes collective calls."""

    contents: Contents
    state: object
    inputs: Inputs
    teams: list[Team]
    holdings: Holdings


class Loader(Holder):
    """All ranks make one, and iterate over it, together."""

    def __init__(
        self,
        data: Any,
        wishes: Wishes,
        read_inputs: Callable[[Context, Contents, Drawer], Inputs],
        *,
        transform: Any,
        transform_sampler_output: Any,
        batch_size: int,
        shuffle: bool | None,
        drop_last: bool,
        generator: torch.Generator | None,
        seed: int | None,
        prefetch: bool,
        ctx: Context | None,
        custom_cls: Any = None,
        **others: Any,
    ) -> None:
        stores = isinstance(data, tuple | list) and len(data) == 2 and data[1]
        self._ctx = ctx = (
            stores._ctx if ctx is None and isinstance(stores, GraphStore) else resolve(ctx)
        )

        def read() -> str:
            _check(data, others)
            whole_number("batch_size", batch_size, 1)
            if seed is not None:
                whole_number("seed", seed, -(1 << 63))
            if not isinstance(generator, torch.Generator | None):
                raise TypeError(f"generator must be a torch.Generator, not {generator!r:.80}")
            return f"{batch_size=}, shuffle={bool(shuffle)}, {drop_last=} and {prefetch=}"

        alike(ctx, read, str)
        if is_default(ctx) and dist.is_initialized() and dist.get_world_size() > 1:
            warnings.warn(_NOT_JOINED, stacklevel=3)
        self.data, self.batch_size, self.drop_last = data, int(batch_size), bool(drop_last)
        self.transform, self.transform_sampler_output = transform, transform_sampler_output
        self._wishes, self._read_inputs, self._class = wishes, read_inputs, custom_cls
        self._shuffle, self._prefetch = bool(shuffle), bool(prefetch)
        self._seed, self._generator, self._epoch = seed, generator, 0
        self._setup: _Setup | None = None
        self._setup = self._set_up()

    def _set_up(self) -> _Setup:
        ctx, wishes, holdings = self._ctx, self._wishes, Holdings(self._ctx)
        steering = wishes.time_attr, wishes.weight_attr
        ctx._manager.activate()
        with closed_on_error(holdings):
            if isinstance(self.data, Data | HeteroData):
                contents = _from_data.contents_of(ctx, self.data, holdings, steering)
            else:
                features, edges = self.data
                contents = _from_stores.contents_of(ctx, features, edges, steering, self._class)
            drawer = Drawer(ctx, contents, wishes, holdings)
            teams = alike(ctx, lambda: _teams(ctx, contents, drawer))
            inputs = self._read_inputs(ctx, contents, drawer)
        self.dataset = range(len(inputs))
        return _Setup(contents, contents.state(), inputs, teams, holdings)

    @property
    def _steps(self) -> Steps:
        ranks = self._ctx.rank, self._ctx.size
        return Steps(len(self.dataset), self.batch_size, self._shuffle, self.drop_last, *ranks)

    def __len__(self) -> int:
        """The steps of an epoch, which are as many on every rank."""
        return len(self._steps)

    def set_epoch(self, epoch: int) -> None:
        """With ``seed``, go on as if so many epochs had begun."""
        self._epoch = whole_number("epoch", epoch, 0)

    def enable_cpu_affinity(self, loader_cores: Any = None) -> contextlib.nullcontext[None]:
        """Does nothing, since there are no workers."""
        return contextlib.nullcontext()

    def __iter__(self) -> Iterator[Any]:
        """Begins an epoch, on all ranks together. It first takes up any change to the data."""
        ctx, setup = self._ctx, self._open()
        ctx._manager.activate()
        news = self._next_seed(), setup.state != setup.contents.state()
        answers = ctx._team.exchange(f"iter({type(self).__name__})", news)
        if any(changed for _, changed in answers):
            old, setup = setup, self._set_up()
            self._setup = setup
            self._release(old)
        steps, seed = self._steps, answers[0][0]
        draw = setup.inputs.epoch(steps.order(seed))
        batches = Batches(
            setup.contents, setup.inputs, self.transform, self.transform_sampler_output
        )

        def make(part: slice, seed: int) -> Draft:
            return batches.draft(draw(part, seed))

        each = zip(steps.parts(), steps.seeds(seed), strict=True)
        tasks = (functools.partial(make, *step) for step in each)
        # The calls of one team can be kept in order, but not those of several.
        if self._prefetch and len(setup.teams) <= 1:
            team = setup.teams[0] if setup.teams else ctx._team
            return self._finished(setup, batches, ahead(tasks, ctx, team, bool(setup.teams)))
        return self._finished(setup, batches, (task() for task in tasks))

    def _finished(self, setup: _Setup, batches: Batches, drafts: Iterator[Draft]) -> Iterator[Any]:
        while True:
            if self._open() is not setup:
                raise ValueError("the data changed and a new epoch began, so this one cannot go on")
            if (draft := next(drafts, None)) is None:
                return
            yield batches.finish(draft)

    def _next_seed(self) -> int:
        self._epoch += 1
        if self._seed is not None:
            entropy = np.random.SeedSequence([int(self._seed) % (1 << 64), self._epoch])
            return int(entropy.generate_state(1, np.uint64)[0])
        device = self._generator.device if self._generator else "cpu"
        return int(torch.randint(1 << 62, (), generator=self._generator, device=device))

    def _open(self) -> _Setup:
        if self._setup is None:
            raise ValueError(f"this {type(self).__name__} is closed")
        return self._setup

    def _release(self, setup: _Setup) -> None:
        for team in (self._ctx._team, *setup.teams):
            team.errands.wait()
        setup.holdings.close()

    def close(self) -> None:
        """Let the batch that is being made end, and free what no other loader shares."""
        setup, self._setup = self._setup, None
        if setup:
            self._release(setup)

    def __repr__(self) -> str:
        return f"<spanmem.pyg.{type(self).__name__} of {len(self):,} steps>"


def _check(data: Any, others: dict[str, Any]) -> None:
    pair = isinstance(data, tuple | list) and len(data) == 2
    stores = pair and isinstance(data[0], FeatureStore) and isinstance(data[1], GraphStore)
    if not (stores or isinstance(data, Data | HeteroData)):
        raise TypeError(
            "data must be a Data, a HeteroData, or spanmem.pyg's (FeatureStore, GraphStore), "
            f"not {data!r:.80}"
        )
    for name, value in others.items():
        if name in _REFUSED and value is not None:
            raise ValueError(f"{name} cannot be given: {_REFUSED[name]}")
        if name not in _REFUSED and name not in _FOR_WORKERS:
            raise TypeError(f"a loader has no argument {name!r}")


def _teams(ctx: Context, contents: Contents, drawer: Drawer) -> list[Team]:
    teams = [] if drawer.graph._sampler.alone else [drawer.graph._ctx._team]
    teams += [t._ctx._team for t in contents.tensors if not t._is_read_alone(check=False)]
    for team in teams:
        if not {*team.members} <= {*ctx._team.members}:
            raise ValueError(
                f"the stores are read by ranks {[*team.members]} together, but the loader has only "
                f"{[*ctx._team.members]}; make them in the same context"
            )
    return [team for team in dict.fromkeys(teams) if team.size > 1]
