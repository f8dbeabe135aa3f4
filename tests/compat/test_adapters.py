"""What the shared program cannot do: what WholeGraph aborts in or leaves open, and bad input."""

import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spanmem as sm
from spanmem.runtime import regions

torch = pytest.importorskip("torch")

F32 = torch.float32


def table(rows=10, width=3):
    return torch.arange(rows * width, dtype=F32).view(rows, width)


def filled(tensor, values):
    own, first = tensor.get_local_tensor()
    own.copy_(values[first : first + len(own)])
    tensor.get_comm().barrier()
    return tensor


def tensor_of(wg, values, kind="chunked", location="cuda"):
    place = wg.get_global_communicator(), kind, location
    return filled(wg.create_wholememory_tensor(*place, values.shape, values.dtype, None), values)


def embedding_of(wg, values, kind="chunked", location="cuda", **options):
    place = wg.get_global_communicator(), kind, location
    embedding = wg.create_embedding(*place, values.dtype, values.shape, **options)
    filled(embedding.get_embedding_tensor(), values)
    return embedding


def star(wg, kind="chunked"):
    """Node 0 has the neighbours 1 to 40, of which the odd ones weigh nothing."""
    graph, neighbours = wg.GraphStructure(), torch.arange(1, 41)
    offsets = torch.tensor([0] + [40] * 41)
    graph.set_csr_graph(tensor_of(wg, offsets, kind), tensor_of(wg, neighbours, kind))
    graph.set_edge_attribute("w", tensor_of(wg, 1.0 - neighbours % 2, kind))
    return graph


def rows_of(source):
    return source.gather(torch.arange(source.shape[0])).cpu()


def test_mapped_memory_is_one_sided(on_two_ranks):
    def job(wg, comm):
        for kind in ("continuous", "chunked"):
            policy = wg.create_builtin_cache_policy("all_devices", kind, "cpu", "rw", 0.5)
            x, graph = tensor_of(wg, table(), kind), star(wg, kind)
            cached = embedding_of(wg, table(), kind, "cpu", cache_policy=policy)
            if comm.get_rank() == 1:
                x.scatter(-table(), torch.arange(10))
                assert torch.equal(rows_of(cached), table())
                nodes = graph.multilayer_sample_without_replacement(torch.tensor([0]), [5, 5])[0]
                assert len(nodes[1]) == 6
            comm.barrier()
            assert torch.equal(rows_of(x), -table())
            assert torch.equal(torch.cat(x.get_all_chunked_tensor()).cpu(), -table())

    on_two_ranks(job)


def test_a_rank_may_bring_nothing(on_two_ranks):
    def job(wg, comm):
        ids = torch.tensor([0] * comm.get_rank(), dtype=torch.int64)
        x, graph = embedding_of(wg, table(), "hierarchy"), star(wg, "distributed")
        optimizer = wg.create_wholememory_optimizer(x, "sgd", {})
        if len(ids):
            x.add_gradients(ids, torch.ones(1, 3))
        optimizer.step(0.5)
        offsets, found = graph.unweighted_sample_without_replacement_one_hop(ids, 0)
        return x.gather(ids).tolist(), offsets.tolist(), sorted(found.tolist())

    assert on_two_ranks(job) == [([], [0], []), ([[-0.5, 0.5, 1.5]], [0, 40], [*range(1, 41)])]


def test_collective_memory_does_what_wholegraphs_cannot(on_two_ranks):
    def job(wg, comm):
        policy = wg.create_builtin_cache_policy("local_device", "hierarchy", "cpu", "ro", 0.5)
        x, zero = (
            embedding_of(wg, table(), "hierarchy", "cpu", cache_policy=policy),
            torch.tensor([0]),
        )
        optimizer, rows = wg.create_wholememory_optimizer(x, "sgd", {}), x.get_embedding_tensor()
        assert torch.equal(rows_of(rows.get_sub_tensor([4, 1], [9, -1])), table()[4:9, 1:])
        rows.scatter(-table(), torch.arange(10))
        assert torch.equal(rows_of(x), -table())
        x.add_gradients(torch.arange(10), table())
        optimizer.step(1.0)
        assert torch.equal(rows_of(x), -3 * table())
        nodes = star(wg, "hierarchy").multilayer_sample_without_replacement(zero, np.array([0]))[0]
        assert nodes[0].tolist() == [*range(41)]

    on_two_ranks(job)


def test_one_ranks_mistake_is_raised_on_both(on_two_ranks, tmp_path):
    table().numpy().tofile(tmp_path / "rows")

    def job(wg, comm):
        def mine(good, bad):
            return bad if comm.get_rank() else good

        x, graph = tensor_of(wg, table(), "distributed"), star(wg, "distributed")
        sample, zero = graph.unweighted_sample_without_replacement_one_hop, torch.tensor([0])
        for error, words, call in [
            (IndexError, "id 10", lambda: x.gather(zero + mine(0, 10))),
            (TypeError, "cast them", lambda: x.scatter(mine(table(1), table(1).long()), zero)),
            (IndexError, "41", lambda: sample(zero + mine(0, 41), 2)),
            (ValueError, "cannot read", lambda: x.from_filelist(tmp_path / mine("rows", "none"))),
            (ValueError, "'flat'", lambda: tensor_of(wg, table(), mine("chunked", "flat"))),
            (ValueError, "must give the same", lambda: tensor_of(wg, table(mine(4, 5)))),
            (ValueError, "no whole groups", lambda: wg.create_group_communicator(mine(2, 3))),
            (ValueError, "needs a continuous", x.get_global_tensor),
        ]:
            with pytest.raises(error, match=words):
                call()
        assert torch.equal(rows_of(x), table())

    on_two_ranks(job)


def test_round_robin_deals_blocks_to_the_ranks(on_two_ranks, tmp_path):
    table(11).numpy().tofile(tmp_path / "rows")

    def job(wg, comm):
        place = comm, "distributed", "cuda"
        x = wg.create_embedding_from_filelist(*place, tmp_path / "rows", F32, 3, round_robin_size=3)
        optimizer = wg.create_wholememory_optimizer(x, "sgd", {})
        x.add_gradients(torch.tensor([4, -1]), torch.ones(2, 3))
        optimizer.step(1.0)
        assert x.gather(torch.tensor([4, 10]))[:, 0].tolist() == [10, 30]
        with pytest.raises(IndexError):
            x.gather(torch.tensor([12]))
        return x.shape, x.get_embedding_tensor().get_local_tensor()[0][:, 0].tolist()

    assert on_two_ranks(job) == [
        ((12, 3), [0, 3, 6, 18, 21, 24]),
        ((12, 3), [9, 10, 15, 27, 30, 0]),
    ]


def test_a_written_cache_is_never_stale(on_two_ranks, tmp_path):
    def job(wg, comm):
        policy = wg.create_wholememory_cache_policy(comm, access_type="readwrite", ratio=1)
        x = embedding_of(wg, table(), "distributed", "cpu", cache_policy=policy)
        optimizer = wg.create_wholememory_optimizer(x, "sgd", {})
        for step, settle in enumerate([x.writeback_all_cache, x.drop_all_cache], 1):
            rows_of(x)
            x.add_gradients(torch.arange(10), torch.ones(10, 3))
            optimizer.step(1.0)
            settle()
            own, first = x.get_embedding_tensor().get_local_tensor(host_view=True)
            assert torch.equal(own, table()[first:][:5] - 2 * step)
        x.save(tmp_path / "x")

    on_two_ranks(job)
    saved = [np.fromfile(tmp_path / f"x_embedding_tensor_part_{n}_of_2", "f4") for n in range(2)]
    assert np.hstack(saved).tolist() == [*range(-4, 26)]


def test_adams_powers_are_a_tensor(wg):
    x = embedding_of(wg, table(3))
    optimizer = wg.create_wholememory_optimizer(x, "adam", {"beta1": 0.5, "beta2": 0.75})
    for ids in ([0, 1], [0, 0]):
        x.add_gradients(torch.tensor(ids), torch.ones(2, 3))
        optimizer.step(0.1)
    powers, wanted = x.get_optimizer_state("beta12t"), [[0.25, 0.5625], [0.5, 0.75], [1, 1]]
    assert rows_of(powers).tolist() == powers.get_local_tensor()[0].tolist() == wanted
    powers.scatter(torch.tensor(wanted[:1]), torch.tensor([2]))
    assert rows_of(powers.get_sub_tensor([1, 1], [-1, -1])).tolist() == [[0.75], [0.5625]]
    wg.destroy_wholememory_optimizer(optimizer)
    wg.create_wholememory_optimizer(x, "adagrad", {})
    assert x.get_optimizer_state_names() == ["state_sum"]


def test_adams_powers_are_read_from_parquet(wg, tmp_path):
    x = embedding_of(wg, table(2))
    wg.create_wholememory_optimizer(x, "adam", {"beta1": 0.5, "beta2": 0.75})
    columns = {"beta1": np.float32([0.25, 0.5]), "beta2": np.float32([0.5625, 0.75])}
    pq.write_table(pa.table(columns), tmp_path / "powers.parquet")
    powers = x.get_optimizer_state("beta12t")
    powers.from_filelist([tmp_path / "powers.parquet"], file_format="parquet")
    assert rows_of(powers).tolist() == [[0.25, 0.5625], [0.5, 0.75]]


def test_samples_follow_pythons_random_seed(wg):
    graph, found = star(wg), []
    for seed in (1, 1, 2):
        random.seed(seed)
        nodes = graph.multilayer_sample_without_replacement(torch.tensor([0]), [10])[0]
        found.append(nodes[0].tolist())
    assert found[0] == found[1] != found[2]


def test_an_edge_that_weighs_nothing_is_never_drawn(wg):
    _, found = star(wg).weighted_sample_without_replacement_one_hop("w", torch.tensor([0]), 40)
    assert sorted(found.tolist()) == [*range(2, 41, 2)]


def test_one_hop_may_reach_nodes_that_have_no_row(wg):
    offsets, neighbours = torch.tensor([0, 2, 3]), torch.tensor([1 << 40, 1, 7])
    tensors = [tensor_of(wg, each).wmb_tensor for each in (offsets, neighbours)]
    sample = wg.wholegraph_ops.unweighted_sample_without_replacement
    found = sample(*tensors, torch.tensor([1, 0, 1]), -1, (1 << 64) - 1, need_edge_output=True)
    assert [each.tolist() for each in found] == [[0, 1, 3, 4], [7, 1 << 40, 1, 7], [2, 0, 1, 2]]


def test_the_hosts_random_numbers(wg):
    ops = wg.wholegraph_ops
    whole = [ops.generate_random_positive_int_cpu(1, n, 10_000) for n in (0, 0, 1)]
    assert torch.equal(whole[0], whole[1])
    assert not torch.equal(whole[0], whole[2])
    logarithms = ops.generate_exponential_distribution_negative_float_cpu(1, 0, 10_000)
    for uniform in (whole[0] / (1 << 31), 2**logarithms):
        assert (uniform.sort().values - torch.linspace(0, 1, 10_000)).abs().max() < 0.02


def test_files_that_do_not_fit(wg, tmp_path):
    table(4).numpy().tofile(tmp_path / "four")
    pq.write_table(pa.table({"a": [1, 2]}), tmp_path / "whole.pq")
    place, x = (wg.get_global_communicator(), "chunked", "cpu"), tensor_of(wg, -table(6))

    def load(name, *more, **options):
        return wg.create_wholememory_tensor_from_filelist(
            *place, tmp_path / name, F32, *more, **options
        )

    for words, call in [
        ("give last_dim_size", lambda: load("four")),
        ("not whole rows", lambda: load("four", 5)),
        ("expected_shape", lambda: load("four", 3, expected_shape=[4, 2])),
        ("expected_entry_count", lambda: load("four", 0, expected_entry_count=4)),
        ("not Parquet .* check file_format", lambda: load("four", file_format="pq")),
        ("neither bare rows", lambda: load("x.npy", 3)),
        ("int64", lambda: load("whole.pq", file_format="auto", fail_on_dtype_mismatch=True)),
        ("have 4 rows.*get_sub_tensor", lambda: x.from_filelist(str(tmp_path / "four"))),
        ("have 8 rows", lambda: x.from_filelist([tmp_path / "four"] * 2)),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    with pytest.warns(UserWarning, match="converted"):
        assert rows_of(load("whole.pq", file_format="auto")).tolist() == [1.0, 2.0]
    x.get_sub_tensor([0, 0], [4, -1]).from_filelist(str(tmp_path / "four"))
    assert torch.equal(rows_of(x), torch.cat([table(4), -table(6)[4:]]))


def test_ranks_may_not_write_one_file_and_a_replaced_file_keeps_its_mode(on_two_ranks, tmp_path):
    def job(wg, comm):
        x, own = tensor_of(wg, table(4)), tmp_path / f"rank{comm.get_rank()}"
        with pytest.raises(ValueError, match="ranks 0 and 1 would both write"):
            x.local_to_file(tmp_path / "shared")
        own.touch(0o600)
        x.local_to_file(own)
        return own.stat().st_mode & 0o777, own.read_bytes()

    assert on_two_ranks(job) == [(0o600, half.numpy().tobytes()) for half in table(4).split(2)]
    assert not (tmp_path / "shared").exists()


def test_mistakes(wg):
    x, graph, zero = embedding_of(wg, table()), star(wg), torch.tensor([0])
    rows, comm = x.get_embedding_tensor(), wg.get_global_communicator()
    for error, words, call in [
        (ValueError, "no optimizer", lambda: x.apply_gradients(0.1)),
        (ValueError, "'lamb'", lambda: wg.create_wholememory_optimizer(x, "lamb", {})),
        (ValueError, "'lr'", lambda: wg.create_wholememory_optimizer(x, "sgd", {"lr": 1})),
        (KeyError, "no state 'm'", lambda: x.get_optimizer_state("m")),
        (ValueError, "1/512", lambda: wg.create_wholememory_cache_policy(comm, ratio=0)),
        (ValueError, "an end", lambda: rows.get_sub_tensor([0, 0], [11, -1])),
        (TypeError, "must be int64", lambda: graph.set_csr_graph(rows, graph.csr_col_ind)),
        (TypeError, "WholeMemoryTensor", lambda: graph.set_csr_graph(zero, zero)),
        (ValueError, "there are 41 nodes", lambda: graph.set_node_attribute("x", rows)),
        (ValueError, "already", lambda: graph.set_edge_attribute("w", graph.csr_col_ind)),
        (KeyError, "have w", lambda: graph.multilayer_sample_without_replacement(zero, [1], "v")),
        (RuntimeError, "MNNVL", wg.get_local_mnnvl_communicator),
        (ValueError, "rank 0 of 1", lambda: wg.init(1, 2, 1, 2)),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert torch.equal(rows_of(x), table())


def test_what_is_destroyed_is_freed_and_refuses(wg, ctx):
    def room():
        return regions.unstored_bytes(ctx.runtime, ctx.runtime.memory.compute_tier)

    graph, zero = star(wg), torch.tensor([0])
    x, y = tensor_of(wg, table(1 << 20, 4)), embedding_of(wg, table(1 << 20, 4))
    wg.create_wholememory_optimizer(y, "adagrad", {})
    before = room()
    wg.destroy_wholememory_tensor(x)
    wg.destroy_embedding(y)
    assert room() - before >= 3 << 24
    wg.destroy_wholememory_tensor(graph.csr_col_ind)
    for call in (x.gather, y.gather, lambda z: graph.multilayer_sample_without_replacement(z, [1])):
        with pytest.raises(ValueError, match="closed"):
            call(zero)
    comm = wg.get_global_communicator()
    wg.finalize()
    with pytest.raises(ValueError, match="destroyed"):
        comm.barrier()
    with pytest.raises(RuntimeError, match="not started"):
        wg.get_global_communicator()
    assert sm.all_gather("the job goes on") == ["the job goes on"]


def test_nvshmem_warns_and_uses_nccl(wg):
    with pytest.warns(UserWarning, match="no NVSHMEM"):
        comm = wg.get_global_communicator("nvshmem")
    assert (comm.distributed_backend, comm.get_size()) == ("nccl", 1)


def test_integers_are_narrowed_only_if_they_fit(wg):
    x, ids = tensor_of(wg, torch.zeros(2, 1, dtype=torch.int32)), torch.arange(2)
    x.scatter(torch.tensor([[1], [-2]]), ids)
    with pytest.raises(TypeError, match="int64, but the store holds int32"):
        x.scatter(torch.tensor([[3], [2**31]]), ids)
    assert rows_of(x).tolist() == [[1], [-2]]
