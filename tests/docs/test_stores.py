"""The pages on stores, their files, embeddings and WholeGraph."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from tests.docs.snippet import shows
from tests.workers import needs

ROWS = np.arange(256, dtype="float32").reshape(2, 128)


def check(store, wanted):
    assert store.gather(np.arange(store.shape[0])).tolist() == np.asarray(wanted).tolist()


@shows("stores.md", "x.scatter(ids, rows)")
def test_a_tensor(snippet, ctx):
    returning = snippet.swap({'"bfloat16")': '"bfloat16")\n    return found'})
    found = returning.run(ids=np.array([999_999, 3]), rows=ROWS).job(ctx)
    assert (found.dtype.name, found.tolist()) == ("bfloat16", ROWS.tolist())


@shows("stores.md", "partition=None")
def test_the_constructor(snippet, ctx):
    (x,) = snippet.run_signatures(shape=(2, 1), dtype="int8").shown
    check(x, [[0], [0]])


@shows("stores.md", "sm.Cache(")
def test_caches(snippet, ctx):
    x = snippet.run(shape=(1000, 2), dtype="float32").x
    x.scatter([5], np.ones((1, 2), "float32"))
    assert x.gather([5]).tolist() == [[1, 1]]


@shows("stores.md", "kv.delete")
def test_a_key_value_store(snippet, ctx):
    names = snippet.run(keys=[7], rows=np.ones((1, 64), "float32"))
    assert (names.found.tolist(), names.rows.sum()) == ([True], 64)


@shows("store-files.md", 'from_parquet("features/"')
def test_from_parquet_to_a_checkpoint(snippet, ctx):
    Path("features").mkdir()
    pq.write_table(pa.table({"embedding": ROWS.tolist()}), "features/0.parquet")
    check(snippet.run().y, ROWS)


@shows("store-files.md", "sm.KVStore.from_dataset")
def test_from_datasets(snippet, ctx):
    columns = {"id": [1, 0], "features": [[1], [2]], "user": [9, 8], "age": [3, 4], "score": [5, 6]}
    names = snippet.run(ds=sm.from_arrow(pa.table(columns)))
    check(names.x, [[2], [1]])
    assert names.kv.get([8])[0].tolist() == [[4, 6]]


@shows("store-files.md", "from_parts(")
def test_parts(snippet, ctx):
    Path("run").mkdir()
    for part in range(4):
        ROWS[:1].tofile(f"run/table_part_{part}_of_4")
    ROWS.tofile("a.bin")
    (-ROWS).tofile("b.bin")
    snippet.run()
    assert Path("run/trained_part_0_of_1").read_bytes() == ROWS.tobytes() + (-ROWS).tobytes()


@needs("torch")
@shows("README.md", "sm.torch.Embedding(")
def test_features_and_an_embedding(snippet, ctx, device):
    import torch

    np.save("features.npy", ROWS)
    ids = torch.tensor([1], device=device)
    names = snippet.swap({"100_000_000": 10}).run(item_ids=ids, user_ids=ids + 4)
    moments = names.optimizer.row_state(names.users, "exp_avg").gather(ids + 4)
    np.testing.assert_allclose(moments.cpu(), ROWS[1:] / 10, rtol=1e-5)


@needs("torch")
@shows("embeddings.md", "DistributedDataParallel(")
def test_training_beside_ddp(snippet, ctx, monkeypatch):
    import torch
    from torch.nn.parallel import DistributedDataParallel

    class Model(torch.nn.Module):
        def __init__(self, users):
            super().__init__()
            self.users, self.head = users, torch.nn.Linear(128, 1)

        def forward(self, ids):
            return self.head(self.users(ids)).sum()

    given = {"torch": torch, "DistributedDataParallel": DistributedDataParallel, "Model": Model}
    job = snippet.swap({"100_000_000": 3}).run(batches=[torch.tensor([1])] * 2, **given).job
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    group = torch.distributed
    group.init_process_group("gloo", store=group.HashStore(), rank=0, world_size=1)
    try:
        job(ctx)
    finally:
        group.destroy_process_group()
    users = sm.torch.Embedding.load("users")
    assert sm.torch.Adam(users).row_state(users, "step").gather([0, 1]).tolist() == [[0], [2]]


@needs("torch")
@shows("embeddings.md", "clip_grad_norm_(")
def test_scaling_and_clipping(snippet, ctx, device):
    import torch

    users = sm.torch.Embedding(2, 1, init=0.0)
    given = {"optimizers": [sm.torch.SGD(users, lr=0.5)], "scaler": torch.amp.GradScaler(device)}
    snippet.run(torch=torch, model=torch.nn.Sequential(users), batch=[1], **given)
    np.testing.assert_allclose(users([0, 1]).tolist(), [[0], [-0.5]], rtol=1e-5)


@needs("torch")
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@shows("embeddings.md", "dcp.save(")
def test_torchs_checkpoints(snippet, ctx):
    users = sm.torch.Embedding(2, 1, init=0.0)
    optimizer = sm.torch.Adam(users, lr=1.0)
    users([1]).sum().backward()
    optimizer.step()
    dcp = snippet.run(model=users, optimizer=optimizer).dcp
    dcp.load({"model": (other := sm.torch.Embedding(2, 1))}, checkpoint_id="step-100")
    np.testing.assert_allclose(other([0, 1]).tolist(), [[0], [-1]], rtol=1e-5)


@needs("torch")
@shows("embeddings.md", "Embedding.load(")
def test_resuming(snippet, ctx):
    users = sm.torch.Embedding(2, 1, init=0.0)
    optimizer = sm.torch.Adam(users)
    users([1]).sum().backward()
    optimizer.step()
    names = snippet.run(users=users)
    assert names.optimizer.row_state(names.users, "step").gather([0, 1]).tolist() == [[0], [1]]


@needs("torch")
@shows("from-wholegraph.md", "import spanmem.compat.wholegraph as wgth")
def test_wholegraphs_program(snippet, ctx, monkeypatch, device):
    import torch

    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.setenv(name, "")  # so that what the program sets is undone
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    watched = {
        "optimizer.step(0.001)": "a = x.gather(ids); optimizer.step(0.001); b = x.gather(ids)"
    }
    place = {"rank": 0, "size": 1, "local_rank": 0, "local_size": 1}
    ids = torch.tensor([3], device=device)
    names = snippet.swap({"1_000_000": 10} | watched).run(torch=torch, ids=ids, **place)
    assert (names.a - names.b).flatten().tolist() == pytest.approx([0.001] * 128, rel=0.01)
