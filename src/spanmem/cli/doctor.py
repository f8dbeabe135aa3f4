"""``spanmem doctor``"""

import platform
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from spanmem import __version__
from spanmem.cli import tpch
from spanmem.config import Settings, format_size
from spanmem.errors import DeviceUnusable, RankFailed

_COLOURS = {"ok": "green", "note": "yellow", "FAIL": "red"}


@dataclass(frozen=True)
class Diagnosis:
    verdict: str
    topic: str
    text: str


@click.command("doctor")
def command() -> None:
    """Say what this machine has, what is missing, and how to install it."""
    failed = False
    for check in (_packages, _host, _spill_folder, _gpus, _trial):
        for finding in () if failed and check is _trial else check():
            verdict = click.style(f"{finding.verdict:5}", fg=_COLOURS[finding.verdict])
            click.echo(f"{verdict}{finding.topic:13}{finding.text}")
            failed |= finding.verdict == "FAIL"
    sys.exit(int(failed))


def _versions(*names: str) -> str:
    import importlib.metadata

    found = []
    for name in names:
        for package in importlib.metadata.distributions(name=name):
            found.append(f"{name} {package.version}")
            break
    return ", ".join(found)


def _packages() -> Iterator[Diagnosis]:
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


def _host() -> Iterator[Diagnosis]:
    from spanmem.device import host

    yield Diagnosis("ok", "host", f"{host.core_count()} cores, {format_size(host.memory_bytes())}")
    switch = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if switch.exists() and "[never]" in switch.read_text():
        yield Diagnosis(
            "note", "huge pages", f"off, so memory grows slowly; write madvise to {switch}"
        )


def _spill_folder() -> Iterator[Diagnosis]:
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
        cure = "set SPANMEM_SPILL_DIR to a folder on a disk"
        yield Diagnosis(
            "note", "spill folder", f"{text}, but in memory, outside the budgets; {cure}"
        )
    else:
        yield Diagnosis("ok", "spill folder", text)


def _gpus() -> Iterator[Diagnosis]:
    from spanmem.comm.lanes import nccl_library
    from spanmem.device import discovery

    try:
        if not (driver := discovery.driver()):
            cure = f"to use a GPU, install NVIDIA's and run {discovery.install_command()}"
            yield Diagnosis("note", "driver", f"none, so spanmem runs on the CPU; {cure}")
            return
        yield Diagnosis("ok", "driver", f"{driver.version}, for CUDA {driver.cuda_major}")
        if not (cards := discovery.visible_cards()):
            yield Diagnosis("note", "GPU", "none is visible; see CUDA_VISIBLE_DEVICES")
            return
        for card in cards:
            room = f"{format_size(card.free_bytes)} of {format_size(card.total_bytes)} free"
            yield Diagnosis("ok", f"GPU {card.index}", f"{card.name}, {room}, {card.uuid}")
        discovery.choose_devices("cuda")
        found = _versions("cupy", "cupy-cuda12x", "cupy-cuda13x", "cuda-core", "cuda-bindings")
        yield Diagnosis("ok", "CUDA", found)
        if version := nccl_library.version():
            yield Diagnosis(
                "ok", "NCCL", f"{version // 10000}.{version // 100 % 100}.{version % 100}"
            )
        else:
            cure = f"pip install nvidia-nccl-cu{discovery.cuda_major()}"
            yield Diagnosis("note", "NCCL", f"missing; for GPUs on several hosts, {cure}")
    except DeviceUnusable as error:
        yield Diagnosis("FAIL", "GPU", str(error))


def _trial() -> Iterator[Diagnosis]:
    from spanmem.device.discovery import visible_cards
    from spanmem.launch.session import run

    device = Settings.resolve().device
    device = "cpu" if device == "auto" and not visible_cards() else device
    try:
        results = run(_tiny_shuffle, device=device, ranks=max(len(visible_cards()), 2))
    except RankFailed as error:
        yield Diagnosis("FAIL", "trial", f"rank {error.rank} {error.reason}")
        return
    whole = sum(rows for _, rows in results) == 1000 * len(results)
    text = f"{len(results)} {results[0][0]} ranks {'shuffled a table' if whole else 'lost rows'}"
    yield Diagnosis("ok" if whole else "FAIL", "trial", text)


def _tiny_shuffle(ctx: Any) -> tuple[str, int]:
    from spanmem.shuffle.shuffler import Shuffler

    with Shuffler(ctx.size) as shuffler:
        shuffler.insert({"key": range(1000)}, "key")
        shuffler.finish()
        return ctx.device, sum(map(len, shuffler.extract(ctx.rank)))
