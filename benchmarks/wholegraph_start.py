"""Starts WholeGraph as one rank. It aborts on errors, so do that in a process of its own."""

import importlib.util
import os
from typing import Any


def start() -> Any:
    """Gives ``pylibwholegraph.torch``. Only NCCL listens, on free ports of the loopback."""
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
    import torch

    # libwholegraph finds NCCL and RMM only if they are loaded already. torch has loaded NCCL.
    if importlib.util.find_spec("librmm"):
        importlib.import_module("librmm").load_library()
    import pylibwholegraph.torch as wg

    torch.cuda.set_device(0)
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    wg.init(0, 1, 0, 1, "warn")
    wg.get_global_communicator()
    return wg
