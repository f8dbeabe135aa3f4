"""What each extra is for. ``python trials.py NAME`` runs one, with only that extra installed."""

import importlib.util
import sys
from pathlib import Path

import numpy as np

import spanmem as sm


def bare():
    """Every top-level name loads, and the packages that need an extra name what they lack."""
    assert Path(sm.__file__).is_relative_to(sys.prefix)
    assert not any(map(importlib.util.find_spec, ["pandas", "torch", "cupy", "pytest"]))
    assert all(getattr(sm, name) for name in sm.__all__) and sm.streaming.Network
    for package, lack in {"dask": "pandas", "ray": "Ray", "torch": "torch", "pyg": "torch"}.items():
        try:
            importlib.import_module(f"spanmem.{package}")
        except ImportError as error:
            assert lack in str(error), error
        else:
            raise AssertionError(f"spanmem.{package} loaded without {lack}")


def stores():
    with sm.DistTensor((4, 2), "bfloat16") as x:
        x.scatter([1], np.array([[1.5, 2]]).astype(x.dtype))
        x.save("tensor")
    assert sm.DistTensor.load("tensor").gather([1, 0]).tolist() == [[1.5, 2], [0, 0]]
    assert sm.Graph.from_edges([1, 2], [0, 1]).sample([0], [2, 2]).nodes.tolist() == [0, 1, 2]
    _work_on(sm.LocalCUDACluster)


def _work_on(cluster_class):
    from distributed import Client

    with cluster_class(n_workers=1, dashboard_address=None) as cluster, Client(cluster) as client:
        assert client.submit(np.arange, 3).result().tolist() == [0, 1, 2]


def kernels(major):
    import cupy
    from cuda.bindings import nvrtc

    from spanmem.device import discovery
    from spanmem.device.kernels import cuda_compiler
    from spanmem.table.kernels.partition.cuda import KERNELS as PARTITION
    from spanmem.table.kernels.partition.cuda import WIDE

    assert cupy.ndarray and not discovery.missing_gpu_packages()
    assert nvrtc.nvrtcVersion()[1] == int(major)
    sources = [(path, ()) for path in Path(sm.__file__).parent.rglob("*.cu")]
    for source, defines in [*sources, (PARTITION.source, WIDE)]:
        assert cuda_compiler.build(source, "sm_90", defines, "kernels").startswith(b"\x7fELF")


def nccl():
    from spanmem.comm.lanes import nccl_library

    assert nccl_library.version() >= 22800
    loaded = [line for line in Path("/proc/self/maps").read_text().split() if "libnccl" in line]
    assert loaded and all(Path(path).is_relative_to(sys.prefix) for path in loaded)


def mpi():
    with sm.init() as ctx:
        assert (sm.all_gather(ctx.rank), ctx.stats().transport) == ([0, 1], "mpi")


def polars():
    import polars as pl

    with sm.polars.Engine(device="cpu", fallback=False) as engine:
        total = pl.LazyFrame({"a": [1, 2, 3]}).filter(pl.col("a") > 1).sum()
        assert total.collect(engine=engine).item() == 5


def ray():
    import ray

    ray.init("auto")
    assert sm.ray.run(lambda ctx: sm.all_reduce(ctx.rank), ranks=2, device="cpu") == [1, 1]


def torch():
    import torch

    users = sm.torch.Embedding(10, 2, init=0.0)
    optimizer = sm.torch.SGD(users, lr=0.5)
    users(torch.tensor([3, 3])).sum().backward()
    optimizer.step()
    assert users(torch.tensor([3, 4])).tolist() == [[-1, -1], [0, 0]]


def pyg():
    import torch
    from torch_geometric.data import Data

    data = Data(x=torch.tensor([[5.0], [6], [7]]), edge_index=torch.tensor([[1, 2], [0, 1]]))
    (batch,) = sm.pyg.NeighborLoader(data, [2], torch.tensor([1]))
    assert batch.x.tolist() == [[6], [7]]


def dask_cuda():
    from dask_cuda import LocalCUDACluster

    _work_on(LocalCUDACluster)


def pylibwholegraph():
    import pylibwholegraph.torch as wgth
    import torch

    comm, _ = wgth.init_torch_env_and_create_wm_comm(0, 1, 0, 1)
    x = wgth.create_wholememory_tensor(comm, "chunked", "cpu", [4, 2], torch.float32, None)
    x.scatter(torch.ones(1, 2), torch.tensor([2]))
    assert x.gather(torch.tensor([2, 0])).tolist() == [[1, 1], [0, 0]]
    wgth.finalize()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    sys.stdout.write(f"{sys.argv[1]} works\n")  # in one piece, beside other ranks
