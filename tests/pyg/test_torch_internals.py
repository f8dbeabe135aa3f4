"""The private names of torch and PyG that spanmem uses still mean what it takes them to mean."""

from types import SimpleNamespace

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GraphSAGE

from spanmem.pyg import _torch_internals as internals

ADVICE = "torch or PyG has changed a private name; update spanmem/pyg/_torch_internals.py"


def test_a_write_in_place_is_counted():
    values = torch.zeros(3)
    before = internals.in_place_writes(values)
    values[1] = 1
    assert internals.in_place_writes(values) > before, ADVICE


def test_a_compiled_module_gives_its_original():
    module = torch.nn.Linear(2, 2)
    assert internals.uncompiled(torch.compile(module, backend="eager")) is module, ADVICE
    assert internals.uncompiled(module) is None


def test_batch_norms_have_one_base():
    for norm in torch.nn.BatchNorm1d, torch.nn.SyncBatchNorm:
        assert issubclass(norm, internals.BatchNormBase), ADVICE


def test_inference_is_found_among_the_callers_with_its_device():
    class Iterated(Exception):
        pass

    class Spy(NeighborLoader):
        """Has just what ``inference`` reads before it iterates."""

        def __init__(self):
            self.data = Data(x=torch.zeros(3, 2))
            self.dataset = range(3)
            self.node_sampler = SimpleNamespace(num_neighbors=[-1])

        def __iter__(self):
            raise Iterated(internals.device_of_calling_inference())

    with pytest.raises(Iterated) as raised:
        GraphSAGE(2, 2, 1).eval().inference(Spy(), embedding_device="meta")
    assert raised.value.args == ("meta",), ADVICE
    assert internals.device_of_calling_inference() is None
