"""One rank that uses WholeGraph as cuGraph-PyG's stores do: after torch's start-up, with no init().

The arguments are its rank, the number of ranks, and whether it ends with finalize().
"""

import os
import sys

import pylibwholegraph.torch as wgth
import torch
import torch.distributed as dist

rank, size, finalizes = map(int, sys.argv[1:])
device = os.environ["SPANMEM_DEVICE"]
dist.init_process_group("gloo", rank=rank, world_size=size)

# The FeatureStore's constructor asks this to choose a memory type.
assert wgth.comm.get_global_communicator("nccl").support_type_location("continuous", "cuda")
comm = wgth.get_global_communicator()
assert (comm.get_rank(), comm.get_size()) == (rank, size)

# Each rank puts its slice. The number of rows is a tensor, and a slice may be empty.
wanted = torch.arange(12.0).view(6, 2)
own = torch.arange(0 if rank else 6, device=device)
rows = torch.tensor(6, device=device)
for memory_type in "continuous", "distributed":
    labels = wgth.create_wholememory_tensor(
        wgth.get_global_communicator(),
        memory_type,
        "cpu",
        [rows],
        torch.int64,
        strides=None,
        tensor_entry_partition=None,
    )
    features = wgth.create_embedding(
        wgth.get_global_communicator(),
        memory_type,
        "cpu",
        torch.float32,
        [6, 2],
        cache_policy=None,
        embedding_entry_partition=None,
        gather_sms=-1,
        round_robin_size=0,
    )
    labels.scatter(own.cpu() * 10, own)
    features.get_embedding_tensor().scatter(wanted[own.cpu()], own)
    comm.barrier()
    ids = torch.tensor([5, 0, rank], device=device)
    assert labels.shape == (6,) and labels.gather(ids).tolist() == [50, 0, 10 * rank]
    assert torch.equal(features.gather(ids).cpu(), wanted[ids.cpu()])

    # Its DistTensor copies a whole tensor in through each rank's own rows.
    local, start = labels.get_local_tensor(host_view=False)
    comm.barrier()
    local.copy_(torch.arange(6)[start : start + len(local)])
    labels.get_comm().barrier()
    assert labels.gather(ids).tolist() == [5, 0, rank]

if finalizes:
    wgth.init(rank, size, rank, size)
    assert wgth.get_global_communicator() is comm
    assert wgth.get_local_node_communicator().get_size() == size
    wgth.finalize()
else:
    dist.destroy_process_group()
print("done")
