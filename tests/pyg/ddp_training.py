"""Training under DDP from distributed stores. As a program, it is a rank of a job across hosts."""

import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.nn import GraphSAGE

import spanmem as sm
from spanmem.pyg import NeighborLoader
from tests.pyg.graphs import checked, plain, stores


def train(ctx, **meeting):
    dist.init_process_group("nccl" if ctx.device == "cuda" else "gloo", **meeting)
    data = plain(1000, 8000)
    given = stores(ctx, data, "distributed")
    model = DistributedDataParallel(GraphSAGE(4, 256, 2, 3).to(ctx.device))
    optimizer, kept = torch.optim.Adam(model.parameters()), []
    with NeighborLoader(given, [5, 5], batch_size=25, shuffle=True) as loader:
        for _ in range(2):
            for batch in loader:
                scores = model(batch.x, batch.edge_index)
                torch.nn.functional.cross_entropy(scores, batch.y).backward()
                optimizer.step()
                optimizer.zero_grad()
                kept.append(batch)
                if len(kept) % 7 == 0:
                    sm.barrier()
    assert len([checked(batch, data) for batch in kept]) == 40
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    assert torch.equal(*sm.all_gather(weights))
    dist.destroy_process_group()


if __name__ == "__main__":
    with sm.init(device=sys.argv[1], device_memory="256MiB", host_memory="256MiB") as ctx:
        train(ctx)
        assert ctx.stats().sent_bytes_by_lane["nccl" if ctx.device == "cuda" else "tcp"]
