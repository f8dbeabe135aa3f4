"""Compiles the GPU kernels that queries use in the background, so that the first waits less."""

import functools
from pathlib import Path

from spanmem.context import Context
from spanmem.device.discovery import DeviceInfo
from spanmem.device.kernels.background import BackgroundCompiler
from spanmem.device.kernels.cuda_compiler import architecture

_PACKAGE = Path(__file__).parents[1]
# These are in about the order in which a query needs them.
_SOURCE_PATTERNS = (
    "io/parquet/decoder/kernels/*.cu",
    "io/parquet/compression/*.cu",
    "runtime/*.cu",
    "query/**/*.cu",
    "table/kernels/*/*.cu",
)


def warm_up(ctx: Context) -> None:
    """Start to compile the kernels that the disk cache lacks, if the rank has a GPU."""
    if gpu := ctx.runtime.gpu:
        warm_up_device(gpu.info, gpu.cache_dir)


def warm_up_device(device: DeviceInfo, cache_dir: str) -> None:
    """Do as `warm_up` before the rank has started, so that compiling overlaps CUDA's start."""
    _start_once(architecture(device), cache_dir)


def query_sources() -> list[Path]:
    """List the CUDA sources that queries use, but for those that they generate."""
    return [source for pattern in _SOURCE_PATTERNS for source in sorted(_PACKAGE.glob(pattern))]


@functools.cache
def _start_once(arch: str, cache_dir: str) -> BackgroundCompiler:
    return BackgroundCompiler(query_sources(), arch, cache_dir)
