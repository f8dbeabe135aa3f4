"""The private name of torch that WholeGraph's interface uses still means what it is taken to."""

import pytest

torch = pytest.importorskip("torch")

from spanmem.compat.wholegraph._runtime.torch_internals import default_store  # noqa: E402


def test_the_default_store_is_the_process_groups():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        keys = store.num_keys()
        default_store().set("probe", "value")
        assert store.num_keys() == keys + 1, "torch has changed; update torch_internals.py"
    finally:
        torch.distributed.destroy_process_group()
