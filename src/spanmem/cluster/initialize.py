"""`initialize`, which prepares a client or a scheduler to exchange data with GPU workers."""

from spanmem.cluster.ucx import UcxTransports
from spanmem.cluster.worker import serialisers
from spanmem.config import Settings
from spanmem.device.discovery import choose_devices, visible_devices
from spanmem.device.gpu import Gpu


def initialize(
    create_cuda_context: bool = True,
    enable_tcp_over_ucx: bool | None = None,
    enable_infiniband: bool | None = None,
    enable_nvlink: bool | None = None,
    enable_rdmacm: bool | None = None,
) -> None:
    """Call this in a client, before it connects to workers that another process started.

    It sets the UCX transports, which must be the workers', teaches Dask to ``scatter`` CUDA
    tensors and tables, and makes a CUDA context on the first visible GPU if there is one.
    """
    transports = UcxTransports(enable_tcp_over_ucx, enable_infiniband, enable_nvlink, enable_rdmacm)
    transports.protocol(None)  # raises if UCX is asked for and missing
    settings = Settings.resolve()
    on_a_gpu = settings.device != "cpu" and bool(visible_devices())
    transports.apply(on_a_gpu)
    serialisers.register()
    if create_cuda_context and on_a_gpu:
        Gpu(choose_devices(settings.device)[0], settings.cache_dir)
