import copy
import io
import pickle

import pytest

import spanmem as sm

torch = pytest.importorskip("torch")

from tests.torch import models  # noqa: E402

TOOLS = {
    "deepcopy": lambda model, ids: copy.deepcopy(model),
    "pickle": lambda model, ids: pickle.dumps(model),
    "torch.save": lambda model, ids: torch.save(model, io.BytesIO()),
    "trace": torch.jit.trace,
    "script": lambda model, ids: torch.jit.script(model),
    "export": lambda model, ids: torch.export.export(model, (ids,)),
    "strict export": lambda model, ids: torch.export.export(model, (ids,), strict=True),
    "fx": lambda model, ids: torch.fx.symbolic_trace(model),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("tool", TOOLS)
def test_copying_and_tracing_give_a_clear_error_and_spoil_nothing(ctx, tool):
    with models.make_embedding("auto") as embedding:
        ours, theirs = models.model_pair(ctx, embedding)
        optimizers = (
            sm.torch.SGD(embedding, 0.1),
            torch.optim.SGD(theirs.embedding.parameters(), 0.1),
        )
        ids = models.batch(ctx, 0)
        with pytest.raises(Exception, match=r"spanmem Embedding.*state.dict"):
            TOOLS[tool](ours, ids)
        for model, optimizer in zip((ours, theirs), optimizers, strict=True):
            model(ids).backward()
            optimizer.step()
        models.assert_alike(ours, theirs)
    with models.make_embedding("keyed") as another:
        assert another([1]).all()


@pytest.mark.gpu
def test_a_cuda_graph_cannot_capture_training():
    with sm.init(device="cuda", device_memory="1GiB"), models.make_embedding("auto") as embedding:
        ids = torch.arange(3, device="cuda")
        with (
            pytest.raises(RuntimeError, match="CUDA graph"),
            torch.cuda.graph(torch.cuda.CUDAGraph()),
        ):
            embedding(ids + 1)
        assert embedding(ids).all()


def test_habits_that_cannot_reach_the_rows_are_refused(ctx):
    from torch.utils.checkpoint import checkpoint

    with models.make_embedding("keyed") as embedding:
        optimizer, ids = sm.torch.SGD([embedding.weight], 1.0), torch.tensor([5], device=ctx.device)
        scale = torch.ones((), requires_grad=True)
        rows = checkpoint(lambda factor: embedding(ids) * factor, scale, use_reentrant=True)
        with pytest.raises(RuntimeError, match="use_reentrant=False"):
            rows.sum().backward()
        with pytest.raises(TypeError, match="is no tensor"):
            torch.func.functional_call(embedding, {"weight": torch.ones(9, 4)}, ids)
        with pytest.raises(ValueError, match="over one store"):
            optimizer.add_param_group({"params": sm.torch.Embedding.from_store(embedding.store)})


def test_a_loop_over_parameters_cannot_quietly_leave_the_rows_out(ctx):
    with models.make_embedding("auto") as embedding:
        ours, theirs = models.model_pair(ctx, embedding)
        optimizer, ids = sm.torch.SGD(embedding, 0.1), models.batch(ctx, 0)
        (p,) = embedding.parameters()
        shadow = p.detach().clone()
        for write in (
            lambda: torch.nn.init.uniform_(p),
            lambda: torch.nn.init.zeros_(p),
            lambda: p.data.normal_(),
            lambda: p.detach().copy_(shadow),
            lambda: p.lerp_(shadow, 0.1),
            lambda: torch._foreach_lerp_([p], [shadow], 0.1),
            lambda: setattr(p, "data", 0.9 * p.data + 0.1 * shadow),
        ):
            with pytest.raises(RuntimeError, match="would change none"), torch.no_grad():
                write()
        for penalty in (p.pow(2).sum(), p.norm(), torch.cat([p.view(-1), p]).abs().sum()):
            with pytest.raises(RuntimeError, match="weight_decay"):
                (ours(ids) + 0.01 * penalty).backward()
        with pytest.raises(RuntimeError, match=r"use backward\(\)"):
            torch.autograd.grad(ours(ids), list(ours.parameters()))

        ours.zero_grad()
        p.data = p.data.double().to(ctx.device)
        ours.float().share_memory()
        (ours(ids).type_as(p) + 0 * sum(each.sum() for each in ours.parameters())).backward()
        optimizer.step()
        theirs(ids).backward()
        torch.optim.SGD(theirs.embedding.parameters(), 0.1).step()
        models.assert_alike(ours, theirs)


def test_under_a_launcher_a_store_needs_init(monkeypatch, tmp_path):
    with models.make_embedding("auto") as embedding:
        expected = models.rows_of(embedding)
        embedding.save(tmp_path / "rows")
        embedding.store.to_npy(tmp_path / "rows.npy")
        embedding.store.to_parquet(tmp_path / "parquet")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    # Each process has the whole of a store that it reads from files.
    for store in (
        sm.DistTensor.load(tmp_path / "rows"),
        sm.DistTensor.from_npy(tmp_path / "rows.npy"),
        sm.DistTensor.from_parquet(tmp_path / "parquet"),
    ):
        assert torch.equal(store.gather(torch.arange(models.ROWS)), expected)
    for make in (
        lambda: sm.torch.Embedding(3, 2),
        lambda: sm.torch.Embedding.load(tmp_path / "rows"),
        lambda: sm.torch.Embedding.from_store(store),
        lambda: sm.DistTensor((3, 2), "float32"),
        lambda: sm.KVStore(2, "float32"),
        lambda: sm.DistTensor.from_dataset(sm.read_parquet(tmp_path / "parquet"), "id"),
    ):
        with pytest.raises(RuntimeError, match=r"one of 2.*sm\.init\(\)"):
            make()


def test_processes_that_only_torch_knows_of_cannot_train_a_table_each(pair, tmp_path):
    def job(ctx):
        from spanmem.comm.groups.runtime import CommRuntime

        unjoined = sm.Context(
            ctx.runtime, CommRuntime.single_rank(ctx.runtime)
        )  # as after mp.spawn
        with sm.torch.Embedding(3, models.WIDTH, ctx=unjoined) as embedding:
            model = models.Model(embedding).to(ctx.device)
            with models.process_group(ctx, tmp_path):
                for use in (
                    sm.torch.SGD,
                    lambda _: torch.nn.parallel.DistributedDataParallel(model),
                ):
                    with pytest.raises(RuntimeError, match=r"has 2 processes.*sm\.init\(\)"):
                        use(embedding)

    pair.run(job)
