"""Lightning and Accelerate, which make a ``DataLoader`` again to share it among processes."""

import contextlib
import functools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from spanmem.pyg import NeighborLoader
from tests.pyg.graphs import checked, plain

pytestmark = pytest.mark.slow

SEEDS = list(range(10, 22))


def loader_of(ctx, seeds=SEEDS, **options):
    """The times are there to show that a loader which is made again keeps its arguments."""
    data = plain()
    data.time = torch.arange(32)
    return NeighborLoader(data, [-1], seeds, time_attr="time", batch_size=3, ctx=ctx, **options)


def seeds_of(batch):
    batch = checked(batch, plain())
    assert (batch.time <= batch.seed_time[batch.batch]).all() and batch.batch_size <= 3
    return batch.n_id[: batch.batch_size].tolist()


@contextlib.contextmanager
def torchs_ranks(ctx, meeting):
    variables = {"RANK": ctx.rank, "WORLD_SIZE": ctx.size, "GLOO_SOCKET_IFNAME": "lo"}
    variables |= {"LOCAL_RANK": ctx.rank, "LOCAL_WORLD_SIZE": ctx.size, "MASTER_ADDR": "127.0.0.1"}
    with mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}):
        dist.init_process_group("gloo", f"file://{meeting}", rank=ctx.rank, world_size=ctx.size)
        try:
            yield
        finally:
            dist.destroy_process_group()


def fit_and_predict(make, devices, in_hook):
    """Return the seeds that this process saw in two epochs, and in its predictions."""
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.epochs = torch.nn.Linear(4, 1), [[], []]

        def training_step(self, batch):
            self.epochs[self.current_epoch] += seeds_of(batch)
            return self.layer(batch.x).sum()

        def predict_step(self, batch):
            return seeds_of(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def train_dataloader(self):
            return make(shuffle=True)

        def predict_dataloader(self):
            return make()

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        strategy="ddp" if devices > 1 else "auto",
        max_epochs=2,
        barebones=True,
    )
    model = Model()
    trainer.fit(model, None if in_hook else make(shuffle=True))
    predictions = trainer.predict(model, None if in_hook else make())
    assert model.layer.weight.isfinite().all()
    return *model.epochs, [seed for batch in predictions for seed in batch]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("in_hook", [False, True])
def test_lightning_fits_and_predicts(ctx, in_hook):
    pytest.importorskip("lightning")
    torch.manual_seed(0)
    first, second, predicted = fit_and_predict(lambda **o: loader_of(ctx, **o), 1, in_hook)
    assert sorted(first) == sorted(second) == predicted == SEEDS and first != second


def test_lightning_gives_each_seed_to_one_process_whoever_shares_them_out(pair, tmp_path):
    pytest.importorskip("lightning")

    def job(ctx):
        alone, own = ctx.split(ctx.rank), [SEEDS[:11], SEEDS[11:]][ctx.rank]
        shared = {"replicated": False, "allow_empty_batches": True}
        makers = [
            lambda **options: loader_of(ctx, **options),
            lambda **options: loader_of(ctx, own, **shared, **options),
            lambda **options: loader_of(alone, **options),
        ]
        with torchs_ranks(ctx, tmp_path / "meet"):
            with pytest.raises(ValueError, match="would shard them again"):
                fit_and_predict(lambda **options: loader_of(alone, own, **shared), 2, False)
            return [fit_and_predict(make, 2, hook) for make in makers for hook in (False, True)]

    for first, second in zip(*pair.run(job), strict=True):
        for own, others in zip(first, second, strict=True):
            assert own and others and sorted(own + others) == SEEDS


def test_lightning_pads_seeds_that_do_not_divide_only_for_a_loader_made_alone(pair, tmp_path):
    pytest.importorskip("lightning")

    def job(ctx):
        makers = [
            functools.partial(loader_of, each, SEEDS[:11]) for each in (ctx, ctx.split(ctx.rank))
        ]
        with torchs_ranks(ctx, tmp_path / "meet"):
            return [fit_and_predict(make, 2, False)[0] for make in makers]

    joined, alone = (own + others for own, others in zip(*pair.run(job), strict=True))
    assert sorted(joined) == sorted(set(alone)) == SEEDS[:11] and len(alone) == 12


def test_accelerate_does_likewise_and_gathers_each_seed_once(pair, tmp_path):
    pytest.importorskip("accelerate")

    def job(ctx):
        from accelerate import Accelerator
        from accelerate.state import AcceleratorState

        lone = ctx.split(ctx.rank)
        joined, alone = loader_of(ctx, SEEDS[:11]), loader_of(lone, SEEDS[:11])
        share = loader_of(lone, replicated=False)
        with torchs_ranks(ctx, tmp_path / "meet"):
            try:
                accelerator = Accelerator(cpu=True)
                with pytest.raises(ValueError, match="would shard them again"):
                    accelerator.prepare(share)
                prepared = accelerator.prepare(joined, alone)
                assert prepared[0] is joined
                for loader in prepared:
                    gathered = []
                    for batch in loader:
                        seeds = seeds_of(batch)
                        gathered += accelerator.gather_for_metrics(seeds, use_gather_object=True)
                    assert sorted(gathered) == SEEDS[:11]
                return [[seed for batch in each for seed in seeds_of(batch)] for each in prepared]
            finally:
                AcceleratorState._reset_state(reset_partial_state=True)

    joined, alone = (own + others for own, others in zip(*pair.run(job), strict=True))
    assert sorted(joined) == sorted(set(alone)) == SEEDS[:11] and len(alone) == 12
