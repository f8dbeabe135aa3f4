import copy

import numpy as np
import pytest

import spanmem as sm

torch = pytest.importorskip("torch")

SETTINGS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.5, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"betas": (0.0, 0.5), "weight_decay": 0.1, "eps": 0.01}),
    ("AdamW", {"weight_decay": 0.2}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
    ("RMSprop", {"alpha": 0.9, "weight_decay": 0.1}),
]
ROWS = 24


def batch(step, rank, width):
    """Row 3 is frequent, the last few rows never come, and a rank sometimes has nothing."""
    rng = np.random.default_rng([step, rank])
    ids = np.concatenate([rng.integers(0, ROWS - 4, 12), np.full(90 * (step % 2), 3)])
    ids = ids[: 0 if (step, rank) == (2, 1) else None]
    return torch.tensor(ids), torch.tensor(
        rng.integers(-8, 9, (len(ids), width)) / 8 + 1 / 16
    ).float()


class RowByRow:
    """A dense optimizer of torch's skips a parameter with no gradient, and each row is one here."""

    def __init__(self, rows, name, **settings):
        self.dtype = rows.dtype
        self.rows = [torch.nn.Parameter(row.float().cpu().clone()) for row in rows]
        self.optimizer = getattr(torch.optim, name)(self.rows, **settings)

    def step(self, batches, scale):
        self.optimizer.zero_grad()
        ids, grads = (torch.cat(parts) for parts in zip(*batches, strict=True))
        for row in ids.unique():
            self.rows[row].grad = grads[ids == row].sum(0) * scale
        self.optimizer.step()
        for row in self.rows:
            row.data = row.data.to(self.dtype).float()

    def check(self, rows):
        loose = (
            {"rtol": 1e-4, "atol": 1e-5}
            if self.dtype == torch.float32
            else {"rtol": 0.02, "atol": 0.01}
        )
        torch.testing.assert_close(rows.float().cpu(), torch.stack(self.rows).detach(), **loose)


def compare(ctx, embedding, name, settings, grad_reduce="mean", keys=torch.arange(ROWS)):  # noqa: B008
    width = embedding.embedding_dim
    theirs = RowByRow(embedding(keys).detach(), name, lr=0.1, **settings)
    ours = getattr(sm.torch, name)(embedding, lr=0.1, grad_reduce=grad_reduce, **settings)
    schedulers = [torch.optim.lr_scheduler.StepLR(o, 2, 0.5) for o in (ours, theirs.optimizer)]
    for step in range(5):
        ids, grads = batch(step, ctx.rank, width)
        ours.zero_grad()
        for some in (slice(0, 5), slice(5, None)):
            rows = embedding(keys[ids[some]])
            rows.backward(grads[some].to(rows))
        ours.step()
        everyones = [batch(step, rank, width) for rank in range(ctx.size)]
        theirs.step(everyones, 1 / ctx.size if grad_reduce == "mean" else 1)
        for scheduler in schedulers:
            scheduler.step()
    theirs.check(embedding(keys))
    return ours, theirs


@pytest.mark.kernels
@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_each_optimizer_is_torchs_run_row_by_row(ctx, name, settings):
    for width, dtype in [(1, "float32"), (136, "float32"), (8, "bfloat16"), (5, "float16")]:
        with sm.torch.Embedding(ROWS, width, dtype=dtype, seed=1) as embedding:
            ours, theirs = compare(ctx, embedding, name, settings)
            for state, value in theirs.optimizer.state[theirs.rows[3]].items():
                if (
                    state in embedding.store.states()
                    and "initial_accumulator_value" not in settings
                ):
                    found = ours.row_state(embedding, state).gather(torch.tensor([3]))[0]
                    assert found.dtype == (torch.int32 if state == "step" else torch.float32)
                    torch.testing.assert_close(
                        found.float().squeeze(), value.squeeze(), rtol=0.02, atol=0.01
                    )


@pytest.mark.slow
@pytest.mark.parametrize("location", ["cuda", "cpu", "disk"])
def test_every_store_trains_alike(session, location):
    def job(ctx):
        layouts = ["continuous", "chunked", "distributed", "hierarchy", "auto", "auto"]
        caches = [
            None,
            sm.Cache(0.4),
            sm.Cache(0.4, write_back=True),
            None,
            sm.Cache(0.4, scope="all", write_back=True),
            None,
        ]
        for layout, cache, (name, settings) in zip(layouts, caches, SETTINGS[3:], strict=True):
            options = {"layout": layout, "location": location, "cache": cache}
            with sm.torch.Embedding(ROWS, 4, **options) as embedding:
                compare(ctx, embedding, name, settings, "sum" if cache else "mean")
        with sm.torch.Embedding.from_store(sm.KVStore(4, "float32", location)) as embedding:
            compare(ctx, embedding, "Adam", {}, keys=(torch.arange(ROWS) - 3) << 58)

    session.run(job)


@pytest.mark.slow
def test_a_step_too_large_for_the_budget_is_still_one_step(session):
    def job(ctx):
        ids = torch.tensor(np.random.default_rng(ctx.rank).zipf(1.05, 60_000) % 40_000)
        with sm.torch.Embedding(40_000, 64, init=0, location="disk") as embedding:
            optimizer = sm.torch.Adagrad(embedding, lr=1.0, grad_reduce="sum")
            embedding(ids).sum().backward()
            optimizer.step()
            counts, every = (
                torch.cat(sm.all_gather(ids)).bincount(minlength=40_000),
                torch.arange(40_000),
            )
            assert torch.equal(
                optimizer.row_state(embedding, "sum").gather(every)[:, 9], counts.float() ** 2
            )
            torch.testing.assert_close(embedding(every)[:, 9].cpu(), -counts.clamp(max=1).float())

    session.run(job)


def test_groups_state_dicts_and_a_scheduler_that_cycles_momentum(ctx):
    first, second = (sm.torch.Embedding(4, 2, init=0) for _ in range(2))
    groups = [{"params": first}, {"params": [second], "lr": 2.0}]
    optimizer = sm.torch.SGD(groups, lr=1.0)
    other = sm.torch.SGD([{"params": first}, {"params": second}], lr=0.0)
    other.load_state_dict(optimizer.state_dict())
    assert other.step(lambda: (first([1]) + second([1])).sum().backward()) is None
    assert [e([1])[0, 0].item() for e in (first, second)] == [-1, -2]
    torch.optim.lr_scheduler.OneCycleLR(other, 1.0, total_steps=5)
    first([2]).sum().backward()
    other.step()
    assert other.row_state(first, "momentum_buffer").gather([1, 2]).tolist() == [[0, 0], [1, 1]]
    again = sm.torch.SGD(first, momentum=0.9)
    assert not again.row_state(first, "momentum_buffer").gather([2]).any()


def test_bad_arguments(ctx):
    with sm.torch.Embedding(4, 2) as embedding:
        for given in ([], torch.nn.Sequential(embedding, torch.nn.Linear(1, 1)).parameters()):
            with pytest.raises(TypeError, match="embeddings themselves"):
                sm.torch.Adam(given)
        for settings in ({"lr": -1}, {"betas": (0.9, 1)}, {"grad_reduce": "max"}, {"eps": np.nan}):
            with pytest.raises(ValueError, match=next(iter(settings))):
                sm.torch.Adam(embedding, **settings)
        optimizer = sm.torch.Adam(embedding)
        with pytest.raises(KeyError, match="it has exp_avg, exp_avg_sq, step"):
            optimizer.row_state(embedding, "m")
        with pytest.raises(ValueError, match=r"shape \(1, 2\)"):
            embedding.add_gradients([1], torch.ones(1, 3))
        with pytest.raises(IndexError, match="id 4"):
            embedding.add_gradients([4], torch.ones(1, 2))
        with pytest.raises(ValueError, match="has no maximize"):
            sm.torch.SGD([{"params": embedding, "maximize": True}])
        with pytest.raises(TypeError, match="state_dict"):
            copy.deepcopy(optimizer)
        earlier, optimizer = optimizer, sm.torch.SGD(embedding)
        with pytest.raises(ValueError, match="a later optimizer"):
            earlier.step()
    with pytest.raises(ValueError, match="is closed"):
        optimizer.step()
