"""Users' pickles and ``torch.save`` files name these classes by their modules."""

import io
import pickle

import pytest

import spanmem as sm


def find_class(module, name):
    return pickle.Unpickler(io.BytesIO()).find_class(module, name)


def test_a_cache_among_saved_hyperparameters_opens():
    assert find_class("spanmem.store.cache.policy", "Cache") is sm.Cache


def test_a_models_detached_parameters_open():
    torch = pytest.importorskip("torch")
    assert issubclass(find_class("spanmem.torch._no_values", "NoValues"), torch.Tensor)
