"""A small model, built once on a spanmem embedding and once on torch's."""

import contextlib
import os
import uuid

import torch

import spanmem as sm

ROWS, WIDTH = 30, 4


class Model(torch.nn.Module):
    def __init__(self, embedding):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.linear = embedding, torch.nn.Linear(WIDTH, 1)

    def forward(self, ids):
        return (self.linear(self.embedding(ids).float()) - 1).square().mean()


def make_embedding(kind, seed=1, **options):
    """``kind`` is "keyed", or the layout of a tensor."""
    if kind == "keyed":
        return sm.torch.Embedding.from_store(sm.KVStore(WIDTH, "float32"), seed=seed, **options)
    return sm.torch.Embedding(ROWS, WIDTH, layout=kind, seed=seed, **options)


def rows_of(embedding):
    """Give all rows, on the host. A key that was not there is inserted."""
    return embedding(torch.arange(ROWS, device=embedding.weight.device)).detach().cpu()


def model_pair(ctx, embedding):
    """Give a model on this embedding, and an equal one on torch's."""
    dense = torch.nn.Embedding.from_pretrained(
        rows_of(embedding), freeze=False, padding_idx=embedding.padding_idx
    )
    return Model(embedding).to(ctx.device), Model(dense).to(ctx.device)


def batch(ctx, step):
    """Give ids that repeat, within a rank and between ranks, as a row for each rank."""
    ids = torch.randint(ROWS - 2, (24,), generator=torch.manual_seed(step))
    return ids.reshape(ctx.size, -1).to(ctx.device)


def assert_alike(ours, theirs):
    torch.testing.assert_close(rows_of(ours.embedding), rows_of(theirs.embedding), equal_nan=False)
    torch.testing.assert_close(ours.linear.weight, theirs.linear.weight)


@contextlib.contextmanager
def process_group(ctx, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    meeting = f"file://{folder}/{sm.broadcast(uuid.uuid4().hex)}"
    torch.distributed.init_process_group("gloo", meeting, rank=ctx.rank, world_size=ctx.size)
    # Freeing a gloo group just after its last call can deadlock on the GIL, so that is put off.
    # It stays out of ctx.state, which a later test clears in a fork, where freeing it crashes.
    ctx.last_process_group = torch.distributed.group.WORLD
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()
