import gc
import os
import signal
import threading
import weakref
from unittest import mock

import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.nn import GraphSAGE

import spanmem as sm
from spanmem.pyg import FeatureStore, GraphStore, LinkNeighborLoader, NeighborLoader
from tests import engines
from tests.hosts import Hosts
from tests.pyg import ddp_training
from tests.pyg.graphs import BUYS, checked, plain, shop, stores


def loader_of(ctx, layout="distributed", **options):
    return NeighborLoader(stores(ctx, plain(), layout), [3, 2], **{"batch_size": 4} | options)


def test_each_seed_goes_to_one_rank_and_the_batches_are_the_same_in_any_layout(pair):
    def job(ctx):
        data, found = plain(), []
        for given in data, stores(ctx, data, "distributed"), stores(ctx, data, "continuous"):
            torch.manual_seed(ctx.rank)
            with NeighborLoader(
                given, [3, 2], torch.arange(17), batch_size=4, shuffle=True
            ) as each:
                batches = [checked(batch, data) for batch in each]
            found.append([(b.n_id[: b.batch_size].tolist(), b.e_id.tolist()) for b in batches])
        assert found[0] == found[1] == found[2]
        return [seeds for seeds, _ in found[0]]

    first, second = pair.run(job)
    assert [[*map(len, first)], [*map(len, second)]] == [[4, 4, 1], [4, 3, 1]]
    assert sorted(seed for seeds in first + second for seed in seeds) == list(range(17))


@pytest.mark.parametrize("layout", ["distributed", "continuous"])
def test_induced_edges_are_read_in_pieces_of_which_ranks_have_unequal_numbers(pair, layout):
    def job(ctx):
        data = plain()
        with mock.patch("spanmem.pyg._sampling.induced._EDGES_AT_ONCE", 7):
            given = stores(ctx, data, layout)
            for batch in NeighborLoader(given, [3], batch_size=4, subgraph_type="induced"):
                within = torch.isin(data.edge_index, checked(batch, data).n_id).all(0)
                assert sorted(batch.e_id.tolist()) == within.nonzero().view(-1).tolist()

    pair.run(job)


def test_a_loader_warns_if_only_torch_has_joined_the_ranks(monkeypatch):
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    with pytest.warns(UserWarning, match=r"spanmem.init\(\)") as caught:
        loader = NeighborLoader(plain(), [2], [0, 1, 2])
    with loader, loader.enable_cpu_affinity():
        assert (len(list(loader)), caught[-1].filename) == (3, __file__)


def test_so_does_each_link_of_a_distributed_graph_with_times(pair):
    def job(ctx):
        data, seen = shop(), []
        data["item"].time = torch.arange(20)
        times = data[BUYS].edge_index[1]
        options = {"time_attr": "time", "neg_sampling": "binary", "batch_size": 16}
        given = stores(ctx, data, "distributed")
        for batch in LinkNeighborLoader(given, [2, 2], BUYS, None, times, **options):
            batch = checked(batch, data)
            assert (batch["item"].time <= batch[BUYS].edge_label_time[batch["item"].batch]).all()
            seen += batch[BUYS].input_id.tolist()
        return seen

    assert pair.run(job) == [list(range(rank, 60, 2)) for rank in (0, 1)]


@pytest.mark.parametrize("prefetch", [True, False])
def test_the_next_batch_is_made_while_this_one_is_in_use(ctx, monkeypatch, prefetch):
    loader, makers = loader_of(ctx, prefetch=prefetch), []
    sample = sm.Graph.sample

    def watched(*args, **options):
        makers.append(threading.current_thread().name)
        return sample(*args, **options)

    monkeypatch.setattr(sm.Graph, "sample", watched)
    batches = iter(loader)
    next(batches)
    ctx.process_group.prefetch.wait()
    if prefetch:
        assert makers == ["spanmem-prefetch"] * 2
    else:
        assert makers == [threading.current_thread().name]


def test_the_loop_may_make_collective_calls_and_use_another_loader(pair):
    def job(ctx):
        data = plain()
        given = features, _ = stores(ctx, data, "distributed")
        outer, inner = (NeighborLoader(given, [3, 2], batch_size=size) for size in (4, 8))
        with sm.torch.Embedding(32, 2, layout="distributed") as embedding:
            optimizer = sm.torch.SGD(embedding, 0.1)
            for step, batch in enumerate(outer):
                assert torch.equal(features[None, "x", batch.n_id], batch.x)
                total = sm.all_gather_async(step + ctx.rank)
                checked(next(iter(inner)), data)
                embedding(batch.n_id).sum().backward()
                optimizer.step()
                assert total.result() == [step, step + 1]
                checked(batch, data)
        return step

    assert pair.run(job) == [3, 3]


@pytest.mark.parametrize("layout", ["auto", "distributed"])
def test_an_epoch_may_be_left_and_its_stores_closed_at_any_step(pair, layout):
    def job(ctx):
        data = plain()
        for _ in range(3):
            own = data.edge_index.tensor_split(2, 1)[ctx.rank]
            with (
                sm.Graph.from_edges(*own, 32, layout=layout) as graph,
                sm.DistTensor(32, "int8", layout) as graph.node_attrs["x"],
            ):
                next(iter(NeighborLoader((FeatureStore(), GraphStore.from_graph(graph)), [3, 2])))
            assert sm.all_gather(ctx.rank) == [0, 1]
        ctx.state["batches"] = iter(loader_of(ctx, layout))
        next(ctx.state["batches"])

    pair.run(job)
    rest = pair.run(lambda ctx: [checked(b, plain()).batch_size for b in ctx.state.pop("batches")])
    assert rest == [[4, 4, 4]] * 2


def test_a_rank_may_have_a_loader_of_its_own_that_is_freed_without_being_closed(pair):
    def job(ctx):
        part, data = ctx.split(ctx.rank), plain(edges=100 + ctx.rank)
        loader = NeighborLoader(data, [2], batch_size=8 + 8 * ctx.rank, ctx=part)
        graph = weakref.ref(loader._setup.data.graphs[None].neighbours)
        sizes = [checked(batch, data).batch_size for batch in loader]
        del loader
        gc.collect()
        return sizes, graph()

    assert pair.run(job) == [([8] * 4, None), ([16] * 2, None)]


def test_bad_input_on_one_rank_is_raised_on_both_and_they_go_on(pair):
    def job(ctx):
        data, given = plain(), stores(ctx, plain())
        for each, options, error, words in [
            (given, {"input_nodes": [32 * ctx.rank]}, IndexError, "node 32"),
            (given, {"input_nodes": [ctx.rank]}, ValueError, "give every rank all of them"),
            (given, {"batch_size": 1 + ctx.rank}, ValueError, "rank 1 has batch_size=2"),
            (plain(edges=150 + ctx.rank), {}, ValueError, "different edges"),
        ]:
            with pytest.raises(error, match=words):
                NeighborLoader(each, [2], **options)
        return [checked(batch, data).batch_size for batch in NeighborLoader(given, [2], [7])]

    assert pair.run(job) == [[1], [1]]


def test_a_rank_that_raises_or_leaves_the_loop_alone_is_named(pair):
    def job(ctx, how):
        for _ in loader_of(ctx):
            if ctx.rank == 1 and how == "raises":
                raise KeyError("planted")
            if ctx.rank == 1:
                break
        if how == "goes on":
            sm.barrier()

    with pytest.raises(Exception, match="planted"):
        pair.run(job, "raises")
    with pytest.raises(sm.RankFailed, match="rank 1 ended its job without calling"):
        pair.run(job, "ends")
    with pytest.raises((ValueError, sm.RankFailed), match="rank 1 called barrier"):
        pair.run(job, "goes on")
    assert pair.run(lambda ctx: len(list(loader_of(ctx)))) == [4, 4]


@pytest.mark.slow
def test_a_rank_that_dies_is_named_by_the_others_loader(device, tmp_path):
    def job(ctx):
        with pytest.raises(sm.RankFailed, match="rank 1"):
            for _ in loader_of(ctx):
                if ctx.rank == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
        (tmp_path / "told").touch()

    with pytest.raises(sm.RankFailed, match="rank 1 was killed"):
        sm.run(job, ranks=2, device=device, device_memory="64MiB", host_memory="64MiB")
    assert (tmp_path / "told").exists()


def train_on_cora(ctx, folder, meeting=None):
    """The accuracy on the test nodes. With a ``meeting``, the ranks' models are joined by DDP."""
    nodes, features = sm.read_parquet(folder / "nodes.parquet"), FeatureStore()
    split = pq.read_table(folder / "nodes.parquet", columns=["id", "split"]).to_pandas()
    training, testing = (split.id[split.split == name].to_numpy() for name in ("train", "test"))
    torch.manual_seed(ctx.rank)
    model = GraphSAGE(1433, 64, 2, 7, dropout=0.5).to(ctx.device)
    if meeting:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{meeting}", rank=ctx.rank, world_size=ctx.size)
        model = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    with (
        sm.Graph.from_dataset(sm.read_parquet(folder / "edges.parquet")) as graph,
        sm.DistTensor.from_dataset(nodes, "features", ids="id") as x,
        sm.DistTensor.from_dataset(nodes, "label", ids="id") as y,
    ):
        features[None, "x", None], features[None, "y", None] = x, y
        given, size = (features, GraphStore.from_graph(graph)), 140 // ctx.size
        loader = NeighborLoader(given, [10, 5], training, batch_size=size, shuffle=True)
        for _ in range(20):
            for batch in loader:
                thinned = torch.nn.functional.dropout(batch.x)
                scores = model(thinned, batch.edge_index)[: batch.batch_size]
                torch.nn.functional.cross_entropy(scores, batch.y[: batch.batch_size]).backward()
                optimizer.step()
                optimizer.zero_grad()
            schedule.step()
        model.eval()
        with torch.no_grad():
            right = [
                (model(b.x, b.edge_index).argmax(1) == b.y)[: b.batch_size].cpu()
                for b in NeighborLoader(given, [-1, -1], testing, batch_size=250)
            ]
    if meeting:
        dist.destroy_process_group()
    return sum(sm.all_gather(int(torch.cat(right).sum()))) / len(testing)


@pytest.mark.exhaustive
def test_graphsage_learns_cora_on_one_rank(ctx, public_data):
    assert train_on_cora(ctx, public_data / "cora") >= 0.78


@pytest.mark.slow
def test_graphsage_learns_cora_on_two_ranks_beside_ddp(pair, public_data, tmp_path):
    assert min(pair.run(train_on_cora, public_data / "cora", tmp_path / "meet")) >= 0.78


@pytest.mark.gpu
def test_a_distributed_graph_is_read_ahead_beside_ddp_on_nccl(tmp_path):
    def job(ctx):
        # NCCL takes one rank a card on each host, so each rank says that it is another host.
        os.environ |= {"NCCL_HOSTID": f"host{ctx.rank}", "NCCL_SOCKET_IFNAME": "lo"}
        os.environ["NCCL_IB_DISABLE"] = "1"
        ddp_training.train(ctx, init_method=f"file://{tmp_path}/meet", rank=ctx.rank, world_size=2)

    sm.run(job, ranks=2, device="cuda", device_memory="256MiB", host_memory="256MiB")


@pytest.mark.gpu
def test_so_it_is_across_hosts_where_its_rows_go_by_nccl_too(tmp_path):
    with Hosts(tmp_path, count=2) as two:
        job = engines.torchrun(two, ["-m", "tests.pyg.ddp_training", "cuda"])
        assert set(job.wait()) == {0}, job.output


@pytest.mark.gpu
@pytest.mark.parametrize("location", ["cuda", "cpu"])
def test_a_batch_is_not_reused_while_the_callers_stream_has_yet_to_read_it(location):
    with sm.init(device="cuda", device_memory="256MiB", host_memory="256MiB") as ctx:
        data, found = plain(1000, 8000), []
        with torch.cuda.stream(torch.cuda.Stream()):
            busy = torch.ones(4096, 4096, device="cuda")
            for batch in NeighborLoader(stores(ctx, data, location=location), [5], batch_size=50):
                busy @ busy
                found.append((batch.n_id.clone(), batch.x.clone()))
            assert all(torch.equal(x.cpu(), data.x[ids.cpu()]) for ids, x in found)


@pytest.mark.gpu
def test_a_batch_has_what_the_caller_wrote_two_steps_before():
    with sm.init(device="cuda", device_memory="256MiB", host_memory="256MiB"):
        data, found = plain(1000, 8000).to("cuda"), []
        data.x.zero_()
        busy = torch.ones(4096, 4096, device="cuda")
        for batch in NeighborLoader(data, [5], batch_size=50):
            found.append(batch.x.min())
            busy @ busy
            data.x += 1
        assert all(least >= step - 1 for step, least in enumerate(found))
