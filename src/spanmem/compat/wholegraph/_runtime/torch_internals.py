"""The one private name of torch in use. tests/compat/test_torch_internals.py checks it."""

from typing import Any

import torch


def default_store() -> Any:
    """Return the key-value store through which the ranks of torch's process group met."""
    return torch.distributed.distributed_c10d._get_default_store()  # noqa: SLF001
