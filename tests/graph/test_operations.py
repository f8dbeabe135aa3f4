import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spanmem as sm
from tests.store.arrays import host, on

IDS = st.lists(st.integers(0, 9) | st.sampled_from([1 << 40, (1 << 63) - 2]), max_size=20)


def check_appended(ctx, targets, neighbours):
    nodes, places = sm.append_unique(on(ctx, targets), on(ctx, neighbours))
    known = set(targets.tolist())
    wanted = targets.tolist() + [n for n in dict.fromkeys(neighbours.tolist()) if n not in known]
    firsts = {node: place for place, node in reversed(list(enumerate(wanted)))}
    equal = nodes.tolist() == wanted and places.tolist() == [firsts[n] for n in neighbours.tolist()]
    assert equal and nodes.dtype == targets.dtype


@settings(max_examples=40)
@given(targets=IDS, neighbours=IDS)
def test_new_neighbours_follow_the_targets_in_order(ctx, targets, neighbours):
    check_appended(ctx, np.array(targets, np.int64), np.array(neighbours, np.int64))


@pytest.mark.kernels
def test_many_neighbours(ctx):
    ids = np.random.default_rng(0).integers(0, 40_000, 100_000, np.int32)
    check_appended(ctx, ids[:3000], ids[3000:])


def test_ids_are_not_cut_to_the_targets_width(ctx):
    assert sm.append_unique(np.array([1], np.int32), [1 << 40])[0].tolist() == [1, 1 << 40]


@settings(max_examples=25)
@given(rows=st.lists(st.lists(st.integers(0, 5), max_size=3), max_size=6))
def test_each_row_gets_itself_first(ctx, rows):
    def csr(rows):
        flat = np.array([node for row in rows for node in row], np.int32)
        return np.cumsum([0, *map(len, rows)]), flat

    found = sm.add_self_loops(*(on(ctx, each) for each in csr(rows)))
    for ours, wanted in zip(found, csr([[i, *row] for i, row in enumerate(rows)]), strict=True):
        assert (ours.tolist(), ours.dtype) == (wanted.tolist(), wanted.dtype)


def test_tensors_give_tensors(ctx):
    torch = pytest.importorskip("torch")
    first, second = (torch.tensor(v, device=ctx.device).int() for v in ([0, 1, 1], [7]))
    found = *sm.add_self_loops(first, second), *sm.append_unique(first, second)
    assert [host(each).tolist() for each in found] == [[0, 2, 3], [0, 7, 1], [0, 1, 1, 7], [3]]
    assert [each.dtype for each in found] == [torch.int32] * 3 + [torch.int64]
    assert all(each.device == first.device for each in found)


def test_bad_input(ctx):
    for targets, neighbours in ([1, -3], [1]), ([1], [2, -3]):
        with pytest.raises(IndexError, match="not -3"):
            sm.append_unique(targets, neighbours)
    with pytest.raises(TypeError, match="integers"):
        sm.append_unique([1], [0.5])
    for offsets in [], [1, 2], [0, 1], [0, 3, 2]:
        with pytest.raises(ValueError, match="must rise from 0 to 2"):
            sm.add_self_loops(offsets, [5, 6])
    with pytest.raises(ValueError, match="does not fit int8"):
        sm.add_self_loops(np.zeros(200, np.int8), [])
