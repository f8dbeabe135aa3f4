"""Each habit is run on a spanmem embedding, under DDP, and beside it on torch's with all ids."""

import math
from types import SimpleNamespace

import pytest

import spanmem as sm

torch = pytest.importorskip("torch")

from torch.nn.parallel import DistributedDataParallel  # noqa: E402
from torch.nn.utils import clip_grad_norm_, clip_grad_value_  # noqa: E402

from tests.torch import models  # noqa: E402


def loop(run, step, after_backward=lambda: None, factor=1.0):
    (run.loss(step) * factor).backward()
    seen = after_backward()
    for optimizer in run.optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return seen


def plain(run):
    for step in range(3):
        loop(run, step)


def dense_optimizer_first(run):
    run.optimizers.reverse()
    plain(run)


def dense_optimizer_steps_more_often(run):
    rows, dense = run.optimizers
    for step in range(4):
        run.loss(step).backward()
        dense.step()
        dense.zero_grad(set_to_none=step % 2)
    rows.step()


def clipping_by_norm(run):
    def clip(limit, order, foreach=None):
        return lambda: clip_grad_norm_(run.model.parameters(), limit, order, foreach=foreach)

    clips = [clip(1, 2), clip(1e9, 2), clip(1, 1), clip(0.1, math.inf), clip(1, 3, foreach=True)]
    return [loop(run, step, each, factor=5).cpu() for step, each in enumerate(clips)]


def clipping_by_value(run):
    for step, foreach in enumerate([None, True]):
        loop(run, step, lambda f=foreach: clip_grad_value_(run.model.parameters(), 0.3, f), 50)


def clipping_between_backward_passes(run):
    run.loss(9).backward()
    clip_grad_norm_(run.model.embedding.parameters(), 0.01)
    return loop(run, 0, lambda: run.model.embedding.weight.grad.data.norm(2).cpu())


def scaling(run):
    scaler, seen = torch.amp.GradScaler(run.device, growth_interval=2), []
    for step in range(6):
        scaler.scale(run.loss(step) * (math.inf if step == 2 else 1)).backward()
        if step % 2:
            for optimizer in run.optimizers:
                scaler.unscale_(optimizer)
            seen.append(clip_grad_norm_(run.model.parameters(), 0.5).item())
        for optimizer in run.optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        seen.append(scaler.get_scale())
        run.optimizers.reverse()
    return seen


def dropping_a_bad_batch(run):
    seen = []
    for step, set_to_none in enumerate([True, False]):
        (run.loss(step) * math.nan).backward()
        seen += [bool(p.grad.isfinite().all()) for p in run.model.parameters()]
        run.model.zero_grad(set_to_none)
        loop(run, step + 2)
    return seen


def freezing(run):
    embedding = run.model.embedding
    embedding.weight.requires_grad = False
    loop(run, 0)
    run.model.requires_grad_(True)
    loop(run, 1)
    run.model.requires_grad_(False).linear.requires_grad_(True)
    loop(run, 2)
    return embedding.weight.requires_grad


def gradients_that_are_only_looked_at(run):
    torch.autograd.grad(run.model(run.ids(7)), list(run.model.linear.parameters()))
    loop(run, 0)


def scaling_gradients_by_hand(run):
    def halve():
        for parameter in run.model.parameters():
            parameter.grad /= 4
            parameter.grad.data *= 2

    loop(run, 0, halve)


def skipping_a_batch_whose_backward_pass_fails(run):
    def run_out_of_memory(_):
        raise torch.OutOfMemoryError

    earlier, later = run.model.embedding(run.ids(7)) * 2, run.model.embedding(run.ids(8))
    earlier.register_hook(run_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        (earlier + later).sum().backward()
    run.model.zero_grad()
    loop(run, 0)


HABITS = [
    plain,
    dense_optimizer_first,
    dense_optimizer_steps_more_often,
    clipping_by_norm,
    clipping_by_value,
    clipping_between_backward_passes,
    scaling,
    dropping_a_bad_batch,
    freezing,
    gradients_that_are_only_looked_at,
    scaling_gradients_by_hand,
    skipping_a_batch_whose_backward_pass_fails,
]


def compare(ctx, embedding, habit):
    ours, theirs = models.model_pair(ctx, embedding)

    def run(model, wrapped, ids, optimizers):
        fields = {"model": model, "ids": ids, "optimizers": optimizers, "device": ctx.device}
        return habit(SimpleNamespace(loss=lambda step: wrapped(ids(step)), **fields))

    def dense_optimizer(parameters):
        return torch.optim.SGD(parameters, 0.1, momentum=0.5, weight_decay=0.1)

    shared = DistributedDataParallel(ours) if ctx.size > 1 else ours
    optimizers = [sm.torch.SGD(embedding, 0.1), dense_optimizer(shared.parameters())]
    found = run(ours, shared, lambda step: models.batch(ctx, step)[ctx.rank], optimizers)
    optimizers = [
        torch.optim.SGD(theirs.embedding.parameters(), 0.1),
        dense_optimizer(theirs.linear.parameters()),
    ]
    expected = run(theirs, theirs, lambda step: models.batch(ctx, step), optimizers)
    torch.testing.assert_close(found, expected)
    models.assert_alike(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("habit", HABITS, ids=lambda habit: habit.__name__)
def test_a_habit_gives_what_it_gives_with_torchs_embedding(one_or_two, habit, tmp_path):
    def job(ctx):
        with models.process_group(ctx, tmp_path):
            for kind, padding_idx in [("auto", None), ("distributed", 3), ("keyed", 3)]:
                with models.make_embedding(kind, padding_idx=padding_idx) as embedding:
                    compare(ctx, embedding, habit)

    one_or_two.run(job)


@pytest.mark.slow
def test_a_compiled_step_clips(ctx):
    def habit(run):
        @torch.compile(backend="aot_eager")
        def step(ids):
            run.model(ids).backward()
            clip_grad_norm_(run.model.parameters(), 0.1)
            for optimizer in run.optimizers:
                optimizer.step()
            run.model.zero_grad()

        for number in range(2):
            step(run.ids(number))

    with models.make_embedding("auto") as embedding:
        compare(ctx, embedding, habit)


def test_a_subclass_keeps_its_own_parameters_and_forward(ctx):
    class Scaled(sm.torch.Embedding):
        def __init__(self, scale):
            super().__init__(3, 2, init=lambda ids: torch.ones(len(ids), 2))
            self.scale = torch.nn.Parameter(torch.tensor(scale))

        def forward(self, ids):
            return super().forward(ids) * self.scale

    with Scaled(3.0) as saved, Scaled(1.0).to(ctx.device) as loaded:
        loaded.load_state_dict(saved.state_dict())
        assert torch.compile(loaded, backend="eager")(torch.tensor([1])).tolist() == [[3, 3]]


def test_an_overflow_on_one_rank_skips_the_step_on_all(pair):
    def job(ctx):
        with sm.torch.Embedding(4, 2, init=0, dtype="float16", layout="continuous") as embedding:
            optimizer, scaler = sm.torch.SGD(embedding, 1.0), torch.amp.GradScaler(ctx.device)
            scaler.scale(torch.zeros((), device=ctx.device))
            for _ in range(2):
                if ctx.rank == 1:  # rank 0 has no gradient at all
                    scaler.scale(embedding([0]).float().sum()).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            return scaler.get_scale(), embedding([0, 3]).tolist()

    assert pair.run(job) == [(32768, [[-0.5, -0.5], [0, 0]])] * 2


@pytest.mark.slow
def test_the_norm_counts_only_rows_that_exist_and_follows_grad_reduce(session):
    def job(ctx):
        with sm.torch.Embedding(4, 1, check=False) as tensor, models.make_embedding("keyed") as kv:
            optimizer = sm.torch.SGD([*tensor.parameters(), kv], grad_reduce="sum")
            tensor([1, 1, -1, 9]).sum().backward()
            kv([-1])
            kv.eval()([-1, 5]).sum().backward()
            norms = [each.weight.grad.norm(1).item() for each in (tensor, kv)]
            optimizer.step()
            return norms

    assert session.run(job)[-1] == [2 * session.size, models.WIDTH * session.size]


def test_gradients_too_large_for_the_budget_are_clipped_as_one(pair):
    def job(ctx):
        ids = torch.randint(20_000, (2, 60_000), generator=torch.manual_seed(0))
        with sm.torch.Embedding(20_000, 64, init=0, location="disk") as embedding:
            optimizer = sm.torch.SGD(embedding, lr=1.0)
            embedding(ids[ctx.rank]).sum().backward()
            norm = clip_grad_norm_(embedding.parameters(), 1).cpu()
            optimizer.step()
            gradient = ids.flatten().bincount(minlength=20_000) / 2
            torch.testing.assert_close(norm, gradient.norm() * 8, rtol=1e-4, atol=0)
            torch.testing.assert_close(
                embedding(torch.arange(20_000))[:, 9].cpu(), -gradient / norm
            )

    pair.run(job)


def test_a_step_that_nobody_clips_sums_no_norm(ctx, monkeypatch):
    with models.make_embedding("auto") as embedding:
        monkeypatch.setattr(embedding.store.backend, "sum_gradients", pytest.fail)
        compare(ctx, embedding, plain)


def test_clipping_leaves_the_tensors_of_add_gradients_as_they_are(ctx):
    with sm.torch.Embedding(2, 2, init=0) as embedding:
        optimizer, grads = sm.torch.SGD(embedding, 1.0), torch.full((1, 2), 8.0, device=ctx.device)
        embedding.add_gradients([1], grads)
        embedding.weight.grad.mul_(0.5)
        clip_grad_value_(embedding.parameters(), 3)
        optimizer.step()
        assert grads.tolist() == [[8, 8]] and embedding([1]).tolist() == [[-3, -3]]


def test_ddp_takes_a_model_with_an_unused_embedding_or_with_nothing_else(pair, tmp_path):
    def job(ctx):
        with (
            models.process_group(ctx, tmp_path),
            sm.torch.Embedding(models.ROWS, models.WIDTH, init=0) as used,
            sm.torch.Embedding(2, 2) as unused,
        ):
            optimizer, model = sm.torch.SGD([used, unused], 1.0), models.Model(used)
            model.unused = unused
            only_rows = DistributedDataParallel(torch.nn.Sequential(used))
            for _ in range(3):
                only_rows(torch.tensor([ctx.rank])).sum().backward()
                optimizer.step()
            assert used([0, 1])[:, 0].tolist() == [-1.5, -1.5]
            shared = DistributedDataParallel(model.to(ctx.device))
            for step in range(3):
                shared(models.batch(ctx, step)[ctx.rank]).backward()
            return model.linear.weight.grad.tolist()

    first, second = pair.run(job)
    assert first == second


def test_dense_optimizers_hold_only_dense_parameters(ctx):
    with models.make_embedding("auto") as embedding:
        model = models.Model(embedding).to(ctx.device)
        saved = torch.optim.Adam(model.linear.parameters()).state_dict()
        for given in (model.parameters(), model.named_parameters()):
            optimizer = torch.optim.Adam(given)
            optimizer.load_state_dict(saved)
            assert len(optimizer.param_groups[0]["params"]) == 2
        with pytest.raises(RuntimeError, match=r"no optimizer.*sm.torch.Adam.*requires_grad_"):
            model(models.batch(ctx, 0)).backward()
        with pytest.raises(RuntimeError, match="no optimizer"):
            embedding.add_gradients([0], torch.ones(1, models.WIDTH))


def test_what_would_be_quietly_wrong_on_the_placeholder_is_refused(ctx):
    with sm.torch.Embedding(3, 2, init=0) as embedding:
        optimizer, weight = sm.torch.SGD(embedding, 1.0), embedding.weight
        embedding([1]).sum().backward()
        grad = weight.grad
        for use in (
            grad.sum,
            grad.clone,
            lambda: grad**2,
            lambda: grad.add_(1),
            lambda: grad.norm(-1),
            lambda: grad.clamp_(1, 2),
            lambda: torch.cat([grad, grad]),
        ):
            with pytest.raises(RuntimeError, match="sparse and spread"):
                use()
        for use in (
            lambda: weight.data.normal_(),
            lambda: torch.nn.init.xavier_uniform_(weight),
            lambda: torch.nn.init.normal_(weight),
            lambda: torch.ones(1, 2) @ weight.T,
            lambda: torch.nn.functional.linear(torch.ones(1, 2), weight),
            lambda: setattr(embedding, "weight", torch.nn.Parameter(torch.ones(3, 2))),
        ):
            with pytest.raises((TypeError, AttributeError), match="is no tensor"):
                use()
        embedding.to("cpu", torch.float16).float().to(ctx.device)
        optimizer.step()
        assert weight.shape == (3, 2) and embedding([1]).tolist() == [[-1, -1]]


@pytest.mark.kernels
@pytest.mark.parametrize(("dtype", "lr"), [("bfloat16", 1e-3), ("float16", 1e-4)])
@pytest.mark.parametrize("width", [8, 7])
def test_half_precision_rows_train_as_far_as_float32_ones(ctx, dtype, lr, width):
    ids, steps = torch.arange(500, device=ctx.device), 100
    with sm.torch.Embedding(500, width, dtype=dtype, seed=0) as embedding:
        optimizer, start = sm.torch.Adam(embedding, lr=lr), embedding(ids).detach().float()
        for _ in range(steps):
            embedding.add_gradients(ids, start.sign())
            optimizer.step()
        moves = (start - embedding(ids).float()) * start.sign() / (lr * steps)
    assert abs(moves.mean() - 1) < 0.02 and abs(moves[start.abs() > 1].mean() - 1) < 0.04
    assert abs(torch.corrcoef(moves[:, :2].T)[0, 1]) < 0.15


def round_once(ctx):
    values = torch.tensor([0, 1, -1, 2**-24, 65504, math.inf, math.nan, 0.1]).half()
    with sm.torch.Embedding(
        400, 8, dtype="float16", init=lambda ids: values.repeat(len(ids), 1)
    ) as e:
        optimizer, ids = sm.torch.SGD(e, 1.0, grad_reduce="sum"), torch.arange(400)
        moves = torch.tensor([-(2**-26), -(2**-13), 2**-13, 2**-25, 8, 1, 1, 0])
        e.add_gradients(ids[ctx.rank :: ctx.size], -moves.repeat(400 // ctx.size, 1))
        optimizer.step()
        return e(ids).detach().cpu()


def test_rounding_takes_a_neighbour_and_is_the_same_on_any_ranks_and_device(pair, sessions):
    rows = pair.run(round_once)[0]
    expected = sessions("cpu", 1).run(round_once)[0]
    torch.testing.assert_close(rows, expected, rtol=0, atol=0, equal_nan=True)
    neighbours = [{0, -(2**-24)}, {1, 1 - 2**-11}, {-1, 2**-11 - 1}, {2**-24, 2**-23}, {65504}]
    assert [set(column.tolist()) for column in rows.T[:5]] == neighbours
    assert not rows[:, 5:7].isfinite().any() and len(rows[:, 7].unique()) == 1
    assert abs((rows[:, 1] != 1).float().mean() - 0.25) < 0.07


def test_padding(one_or_two, tmp_path):
    def job(ctx):
        with sm.torch.Embedding(5, 2, padding_idx=-2) as embedding:
            optimizer = sm.torch.AdamW(embedding, lr=1.0)
            embedding([3, 1]).sum().backward()
            embedding.add_gradients([3], torch.ones(1, 2))
            optimizer.step()
            assert embedding.padding_idx == 3 and embedding([3]).tolist() == [[0, 0]]
            assert optimizer.row_state(embedding, "step").gather([1, 3]).tolist() == [[1], [0]]
            embedding.save(tmp_path / "saved")
        with sm.torch.Embedding.load(tmp_path / "saved") as loaded:
            assert loaded.padding_idx == 3
        with pytest.raises(ValueError, match="padding_idx is 5"):
            sm.torch.Embedding(5, 2, padding_idx=5)

    one_or_two.run(job)


def test_tables_get_different_seeds_which_follow_torchs(one_or_two):
    def job(ctx):
        def new_rows():
            with (
                sm.torch.Embedding.from_store(sm.KVStore(4, "float32")) as keyed,
                sm.torch.Embedding.from_store(sm.DistTensor((30, 4), "float32"), 1.0) as tensor,
            ):
                return models.rows_of(keyed), models.rows_of(tensor)

        torch.manual_seed(ctx.rank)
        first, second = new_rows(), new_rows()
        torch.manual_seed(ctx.rank)
        torch.testing.assert_close(new_rows(), first)
        assert len({rows[0, 0].item() for rows in (*first, *second)}) == 4

    one_or_two.run(job)


def test_only_a_lookup_that_trains_inserts_keys(one_or_two):
    def job(ctx):
        with models.make_embedding("keyed") as embedding:
            model = models.Model(embedding)
            for mode in (torch.no_grad, torch.inference_mode):
                with mode():
                    assert not embedding([1]).any()
            assert not model.requires_grad_(False).embedding([2]).any()
            assert not model.requires_grad_(True).eval().embedding([3]).any()
            assert model.train().embedding([4]).all() and embedding.store.count() == 1

    one_or_two.run(job)
