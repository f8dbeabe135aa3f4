"""dask-cuda's questions about devices. A device is nvidia-smi's index, or a UUID."""

import os
from collections.abc import Iterable
from typing import Any

from spanmem.cluster.options import read_size
from spanmem.config import size_in_bytes
from spanmem.device import discovery, host
from spanmem.device.discovery import DeviceInfo, UnknownDevice


def get_gpu_count() -> int:
    """Of the machine, visible or not."""
    return len(discovery.whole_gpus())


def get_n_gpus() -> int:
    """Of the visible GPUs and MIG slices."""
    listed = _listed()
    return len(discovery.visible_cards() if listed is None else listed)


def get_gpu_uuid(device_index: int | str = 0) -> str:
    """Of the whole GPU, also for a slice of it."""
    return discovery.whole_gpus()[_card(device_index).index].uuid


def get_cpu_affinity(device_index: int | str | None = None) -> list[int]:
    """The CPUs near a GPU, of those that this process may use."""
    return sorted(host.cpus_near(_card(device_index or 0).cpus))


def get_device_total_memory(device_index: int | str = 0) -> int:
    return _card(device_index).total_bytes


def parse_cuda_visible_device(dev: int | str) -> int | str:
    name = str(dev).strip()
    if name.isdigit():
        return int(name)
    if not name.startswith(("GPU-", "MIG-")):
        raise ValueError(f"{dev!r} is not a device; give an index, 'GPU-...' or 'MIG-...'")
    return name


def cuda_visible_devices(i: int, visible: Iterable[int | str] | None = None) -> str:
    """The devices with the ``i``-th first, as that worker's ``CUDA_VISIBLE_DEVICES``."""
    if visible is None and (visible := _listed()) is None:
        visible = range(get_gpu_count())
    names = list(map(str, visible))
    return ",".join(names[i:] + names[:i])


def nvml_device_index(i: int, CUDA_VISIBLE_DEVICES: str | list[int | str]) -> int | str:
    """The ``i``-th device of a list, or of the text of one."""
    if isinstance(CUDA_VISIBLE_DEVICES, list):
        return CUDA_VISIBLE_DEVICES[i]
    if not isinstance(CUDA_VISIBLE_DEVICES, str):
        raise ValueError(f"the devices must be text or a list, not {CUDA_VISIBLE_DEVICES!r}")
    return parse_cuda_visible_device(CUDA_VISIBLE_DEVICES.split(",")[i])


def parse_device_bytes(
    device_bytes: Any, device_index: int | str = 0, alignment_size: int = 1
) -> int | None:
    """A size in bytes, rounded down. 0 and None give None."""
    if (size := read_size("device_bytes", device_bytes)) is None:
        return None
    whole = get_device_total_memory(device_index) if isinstance(size, float) else 0
    return size_in_bytes(size, whole) // alignment_size * alignment_size


def parse_device_memory_limit(
    device_memory_limit: Any, device_index: int | str = 0, alignment_size: int = 1
) -> int | None:
    """The same, where "default" is 80% of the device and "auto" all of it."""
    size = {"default": 0.8, "auto": 1.0}.get(device_memory_limit, device_memory_limit)
    return parse_device_bytes(size, device_index, alignment_size)


def _listed() -> list[int | str] | None:
    if (text := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    names = [] if discovery.hides_all(text) else text.split(",")
    return [parse_cuda_visible_device(name) for name in names if name.strip()]


def _card(device: int | str) -> DeviceInfo:
    if not (cards := discovery.visible_cards(str(device))):
        raise UnknownDevice(f"there is no GPU {device!r}; `spanmem doctor` lists them")
    return cards[0]
