"""Seeds and links of which each rank gives its own share."""

import itertools

import pytest
import torch

from spanmem.pyg import LinkNeighborLoader, NeighborLoader
from spanmem.pyg._loaders.schedules import ShardedSchedule
from tests.pyg.graphs import BUYS, checked, plain, shop, stores


def test_every_share_is_taken_once_in_equal_steps_and_a_batch_is_empty_only_if_it_must_be():
    for counts, size in itertools.product(itertools.product(range(9), repeat=2), (1, 2, 5)):
        for rank, count in enumerate(counts):
            order, parts = ShardedSchedule(counts, size, True, False, rank, True).plan_epoch(7)
            batches = [order[part].tolist() for part in parts]
            assert len(batches) == len(range(0, max(counts), size))
            assert sorted(itertools.chain(*batches)) == list(range(count))
            assert all(len(batch) <= size for batch in batches)
            assert sum(map(bool, batches)) == min(count, len(batches))


def test_by_default_shares_are_refused_exactly_when_a_batch_would_be_empty():
    for counts, size in itertools.product(itertools.product(range(9), repeat=2), (1, 2, 5)):
        rank = counts.index(min(counts))
        order, parts = ShardedSchedule(counts, size, False, False, rank, True).plan_epoch(0)
        if all(len(order[part]) for part in parts):
            assert len(ShardedSchedule(counts, size, False, False, rank)) == len(parts)
        else:
            with pytest.raises(ValueError, match="would be empty"):
                ShardedSchedule(counts, size, False, False, 1 - rank)


@pytest.mark.parametrize("layout", ["auto", "distributed"])
def test_each_rank_gets_its_own_seeds_however_few(pair, layout):
    def job(ctx):
        data, found = plain(), []
        data.time = torch.arange(32)
        given = stores(ctx, data, layout)
        for shares, options in [
            ((range(10), range(20, 24)), {}),
            (([], [7, 8, 9, 10, 11]), {"time_attr": "time"}),
            (([], [7]), {"time_attr": "time", "input_time": [[], [9]][ctx.rank]}),
            ((range(8), range(20, 27)), {"drop_last": True}),
            (([], []), {"shuffle": True}),
        ]:
            own = list(shares[ctx.rank])
            options |= {"replicated": False, "allow_empty_batches": len(shares[0]) == 0}
            loader = NeighborLoader(given, [3, 2], own, batch_size=4, **options)
            batches = [checked(batch, data) for batch in loader]
            seeds = [batch.n_id[: batch.batch_size].tolist() for batch in batches]
            assert seeds == [[own[place] for place in batch.input_id] for batch in batches]
            assert len(loader) == len(batches)
            found.append(seeds)
        return found

    assert pair.run(job) == [
        [[[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]], [[], []], [[]], [[0, 1, 2, 3]], []],
        [[[20, 21], [22], [23]], [[7, 8, 9, 10], [11]], [[7]], [[20, 21, 22, 23]], []],
    ]


def test_each_rank_gets_its_own_links_and_labels_rise_on_all_ranks_or_none(pair):
    def job(ctx):
        data = shop()
        given, links = stores(ctx, data, "distributed"), data[BUYS].edge_index
        own, labels = links[:, :4].tensor_split([3], 1)[ctx.rank], [[0, 1, 1], [1]][ctx.rank]
        options = {"replicated": False, "allow_empty_batches": True, "batch_size": 2}
        found = []
        for batch in LinkNeighborLoader(
            given, [2], (BUYS, own), labels, neg_sampling="binary", **options
        ):
            batch = checked(batch, data)
            places = batch[BUYS].input_id
            sources, targets = batch[BUYS].edge_label_index[:, : len(places)]
            ends = torch.stack([batch["user"].n_id[sources], batch["item"].n_id[targets]])
            assert torch.equal(ends, own[:, places])
            found.append(batch[BUYS].edge_label.tolist())
        own = links[:, : 2 * ctx.rank]
        triplets = {"neg_sampling": ("triplet", 3), "disjoint": True}
        (batch,) = LinkNeighborLoader(given, [2], (BUYS, own), **triplets, **options)
        return found, tuple(checked(batch, data)["item"].dst_neg_index.shape)

    assert pair.run(job) == [([[1, 2, 0, 0], [2, 0]], (0, 3)), ([[2, 0], []], (2, 3))]


def test_shares_that_could_be_misread_are_refused_on_all_ranks(pair):
    def job(ctx):
        data, own = plain(), list(range(1 + 20 * ctx.rank))
        for options, words in [
            ({}, "pass replicated=False"),
            ({"replicated": bool(ctx.rank)}, "rank 1 has .*replicated=True"),
            ({"replicated": False, "drop_last": True}, "from 1 to 21 inputs"),
            ({"replicated": False}, "rank 0 has 1 inputs.* 6 steps.*allow_empty_batches=True"),
        ]:
            with pytest.raises(ValueError, match=words):
                NeighborLoader(data, [2], own, batch_size=4, **options)
        with pytest.raises(ValueError, match="rank 0 has 0 inputs"):
            LinkNeighborLoader(data, [2], data.edge_index[:, : ctx.rank], replicated=False)
        with pytest.raises(ValueError, match="only one of them gives labels"):
            LinkNeighborLoader(data, [2], [[0], [1]], [None, [1]][ctx.rank], replicated=False)

    pair.run(job)
