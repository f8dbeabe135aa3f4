"""Names a rank's device as torch does."""

import torch

from spanmem.context import Context


def device_of(ctx: Context) -> torch.device:
    gpu = ctx.runtime.gpu
    return torch.device("cuda", gpu.ordinal) if gpu else torch.device("cpu")
