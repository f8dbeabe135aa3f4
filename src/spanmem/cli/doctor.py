"""``spanmem doctor`` checks this machine, and runs a tiny job on it."""

import platform
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from spanmem import __version__
from spanmem.cli import tpch
from spanmem.config import Settings, format_size
from spanmem.errors import DeviceUnusable, RankFailed

_COLOURS = {"ok": "green", "note": "yellow", "FAIL": "red"}
_TRIAL_ROWS = 1000  # for each rank


@dataclass(frozen=True)
class Diagnosis:
    """One line of the output. ``verdict`` is "ok", "note" or "FAIL"."""

    verdict: str
    topic: str
    text: str


@click.command("doctor")
def command() -> None:
    """Say what this machine has, what is missing, and how to install it."""
    failed = False
    for check in (_check_packages, _check_host, _check_spill_folder, _check_gpus):
        failed |= _print_diagnoses(check())
    if not failed:
        failed = _print_diagnoses(_run_trial())
    sys.exit(int(failed))


def _print_diagnoses(diagnoses: Iterable[Diagnosis]) -> bool:
    """Print each as it comes, and return whether any is a failure."""
    failed = False
    for diagnosis in diagnoses:
        verdict = click.style(f"{diagnosis.verdict:5}", fg=_COLOURS[diagnosis.verdict])
        click.echo(f"{verdict}{diagnosis.topic:13}{diagnosis.text}")
        failed |= diagnosis.verdict == "FAIL"
    return failed


def _versions(*names: str) -> str:
    """Return the names and versions of those distributions that are installed."""
    import importlib.metadata

    found = []
    for name in names:
        with suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{name} {importlib.metadata.version(name)}")
    return ", ".join(found)


def _check_packages() -> Iterator[Diagnosis]:
    core = _versions("pyarrow", "numpy", "numba", "distributed")
    yield Diagnosis("ok", "spanmem", f"{__version__} on Python {platform.python_version()}; {core}")
    if torch := _versions("torch"):
        yield Diagnosis("ok", "torch", torch)
    else:
        yield Diagnosis("note", "torch", "missing; for tensors, pip install torch")
    if engines := _versions("mpi4py", "ray", "distributed-ucxx-cu12", "distributed-ucxx-cu13"):
        yield Diagnosis("ok", "engines", engines)
    if not tpch.generator():
        yield Diagnosis("note", "tpchgen-cli", "missing; for the demo, pip install tpchgen-cli")


def _check_host() -> Iterator[Diagnosis]:
    from spanmem.device import host

    yield Diagnosis("ok", "host", f"{host.core_count()} cores, {format_size(host.memory_bytes())}")
    switch = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if switch.exists() and "[never]" in switch.read_text():
        yield Diagnosis(
            "note", "huge pages", f"off, so memory grows slowly; write madvise to {switch}"
        )


def _check_spill_folder() -> Iterator[Diagnosis]:
    from spanmem.memory.pools.spill_folder import SpillFolder, check_spill_dir, is_in_memory

    given = Settings.resolve().spill_dir
    try:
        check_spill_dir(given)
    except ValueError as error:
        yield Diagnosis("FAIL", "spill folder", str(error))
        return
    folder = SpillFolder.choose(given)
    if folder.refusal:
        yield Diagnosis(
            "note", "spill folder", f"none, so a job that spills fails: {folder.refusal}"
        )
        return
    text = f"{folder}, {format_size(shutil.disk_usage(folder.path).free)} free"
    if is_in_memory(folder.path):
        remedy = "set SPANMEM_SPILL_DIR to a folder on a disk"
        yield Diagnosis(
            "note", "spill folder", f"{text}, but in memory, outside the budgets; {remedy}"
        )
    else:
        yield Diagnosis("ok", "spill folder", text)


def _check_gpus() -> Iterator[Diagnosis]:
    from spanmem.comm.lanes import nccl_library
    from spanmem.device import discovery

    try:
        driver = discovery.driver()
        if not driver:
            remedy = f"to use a GPU, install NVIDIA's and run {discovery.install_command()}"
            yield Diagnosis("note", "driver", f"none, so spanmem runs on the CPU; {remedy}")
            return
        yield Diagnosis("ok", "driver", f"{driver.version}, for CUDA {driver.cuda_major}")
        devices = discovery.visible_devices()
        if not devices:
            yield Diagnosis("note", "GPU", "none is visible; see CUDA_VISIBLE_DEVICES")
            return
        for device in devices:
            free = f"{format_size(device.free_bytes)} of {format_size(device.total_bytes)} free"
            yield Diagnosis("ok", f"GPU {device.index}", f"{device.name}, {free}, {device.uuid}")
        discovery.choose_devices("cuda")  # raises if a package that the GPU needs is missing
        found = _versions("cupy", "cupy-cuda12x", "cupy-cuda13x", "cuda-core", "cuda-bindings")
        yield Diagnosis("ok", "CUDA", found)
        if version := nccl_library.version():
            yield Diagnosis(
                "ok", "NCCL", f"{version // 10000}.{version // 100 % 100}.{version % 100}"
            )
        else:
            remedy = f"pip install nvidia-nccl-cu{discovery.cuda_major()} 'nccl4py<0.8'"
            yield Diagnosis("note", "NCCL", f"missing; for GPUs on several hosts, {remedy}")
    except DeviceUnusable as error:
        yield Diagnosis("FAIL", "GPU", str(error))


def _run_trial() -> Iterator[Diagnosis]:
    from spanmem.device.discovery import visible_devices
    from spanmem.launch.session import run

    device = Settings.resolve().device
    if device == "auto" and not visible_devices():
        device = "cpu"  # without the notice that there is no GPU
    try:
        results = run(_tiny_shuffle, device=device, ranks=max(len(visible_devices()), 2))
    except RankFailed as error:
        yield Diagnosis("FAIL", "trial", f"rank {error.rank} {error.reason}")
        return
    device_used = results[0][0]
    ranks = f"{len(results)} {device_used} ranks"
    if sum(rows for _, rows in results) == _TRIAL_ROWS * len(results):
        yield Diagnosis("ok", "trial", f"{ranks} shuffled a table")
    else:
        yield Diagnosis("FAIL", "trial", f"{ranks} lost rows")


def _tiny_shuffle(ctx: Any) -> tuple[str, int]:
    """Shuffle a few rows, and return this rank's device and how many rows it got."""
    from spanmem.shuffle.shuffler import Shuffler

    with Shuffler(ctx.size) as shuffler:
        shuffler.insert({"key": range(_TRIAL_ROWS)}, "key")
        shuffler.finish()
        return ctx.device, sum(map(len, shuffler.extract(ctx.rank)))
