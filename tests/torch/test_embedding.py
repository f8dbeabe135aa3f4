import pytest

import spanmem as sm

torch = pytest.importorskip("torch")


def test_results_are_of_the_callers_kind(ctx):
    for dtype in (torch.bfloat16, torch.bool, torch.int16, torch.complex64):
        values = torch.randn(20, 3, generator=torch.manual_seed(0)).mul(3).to(dtype)
        with sm.DistTensor(values.shape, dtype) as x, sm.KVStore(3, dtype) as kv:
            assert x.dtype == kv.dtype == dtype
            x.local()[:] = values
            kv.put(torch.arange(20), values)
            for where in dict.fromkeys(["cpu", ctx.device]):
                for ids in (
                    torch.tensor([[4, 19], [0, 4]]),
                    torch.tensor(3),
                    torch.arange(9).int()[::2],
                ):
                    for rows in (x.gather(ids.to(where)), kv.get(ids.to(where))[0]):
                        assert rows.device.type == where
                        assert torch.equal(rows.cpu(), values[ids.long()])
            keys, rows = kv.items()
            assert torch.equal(rows, values[keys])


@pytest.mark.gpu
@pytest.mark.parametrize("cache", [None, 0.5])
def test_calls_are_ordered_on_the_callers_stream_and_after_each_other(cache):
    with sm.init(device="cuda", device_memory="1GiB") as ctx:
        x = sm.DistTensor((1000, 8), torch.float32, location="cuda", cache=cache, ctx=ctx)
        streams = [torch.cuda.Stream(), torch.cuda.default_stream(), torch.cuda.Stream()]
        found = []
        for turn in range(1, 7):
            with torch.cuda.stream(streams[turn % 3]):
                torch.cuda._sleep(30_000_000)
                ids = torch.arange(1000, device="cuda")
                x.scatter(ids, torch.full((1000, 8), float(turn), device="cuda"), check=False)
            with torch.cuda.stream(streams[(turn + 1) % 3]):
                found.append(x.gather(torch.arange(1000, device="cuda"), check=False).min())
        assert not streams[0].query()
        torch.cuda.synchronize()
        assert [value.item() for value in found] == [1, 2, 3, 4, 5, 6]


def new_rows(ctx):
    keys = torch.arange(2000)
    torch.manual_seed(ctx.rank)
    with (
        sm.torch.Embedding(2000, 8) as drawn,
        sm.torch.Embedding(2000, 8, init=0.5, seed=7) as seeded,
        sm.torch.Embedding.from_store(sm.KVStore(8, "float32"), 0.5, seed=7) as keyed,
    ):
        assert torch.equal(seeded(keys), keyed(keys.flip(0)).flip(0))
        return torch.stack([drawn(keys), seeded(keys) * 2]).detach().cpu()


@pytest.mark.slow
def test_new_rows_are_normal_and_the_same_on_any_ranks_and_device(session, sessions):
    rows = session.run(new_rows)[-1]
    torch.testing.assert_close(rows, sessions("cpu", 1).run(new_rows)[0])
    assert abs(rows.mean()) < 0.02 and abs(rows.std() - 1) < 0.02
    assert abs((rows.abs() > 2).float().mean() - 0.0455) < 0.005
    assert abs((rows[0] * rows[1]).mean()) < 0.03


@pytest.mark.slow
def test_an_unseen_key_gets_a_row_in_training_and_zeros_in_evaluation(session):
    def job(ctx):
        kv, keys = sm.KVStore(2, "bfloat16"), torch.tensor([-5, 0, 64, -5])
        with sm.torch.Embedding.from_store(kv, lambda k: torch.stack([k, k + 1], 1)) as embedding:
            optimizer = sm.torch.Adam(embedding, lr=1.0)
            embedding.eval()(keys).sum().backward()
            optimizer.step()
            assert not embedding(keys).any() and kv.count() == 0
            for _ in range(2):  # a key that returns has none of its old state
                rows = embedding.train()(keys, torch.float32)
                assert rows.tolist() == [[-5, -4], [0, 1], [64, 65], [-5, -4]] and kv.count() == 3
                rows.sum().backward()
                optimizer.step()
                assert embedding.eval()([0, 1]).round(decimals=3).tolist() == [[-1, 0], [0, 0]]
                assert optimizer.row_state(embedding, "step").get([0])[0].tolist() == [[1]]
                kv.delete(keys)

    session.run(job)


def test_what_gets_gradients(ctx):
    with sm.torch.Embedding(5, 2, init=0) as embedding:
        optimizer, ids = sm.torch.SGD(embedding, lr=1.0), torch.tensor([[2, -1]], device=ctx.device)
        loss = embedding(ids).sum()
        ids.fill_(0)
        loss.backward()
        optimizer.step()
        optimizer.step()
        embedding([3]).sum().backward()
        optimizer.zero_grad()
        with pytest.raises(IndexError, match="id 5"):
            embedding([5])
        with pytest.raises(TypeError, match="integers"):
            embedding(torch.ones(1))
        embedding.check = False
        embedding([5, 4]).sum().backward()
        optimizer.step()
        assert not embedding.requires_grad_(False)([1]).requires_grad
        assert embedding(torch.arange(5))[:, 0].tolist() == [0, 0, -1, 0, -1]


def test_stores_that_cannot_be_embeddings(ctx):
    faults = [
        (TypeError, "needs a DistTensor or a KVStore", torch.ones(2, 2), None),
        (TypeError, "vectors of float32", sm.DistTensor((2, 2), "int32"), None),
        (TypeError, "vectors of float32", sm.DistTensor(2, "float32"), None),
        (ValueError, "a whole store", sm.DistTensor((2, 2), "float32")[1:], None),
        (ValueError, "init gave", sm.DistTensor((2, 2), "float32"), lambda ids: ids),
        (TypeError, "standard deviation", sm.KVStore(2, "float32"), "xavier"),
    ]
    for kind, message, store, init in faults:
        with pytest.raises(kind, match=message):
            sm.torch.Embedding.from_store(store, init)


class Model(torch.nn.Module):
    def __init__(self, embedding):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.linear = embedding, torch.nn.Linear(4, 1)

    def forward(self, ids):
        return (self.linear(self.embedding(ids)) - 1).square().mean()


def train(ctx, embedding, steps):
    """The same gradients in all, whatever the number of ranks."""
    optimizer = sm.torch.Adam(embedding, lr=0.1, grad_reduce="sum")
    for step in steps:
        ids = torch.randint(200, (90,), generator=torch.manual_seed(step)) ** 2 // 200
        embedding(ids[ctx.rank :: ctx.size]).square().sum().backward()
        optimizer.step()
    return optimizer, embedding(torch.arange(200)).detach().cpu()


@pytest.mark.parametrize("kind", ["cached", "keyed"])
def test_training_resumes_from_a_checkpoint_on_other_ranks(trio, sessions, kind, tmp_path):
    def make():
        if kind == "keyed":
            return sm.torch.Embedding.from_store(sm.KVStore(4, "float32"), 0.3, seed=5)
        cache = sm.Cache(0.3, scope="all", write_back=True)
        return sm.torch.Embedding(200, 4, seed=5, location="cpu", cache=cache)

    def first_half(ctx):
        with make() as embedding, make() as unbroken:
            optimizer = sm.torch.Adam(embedding, lr=0.1, grad_reduce="sum")
            for step in range(4):
                ids = torch.randint(200, (90,), generator=torch.manual_seed(step)) ** 2 // 200
                embedding(ids[ctx.rank :: ctx.size]).square().sum().backward()
                optimizer.step()
            embedding.save(tmp_path / "half")
            whole = train(ctx, unbroken, range(8))[1]
            unbroken.restore(tmp_path / "half")
            torch.testing.assert_close(train(ctx, unbroken, range(4, 8))[1], whole)
            return whole

    def second_half(ctx):
        with sm.torch.Embedding.load(tmp_path / "half") as embedding:
            return train(ctx, embedding, range(4, 8))[1]

    whole = trio.run(first_half)[0]
    torch.testing.assert_close(sessions("cpu", 2).run(second_half)[1], whole)


def test_wholegraphs_files_carry_adams_state(pair, tmp_path):
    def job(ctx):
        first, second, third = (sm.torch.Embedding(200, 4, seed=seed) for seed in range(3))
        optimizer, rows = train(ctx, first, range(3))
        first.to_parts(tmp_path / "a")
        other = sm.torch.Adam(second)
        second.read_parts(tmp_path / "a")
        every = torch.arange(200)
        assert torch.equal(second(every).cpu(), rows)
        for name in ("exp_avg", "exp_avg_sq", "step"):
            assert torch.equal(
                other.row_state(second, name)[every], optimizer.row_state(first, name)[every]
            )
        lacking, before = sm.torch.Adagrad(third), third(every)
        with pytest.raises(FileNotFoundError, match="a_state_sum"):
            third.read_parts(tmp_path / "a")
        assert torch.equal(third(every), before) and lacking

    pair.run(job)
    assert len(list(tmp_path.glob("a_*_of_2"))) == 8


def test_gradients_are_safe_from_what_happens_to_a_parameters(ctx):
    with sm.torch.Embedding(3, 4, init=0) as embedding:
        optimizer = sm.torch.SGD(embedding, lr=1.0)
        shift = torch.nn.Parameter(torch.zeros(3, 4, device=ctx.device))
        for _ in range(2):
            rows = embedding([[0, 1, 2]]) + shift[None]
            (rows @ torch.ones(4, 1, device=ctx.device)).sum().backward()
        shift.grad.zero_()
        optimizer.step()
        assert embedding([0, 1, 2]).unique().tolist() == [-2]


def test_reading_a_state_leaves_no_stale_row_in_a_cache(pair):
    def job(ctx):
        cache, ids = sm.Cache(1.0, write_back=True), torch.arange(64)
        with sm.torch.Embedding(64, 4, init=0, layout="distributed", cache=cache) as embedding:
            optimizer = sm.torch.Adam(embedding, lr=1.0)
            for step in range(3):
                rows = embedding(ids)
                assert rows.round().unique().tolist() == [-step]
                rows.sum().backward()
                optimizer.step()
                optimizer.row_state(embedding, "exp_avg").gather(ids)

    pair.run(job)


def test_errors_in_ids_or_init_are_raised_on_all_ranks(pair, tmp_path):
    def twice(keys):
        return torch.stack([keys, keys], 1) % 8

    def job(ctx):
        with pytest.raises(ValueError, match="init gave"):
            sm.torch.Embedding(1, 2, init=lambda ids: ids)
        with sm.torch.Embedding.from_store(sm.KVStore(2, "float32"), twice) as embedding:
            assert embedding([(1 << 63) + 5, 1]).tolist() == [[5, 5], [1, 1]]
            with pytest.raises(TypeError, match="integers"):
                embedding(["a"] if ctx.rank else [1])
            embedding.save(tmp_path / "a")
            embedding.restore(tmp_path / "a")
            assert embedding([2]).tolist() == [[2, 2]]
        with sm.torch.Embedding.load(tmp_path / "a") as loaded:
            with pytest.raises(ValueError, match="give that as init="):
                loaded([3])
            assert loaded([1]).tolist() == [[1, 1]] and loaded.store.dtype is torch.float32
        with sm.torch.Embedding.load(tmp_path / "a", init=twice) as loaded:
            assert loaded([3]).tolist() == [[3, 3]]

    pair.run(job)


@pytest.mark.slow
def test_a_compiled_model_trains(ctx):
    with sm.torch.Embedding(3, 4, init=0) as embedding:
        model, optimizer = Model(embedding).to(ctx.device), sm.torch.SGD(embedding, lr=1.0)
        ids = torch.tensor([1], device=ctx.device)
        (loss := torch.compile(model, backend="eager")(ids)).backward()
        torch.compile(optimizer.step, backend="eager")()
        assert model(ids) < loss


@pytest.mark.gpu
def test_a_call_with_nothing_on_the_gpu_follows_torchs_stream():
    with sm.init(device="cuda", device_memory="1GiB"), sm.DistTensor((9, 2), torch.int32) as x:
        view = x.local()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            view.fill_(7)
            assert x.gather([8]).tolist() == [[7, 7]]
