"""Finds the GPUs that this process may use, through NVML so that no CUDA context is made."""

import functools
import glob
import importlib.util
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import pynvml

from spanmem.errors import DeviceUnusable

OLDEST_CAPABILITY = (8, 0)


class UnknownDevice(DeviceUnusable, ValueError):
    """A list of devices names one that is not here."""


@dataclass(frozen=True)
class DeviceInfo:
    """A GPU, or a MIG slice of one. ``uuid`` names it in ``CUDA_VISIBLE_DEVICES``."""

    index: int
    uuid: str
    name: str
    total_bytes: int
    free_bytes: int
    capability: tuple[int, int]
    cpus: frozenset[int]
    """The CPUs near it; empty where that is unknown."""


@dataclass(frozen=True)
class DriverInfo:
    """The NVIDIA driver's version, and the newest major version of CUDA that it runs."""

    version: str
    cuda_major: int


@contextmanager
def nvml_started() -> Iterator[bool]:
    """Start NVML for a block, and yield whether there is a driver.

    Starting and stopping take tens of milliseconds, except inside another such block.
    """
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded) as error:
        if _has_device_files() and not _all_hidden():
            raise _broken_driver(error) from None
        yield False
        return
    except pynvml.NVMLError as error:
        raise _broken_driver(error) from None
    try:
        yield True
    except pynvml.NVMLError as error:
        raise _broken_driver(error) from None
    finally:
        pynvml.nvmlShutdown()


def _has_device_files() -> bool:
    return bool(glob.glob("/dev/nvidia[0-9]*"))


def _all_hidden() -> bool:
    return hides_all(os.environ.get("CUDA_VISIBLE_DEVICES"))


def hides_all(devices: str | None) -> bool:
    """Return whether a value of ``CUDA_VISIBLE_DEVICES`` hides every GPU."""
    return devices is not None and devices.strip() in ("", "-1", "NoDevFiles")


def _broken_driver(error: Exception) -> DeviceUnusable:
    return DeviceUnusable(
        f"the NVIDIA driver does not answer ({error}); reinstall it or reboot until nvidia-smi "
        "works, or choose device='cpu'"
    )


def driver() -> DriverInfo | None:
    """Return the installed driver, or None if there is none."""
    with nvml_started() as present:
        if not present:
            return None
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()
        return DriverInfo(pynvml.nvmlSystemGetDriverVersion(), cuda // 1000)


def cuda_major() -> int:
    """Return the newest CUDA that spanmem has an extra for and that the driver runs."""
    found = driver()
    return 12 if found and found.cuda_major < 13 else 13


def whole_gpus() -> list[DeviceInfo]:
    """Return every GPU of the machine, visible or not, and without its memory sizes."""
    return [gpu for gpu, _ in _describe_all()]


def visible_devices(devices: str | None = None) -> list[DeviceInfo]:
    """Return the GPUs in ``devices``, or else in ``CUDA_VISIBLE_DEVICES``.

    A GPU in MIG mode gives its slices. Indices are nvidia-smi's, that is, in PCI order.
    """
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES") if devices is None else devices
    if hides_all(wanted):
        return []
    gpus = _describe_all()
    if wanted is None or not (gpus or devices):
        return [info for _, usable in gpus for info in usable]
    selected = []
    for name in wanted.split(","):
        selected += _select(name.strip(), gpus) if name else []
    return selected


def _describe_all() -> list[tuple[DeviceInfo, list[DeviceInfo]]]:
    with nvml_started() as present:
        return [_describe(index) for index in range(pynvml.nvmlDeviceGetCount() if present else 0)]


def _select(name: str, gpus: list[tuple[DeviceInfo, list[DeviceInfo]]]) -> list[DeviceInfo]:
    """Return the usable devices that one entry of ``CUDA_VISIBLE_DEVICES`` names."""
    matches = []
    for gpu, usable in gpus:
        if name == str(gpu.index) or (name.startswith("GPU-") and gpu.uuid.startswith(name)):
            matches.append(usable)
        elif name.startswith("MIG-"):
            matches += [[info] for info in usable if info.uuid.startswith(name)]
    if name and len(matches) != 1:
        known = ", ".join(f"{info.index} ({info.uuid})" for _, usable in gpus for info in usable)
        raise UnknownDevice(
            f"CUDA_VISIBLE_DEVICES names {name!r}, which is not one GPU here; there are "
            + (known or "none, so leave it out")
        )
    return matches[0] if matches else []


def _describe(index: int) -> tuple[DeviceInfo, list[DeviceInfo]]:
    """Return a GPU, and what can be used of it: itself, or its MIG slices."""
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    gpu = DeviceInfo(
        index=index,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        name=pynvml.nvmlDeviceGetName(handle),
        total_bytes=0,
        free_bytes=0,
        capability=(major, minor),
        cpus=_near_cpus(handle),
    )
    usable = []
    for part in _usable_parts(handle):
        memory = pynvml.nvmlDeviceGetMemoryInfo(part)
        uuid = pynvml.nvmlDeviceGetUUID(part)
        usable.append(replace(gpu, uuid=uuid, total_bytes=memory.total, free_bytes=memory.free))
    return gpu, usable


def _usable_parts(handle: Any) -> list[Any]:
    try:
        sliced = pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    except pynvml.NVMLError_NotSupported:
        sliced = False
    if not sliced:
        return [handle]
    slices = []
    for position in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        try:
            slices.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, position))
        except pynvml.NVMLError_NotFound:
            continue
    return slices


def _near_cpus(handle: Any) -> frozenset[int]:
    try:
        words = pynvml.nvmlDeviceGetCpuAffinity(handle, -(-(os.cpu_count() or 1) // 64))
    except pynvml.NVMLError:
        return frozenset()
    return frozenset(cpu for cpu in range(64 * len(words)) if words[cpu // 64] >> cpu % 64 & 1)


def missing_gpu_packages() -> list[str]:
    """Return the modules that a GPU needs and that are not installed."""
    missing = []
    for module in ("cupy", "cuda.core", "cuda.bindings"):
        try:
            found = importlib.util.find_spec(module) is not None
        except ModuleNotFoundError:
            found = False
        if not found:
            missing.append(module)
    return missing


def install_command() -> str:
    """Return the command that adds GPU support for this machine's driver, as the extra does."""
    cuda = cuda_major()
    toolkit = ">=12.2,<13" if cuda == 12 else f"=={cuda}.*"
    return (
        f"pip install 'cupy-cuda{cuda}x>=14' 'cuda-core[cu{cuda}]>=1.2' "
        f"'cuda-toolkit[cudart,nvrtc]{toolkit}' 'nccl4py>=0.7,<0.8' 'numpy>=2.1.2' "
        f"'nvidia-libnvcomp-cu{cuda}>=5,<7'"
    )


def choose_devices(device: str, devices: str | None = None) -> list[DeviceInfo]:
    """Return the GPUs that the ``device`` setting stands for. An empty list means the CPU."""
    if device == "cpu":
        return []
    found = visible_devices(devices)
    if not found:
        if device == "cuda":
            raise DeviceUnusable(
                "no GPU is visible; check the NVIDIA driver and CUDA_VISIBLE_DEVICES "
                "(`spanmem doctor` does), or choose device='cpu'"
            )
        _announce_cpu()
    elif missing := missing_gpu_packages():
        raise DeviceUnusable(
            f"there is a GPU ({found[0].name}) but no {' or '.join(missing)}; "
            f"run {install_command()}, or choose device='cpu'"
        )
    for info in found:
        if info.capability < OLDEST_CAPABILITY:
            raise DeviceUnusable(
                f"GPU {info.index} ({info.name}) is older than compute capability 8.0; "
                "leave it out of CUDA_VISIBLE_DEVICES, or choose device='cpu'"
            )
    return found


@functools.cache
def _announce_cpu() -> None:
    logging.getLogger("spanmem").warning("spanmem: no GPU is visible, so this runs on the CPU")
