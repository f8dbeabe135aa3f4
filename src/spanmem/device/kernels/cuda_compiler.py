"""Compiles ``.cu`` files with NVRTC, which needs neither nvcc nor a GPU, and caches the result."""

import threading
from pathlib import Path
from typing import Any

from spanmem.device.gpu import Gpu, check_cuda
from spanmem.device.kernels.cache import cached, cuda_sources

_lock = threading.Lock()


def load(
    gpu: Gpu, source: Path, name: str, defines: tuple[str, ...] = (), shared_bytes: int = 0
) -> Any:
    """Return a kernel as the driver's function, which is compiled and loaded on first use."""
    key = source, name, defines, shared_bytes
    if function := gpu.loaded_code.get(key):
        return function
    driver = gpu.driver
    with _lock:
        module = _load_module(gpu, source, defines)
        function = check_cuda(driver.cuModuleGetFunction(module, name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        if shared_bytes > check_cuda(driver.cuFuncGetAttribute(limit, function)):
            check_cuda(driver.cuFuncSetAttribute(function, limit, shared_bytes))
        gpu.loaded_code[key] = function
    return function


def _load_module(gpu: Gpu, source: Path, defines: tuple[str, ...]) -> Any:
    if (source, defines) not in gpu.loaded_code:
        major, minor = gpu.info.capability
        with gpu.recorder.span("compile", "NVRTC"):
            cubin = build(source, f"sm_{major}{minor}", defines, gpu.cache_dir)
            gpu.loaded_code[source, defines] = check_cuda(gpu.driver.cuModuleLoadData(cubin))
    return gpu.loaded_code[source, defines]


def build(source: Path, arch: str, defines: tuple[str, ...], cache_dir: str) -> bytes:
    """Return the cubin of ``source`` for ``arch``, such as "sm_90"."""
    from cuda.bindings import nvrtc

    inputs = (cuda_sources(source), arch, defines, nvrtc.nvrtcVersion()[1:])
    name = f"{source.parent.name}.cubin"
    return cached(cache_dir, name, inputs, lambda: _compile(source, arch, defines))


def _compile(source: Path, arch: str, defines: tuple[str, ...]) -> bytes:
    from cuda.core import Program, ProgramOptions

    options = ProgramOptions(
        name=source.name,
        arch=arch,
        std="c++20",
        lineinfo=True,
        device_int128=True,
        device_as_default_execution_space=True,  # older NVRTCs need it for generic lambdas
        include_path=str(source.parent),
        define_macro=list(defines) or None,
    )
    return bytes(Program(source.read_text(), "c++", options).compile("cubin").code)
