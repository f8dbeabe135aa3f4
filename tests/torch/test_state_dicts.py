import copy
import io

import pytest

import spanmem as sm

torch = pytest.importorskip("torch")

import torch.distributed.checkpoint as dcp  # noqa: E402
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict  # noqa: E402
from torch.nn.parallel import DistributedDataParallel  # noqa: E402

from tests.torch import models  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


def train(ctx, embedding, optimizer, steps):
    """The gradients add up to the same on any number of ranks. Some rows never get one."""
    for step in steps:
        (embedding(models.batch(ctx, step)[ctx.rank]).float() - 1).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def adam(embedding):
    return sm.torch.Adam(embedding, lr=0.1, grad_reduce="sum")


def unbroken_run(ctx, kind):
    with models.make_embedding(kind) as embedding:
        train(ctx, embedding, adam(embedding), range(6))
        return models.rows_of(embedding)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9}),
        ("Adam", {}),
        ("AdamW", {}),
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
        ("RMSprop", {}),
    ],
)
def test_on_one_rank_it_is_interchangeable_with_torchs(ctx, name, settings):
    def make(ours):
        embedding = models.make_embedding("auto") if ours else torch.nn.Embedding(30, 4)
        model = models.Model(embedding).to(ctx.device)
        kind = getattr(sm.torch if ours else torch.optim, name)
        return model, kind(embedding.parameters(), lr=0.1, **settings)

    def two_steps(model, optimizer):
        for _ in range(2):
            model(torch.arange(models.ROWS, device=ctx.device)).backward()
            optimizer.step()
            optimizer.zero_grad()

    current, unbroken = make(ours=False), make(ours=False)
    unbroken[0].load_state_dict(current[0].state_dict())
    for ours in (False, True, True, False, True):
        following = make(ours)
        for source, target in zip(current, following, strict=True):
            target.load_state_dict(through_a_file(source.state_dict()))
        current = following
        two_steps(*current)
        two_steps(*unbroken)
        models.assert_alike(current[0], unbroken[0])


@pytest.mark.parametrize("location", ["cuda", "cpu", "disk"])
def test_the_state_dict_is_no_copy(ctx, location):
    with sm.torch.Embedding(30, 4, location=location) as embedding:
        optimizer = adam(embedding)
        moments = optimizer.row_state(embedding, "exp_avg")
        assert embedding.state_dict()["weight"].data_ptr() == embedding.store.local().data_ptr()
        saved = optimizer.state_dict()["state"][0]
        assert saved["exp_avg"].data_ptr() == moments.local().data_ptr()


def test_the_best_model_is_kept_by_deepcopy_and_training_repeats_exactly(session):
    def job(ctx):
        cache = sm.Cache(0.5, scope="all", write_back=True)
        for embedding in (
            models.make_embedding("auto", dtype="bfloat16"),
            models.make_embedding("chunked", location="disk"),
            models.make_embedding("distributed", location="cpu", cache=cache),
            models.make_embedding("keyed"),
        ):
            with embedding:
                optimizer = adam(embedding)
                train(ctx, embedding, optimizer, range(1))
                best = copy.deepcopy([embedding.state_dict(), optimizer.state_dict()])
                train(ctx, embedding, optimizer, range(1, 4))
                expected = models.rows_of(embedding)
                optimizer.load_state_dict(best[1])
                embedding.load_state_dict(best[0])
                train(ctx, embedding, optimizer, range(1, 4))
                torch.testing.assert_close(models.rows_of(embedding), expected)

    session.run(job)


@pytest.mark.parametrize("kind", ["continuous", "chunked", "distributed", "keyed"])
def test_rank_0_saves_the_whole_table_or_raises(one_or_two, sessions, kind, tmp_path):
    def save(ctx):
        with models.make_embedding(kind) as embedding:
            optimizer, errors = adam(embedding), []
            train(ctx, embedding, optimizer, range(3))
            for name, part in [("rows", embedding), ("optimizer", optimizer)] * (ctx.rank == 0):
                state = part.state_dict()
                if name == "rows" and kind != "keyed":
                    state = {key: value.detach().cpu() for key, value in state.items()}
                try:
                    torch.save(state, tmp_path / name)
                except RuntimeError as error:
                    errors.append(str(error))
            train(ctx, embedding, optimizer, range(3, 6))
            return errors, models.rows_of(embedding)

    def resume(ctx):
        # A keyed table takes the saved seed for the keys that it has yet to see.
        with models.make_embedding("keyed" if kind == "keyed" else "auto", seed=2) as embedding:
            optimizer = sm.torch.Adam(embedding)
            embedding.load_state_dict(torch.load(tmp_path / "rows"))
            optimizer.load_state_dict(torch.load(tmp_path / "optimizer"))
            train(ctx, embedding, optimizer, range(3, 6))
            return models.rows_of(embedding)

    errors, expected = one_or_two.run(save)[0]
    if one_or_two.size > 1 and kind in ("distributed", "keyed"):
        assert len(errors) == 2 and all("torch.distributed.checkpoint" in each for each in errors)
    else:
        assert not errors
        torch.testing.assert_close(one_or_two.run(resume)[-1], expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "distributed", "keyed"])
@pytest.mark.parametrize(("before", "after"), [(2, 3), (2, 1), (1, 2)])
def test_distributed_checkpoint_resumes_on_other_ranks(
    sessions, device, kind, before, after, tmp_path
):
    def build(ctx, embedding):
        model = DistributedDataParallel(models.Model(embedding).to(ctx.device))
        optimizers = adam(embedding), torch.optim.Adam(model.parameters())
        return model, optimizers

    def state_of(model, optimizers):
        return dict(zip(["model", "optimizers"], get_state_dict(model, optimizers), strict=True))

    def save(ctx):
        with models.process_group(ctx, tmp_path), models.make_embedding(kind) as embedding:
            model, optimizers = build(ctx, embedding)
            train(ctx, embedding, optimizers[0], range(3))
            dcp.save(state_of(model, optimizers), checkpoint_id=tmp_path / "plain")
            for name in ("async", "async with a writer"):
                writer = dcp.FileSystemWriter(tmp_path / name) if "writer" in name else None
                state = state_of(model, optimizers)
                dcp.async_save(state, checkpoint_id=tmp_path / name, storage_writer=writer).result()
            return unbroken_run(ctx, kind)

    def resume(ctx):
        results = []
        with models.process_group(ctx, tmp_path):
            for name in ("plain", "async", "async with a writer"):
                with models.make_embedding(kind, seed=2) as embedding:
                    model, optimizers = build(ctx, embedding)
                    models.rows_of(embedding)  # these keys must go
                    state = state_of(model, optimizers)
                    dcp.load(state, checkpoint_id=tmp_path / name)
                    parts = {"model_state_dict": state["model"]}
                    set_state_dict(model, optimizers, optim_state_dict=state["optimizers"], **parts)
                    train(ctx, embedding, optimizers[0], range(3, 6))
                    results.append(models.rows_of(embedding))
        return results

    expected = sessions(device, before).run(save)[0]
    torch.testing.assert_close(sessions(device, after).run(resume)[-1], [expected] * 3)


def test_distributed_checkpoint_with_uneven_shards_in_several_chunks(trio, pair, tmp_path):
    def job(ctx, partition):
        from spanmem.torch._state_entries import sharded

        with (
            pytest.MonkeyPatch.context() as patch,
            models.make_embedding("distributed", ctx.size, partition=partition) as embedding,
        ):
            patch.setattr(sharded, "_CHUNK_BYTES", 100)
            if ctx.size == 3:
                with pytest.raises(BaseException, match="without a process group"):
                    dcp.save({"rows": embedding}, checkpoint_id=tmp_path / f"alone{ctx.rank}")
            with models.process_group(ctx, tmp_path):
                act = dcp.save if ctx.size == 3 else dcp.load
                act({"rows": embedding}, checkpoint_id=tmp_path / "saved")
            return models.rows_of(embedding)

    assert torch.equal(trio.run(job, [23, 0, 7])[0], pair.run(job, [1, 29])[0])


def test_a_keyed_checkpoint_that_is_read_but_not_applied_raises(ctx, tmp_path):
    with models.make_embedding("keyed") as trained, models.make_embedding("keyed", 2) as fresh:
        expected = models.rows_of(trained)
        dcp.save(trained.state_dict(), checkpoint_id=tmp_path)
        dcp.load(state := fresh.state_dict(), checkpoint_id=tmp_path)
        with pytest.raises(RuntimeError, match="not applied"):
            fresh([0])
        fresh.load_state_dict(state)
        assert torch.equal(models.rows_of(fresh.eval()), expected)


def as_the_first_release_wrote(model):
    state = model.state_dict()
    del state["embedding.weight"]
    state._metadata["embedding"] = {"version": 1}
    return through_a_file(state)


@pytest.mark.parametrize("kind", ["auto", "keyed"])
def test_a_state_dict_without_rows_loads_but_needs_a_checkpoint(ctx, kind, tmp_path):
    with models.make_embedding(kind) as trained, models.make_embedding(kind, 2) as fresh:
        expected, old = models.rows_of(trained), as_the_first_release_wrote(models.Model(trained))
        trained.save(tmp_path / "rows")
        model = models.Model(fresh)
        assert model.load_state_dict(dict(old), strict=False).missing_keys == ["embedding.weight"]
        assert fresh([0]).any()
        for state, strict in [(old, True), (old, False), (dict(old), True)]:
            with models.make_embedding(kind, 2) as embedding:
                embedding.load_state_dict(fresh.state_dict())
                assert not any(models.Model(embedding).load_state_dict(state, strict))
                for use in (lambda: embedding([0]), embedding.state_dict):
                    with pytest.raises(RuntimeError, match=r"has no rows.*restore\(\)"):
                        use()
                embedding.restore(tmp_path / "rows")
                assert torch.equal(models.rows_of(embedding), expected)
        with sm.torch.Embedding.load(tmp_path / "rows") as loaded:
            models.Model(loaded).load_state_dict(old)
            assert torch.equal(models.rows_of(loaded), expected)


def test_with_in_state_dict_off_the_checkpoint_holds_the_rows(one_or_two, tmp_path):
    def job(ctx):
        with models.make_embedding("distributed", in_state_dict=False) as embedding:
            optimizer = adam(embedding)
            train(ctx, embedding, optimizer, range(3))
            embedding.save(tmp_path / "rows")
            saved = through_a_file([embedding.state_dict(), optimizer.state_dict()])
            assert not saved[0] and not any(saved[1]["state"].values())
        with sm.torch.Embedding.load(tmp_path / "rows", in_state_dict=False) as embedding:
            optimizer = sm.torch.Adam(embedding)
            embedding.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1] | {"state": {}})  # as the first release wrote it
            train(ctx, embedding, optimizer, range(3, 6))
            torch.testing.assert_close(models.rows_of(embedding), unbroken_run(ctx, "auto"))

    one_or_two.run(job)


@pytest.mark.parametrize("kind", ["auto", "keyed"])
def test_a_table_is_served_without_its_optimizers_state(one_or_two, kind, tmp_path):
    def job(ctx):
        with models.make_embedding(kind) as embedding:
            train(ctx, embedding, adam(embedding), range(3))
            expected = models.rows_of(embedding)
            embedding.save(tmp_path / "rows")
        with sm.torch.Embedding.load(tmp_path / "rows", optimizer_state=False) as served:
            assert not served.store.states()
            assert torch.equal(models.rows_of(served.eval()), expected)

    one_or_two.run(job)


def test_a_state_dict_that_does_not_fit_changes_nothing(one_or_two):
    def job(ctx):
        with (
            models.make_embedding("distributed") as tensor,
            models.make_embedding("keyed") as keyed,
            sm.torch.Embedding.from_store(sm.KVStore(5, "float32")) as wider,
        ):
            wider([7])
            before = [models.rows_of(each) for each in (tensor, keyed)]
            for target, state, message in [
                (tensor, {"weight": torch.ones(31, 4)}, "size mismatch"),
                (tensor, keyed.state_dict(), "expected a tensor"),
                (keyed, tensor.state_dict(), "has no keys"),
                (keyed, wider.state_dict(), "size mismatch"),
                (tensor, tensor.state_dict() | {"bias": 1}, "Unexpected key"),
            ]:
                with pytest.raises(RuntimeError, match=message):
                    target.load_state_dict(state)
            torch.testing.assert_close([models.rows_of(each) for each in (tensor, keyed)], before)
            other = sm.torch.Adagrad(tensor).state_dict()
            with pytest.raises(ValueError, match="has no exp_avg"):
                sm.torch.Adam(tensor).load_state_dict(other)

    one_or_two.run(job)


@pytest.mark.parametrize("layout", ["continuous", "chunked"])
def test_shared_rows_are_read_but_not_written_through_the_state_dict(pair, layout):
    def job(ctx):
        with models.make_embedding(layout) as embedding:
            expected, weight = models.rows_of(embedding), embedding.state_dict()["weight"]
            for write in (
                lambda: weight.mul_(2),
                lambda: weight[:5].T.zero_(),
                lambda: torch._foreach_mul_([weight], 2),
                lambda: torch.add(weight, 1, out=weight),
            ):
                with pytest.raises(RuntimeError, match="cannot be changed"):
                    write()
            with pytest.raises(RuntimeError, match="safetensors"):
                weight.untyped_storage()
            assert weight[29, 1].item() == expected[29, 1] and weight.tolist() == expected.tolist()
            assert torch.equal((weight[3:].T * 2).cpu(), expected[3:].T * 2)

    pair.run(job)
