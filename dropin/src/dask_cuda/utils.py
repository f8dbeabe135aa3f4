"""dask-cuda's functions that describe GPUs and clusters, from `spanmem.cluster`."""

from spanmem.cluster.devices import (
    cuda_visible_devices,
    get_cpu_affinity,
    get_device_total_memory,
    get_gpu_count,
    get_gpu_uuid,
    get_n_gpus,
    nvml_device_index,
    parse_cuda_visible_device,
    parse_device_bytes,
    parse_device_memory_limit,
)
from spanmem.cluster.inspection import get_cluster_configuration, wait_workers
from spanmem.cluster.ucx import get_ucx_config

__all__ = [
    "cuda_visible_devices",
    "get_cluster_configuration",
    "get_cpu_affinity",
    "get_device_total_memory",
    "get_gpu_count",
    "get_gpu_uuid",
    "get_n_gpus",
    "get_ucx_config",
    "nvml_device_index",
    "parse_cuda_visible_device",
    "parse_device_bytes",
    "parse_device_memory_limit",
    "wait_workers",
]
