"""The functions of ``dask_cuda.utils`` that describe GPUs.

A device is named by its index in nvidia-smi, or by its UUID.
"""

import os
from collections.abc import Iterable
from typing import Any

from spanmem.cluster.options import read_size
from spanmem.config import size_in_bytes
from spanmem.device import discovery, host
from spanmem.device.discovery import DeviceInfo, UnknownDevice


def get_gpu_count() -> int:
    """Return how many GPUs the machine has, visible or not."""
    return len(discovery.whole_gpus())


def get_n_gpus() -> int:
    """Return how many GPUs and MIG slices are visible."""
    listed = _listed_devices()
    return len(discovery.visible_devices() if listed is None else listed)


def get_gpu_uuid(device_index: int | str = 0) -> str:
    """Return the UUID of a GPU. For a MIG slice, that is the whole GPU's."""
    return discovery.whole_gpus()[_find_device(device_index).index].uuid


def get_cpu_affinity(device_index: int | str | None = None) -> list[int]:
    """Return the CPUs near a GPU, of those that this process may use."""
    return sorted(host.cpus_near(_find_device(device_index or 0).cpus))


def get_device_total_memory(device_index: int | str = 0) -> int:
    """Return the bytes of memory that a GPU or a MIG slice has."""
    return _find_device(device_index).total_bytes


def parse_cuda_visible_device(dev: int | str) -> int | str:
    """Return an item of ``CUDA_VISIBLE_DEVICES`` as an index or a UUID."""
    name = str(dev).strip()
    if name.isdigit():
        return int(name)
    if not name.startswith(("GPU-", "MIG-")):
        raise ValueError(f"{dev!r} is not a device; give an index, 'GPU-...' or 'MIG-...'")
    return name


def cuda_visible_devices(i: int, visible: Iterable[int | str] | None = None) -> str:
    """Return the devices with the ``i``-th first, as that worker's ``CUDA_VISIBLE_DEVICES``."""
    if visible is None:
        visible = _listed_devices()
    if visible is None:
        visible = range(get_gpu_count())
    names = list(map(str, visible))
    return ",".join(names[i:] + names[:i])


def nvml_device_index(i: int, CUDA_VISIBLE_DEVICES: str | list[int | str]) -> int | str:
    """Return the ``i``-th device of a list, or of a comma-separated text."""
    if isinstance(CUDA_VISIBLE_DEVICES, list):
        return CUDA_VISIBLE_DEVICES[i]
    if not isinstance(CUDA_VISIBLE_DEVICES, str):
        raise ValueError(f"the devices must be text or a list, not {CUDA_VISIBLE_DEVICES!r}")
    return parse_cuda_visible_device(CUDA_VISIBLE_DEVICES.split(",")[i])


def parse_device_bytes(
    device_bytes: Any, device_index: int | str = 0, alignment_size: int = 1
) -> int | None:
    """Return a size in bytes, rounded down to the alignment. 0 and None give None."""
    size = read_size("device_bytes", device_bytes)
    if size is None:
        return None
    whole = get_device_total_memory(device_index) if isinstance(size, float) else 0
    return size_in_bytes(size, whole) // alignment_size * alignment_size


def parse_device_memory_limit(
    device_memory_limit: Any, device_index: int | str = 0, alignment_size: int = 1
) -> int | None:
    """Parse as `parse_device_bytes` does, with "default" for 80% and "auto" for the whole GPU."""
    size = {"default": 0.8, "auto": 1.0}.get(device_memory_limit, device_memory_limit)
    return parse_device_bytes(size, device_index, alignment_size)


def _listed_devices() -> list[int | str] | None:
    """Return the items of ``CUDA_VISIBLE_DEVICES``, or None if it is not set."""
    text = os.environ.get("CUDA_VISIBLE_DEVICES")
    if text is None:
        return None
    names = [] if discovery.hides_all(text) else text.split(",")
    return [parse_cuda_visible_device(name) for name in names if name.strip()]


def _find_device(device: int | str) -> DeviceInfo:
    matches = discovery.visible_devices(str(device))
    if not matches:
        raise UnknownDevice(f"there is no GPU {device!r}; `spanmem doctor` lists them")
    return matches[0]
