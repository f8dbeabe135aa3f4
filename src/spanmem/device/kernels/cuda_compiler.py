"""Compiles CUDA C++ with NVRTC, which needs neither nvcc nor a GPU, and caches the result.

NVRTC runs without the GIL and under no lock of ours, so threads compile different sources at once.
"""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spanmem.device.discovery import DeviceInfo
from spanmem.device.gpu import Gpu, check_cuda
from spanmem.device.kernels.cache import cached, cuda_sources, entry_path

_OPTIONS = (
    "--std=c++20",
    "--generate-line-info",
    "--device-int128",
    "--device-as-default-execution-space",  # Older NVRTCs need it for generic lambdas.
)

_lock = threading.Lock()


class CompileError(RuntimeError):
    """NVRTC refused a source. The message has its log."""


@dataclass(frozen=True)
class Compilation:
    """One source with the options that it is compiled with."""

    text: str
    path: Path
    """Its name in messages. Quoted includes are relative to its folder."""
    options: tuple[str, ...]

    @classmethod
    def of_file(cls, source: Path, arch: str, defines: tuple[str, ...] = ()) -> "Compilation":
        macros = [f"--define-macro={macro}" for macro in defines]
        return cls(source.read_text(), source, (f"--gpu-architecture={arch}", *_OPTIONS, *macros))

    def is_cached(self, cache_dir: str) -> bool:
        return entry_path(cache_dir, *self._cache_key()).exists()

    def cubin(self, cache_dir: str) -> bytes:
        """Return the compiled code, from the disk cache if it is there."""
        return cached(cache_dir, *self._cache_key(), lambda: _compile(self))

    def _cache_key(self) -> tuple[str, object]:
        from cuda.bindings import nvrtc

        folder = self.path.parent
        inputs = cuda_sources(self.text, folder), self.options, nvrtc.nvrtcVersion()[1:]
        return f"{folder.name}.cubin", inputs


def architecture(device: DeviceInfo) -> str:
    """Return NVRTC's name for a GPU's architecture, such as "sm_90"."""
    major, minor = device.capability
    return f"sm_{major}{minor}"


def load(
    gpu: Gpu, source: Path, name: str, defines: tuple[str, ...] = (), shared_bytes: int = 0
) -> Any:
    """Return a kernel as the driver's function, which is compiled and loaded on first use."""
    if function := gpu.loaded_code.get(((source, defines), name, shared_bytes)):
        return function

    def make_cubin() -> bytes:
        return build(source, architecture(gpu.info), defines, gpu.cache_dir)

    return _load_function(gpu, (source, defines), make_cubin, name, shared_bytes)


def load_generated(
    gpu: Gpu, text: str, include_from: Path, name: str, shared_bytes: int = 0
) -> Any:
    """Return a kernel of generated source, whose includes are relative to a folder.

    The kernel stays in the context, since callers hold bare handles and launches may be queued.
    So a source must take its constants as parameters: only each new shape adds some kilobytes.
    """
    if function := gpu.loaded_code.get(((text, include_from), name, shared_bytes)):
        return function

    def make_cubin() -> bytes:
        return build_generated(text, include_from, architecture(gpu.info), gpu.cache_dir)

    return _load_function(gpu, (text, include_from), make_cubin, name, shared_bytes)


def _load_function(
    gpu: Gpu, module_key: Hashable, make_cubin: Callable[[], bytes], name: str, shared_bytes: int
) -> Any:
    driver, loaded = gpu.driver, gpu.loaded_code
    if module_key not in loaded:
        with gpu.recorder.span("compile", "NVRTC"):
            cubin = make_cubin()
            with _lock:
                if module_key not in loaded:
                    loaded[module_key] = check_cuda(driver.cuModuleLoadData(cubin))
    with _lock:
        function = check_cuda(driver.cuModuleGetFunction(loaded[module_key], name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        if shared_bytes > check_cuda(driver.cuFuncGetAttribute(limit, function)):
            check_cuda(driver.cuFuncSetAttribute(function, limit, shared_bytes))
        loaded[module_key, name, shared_bytes] = function
    return function


def build(source: Path, arch: str, defines: tuple[str, ...], cache_dir: str) -> bytes:
    """Return the cubin of ``source`` for ``arch``, such as "sm_90"."""
    return Compilation.of_file(source, arch, defines).cubin(cache_dir)


def build_generated(text: str, include_from: Path, arch: str, cache_dir: str) -> bytes:
    """Return the cubin of generated source. It rounds each product and sum, as a CPU does."""
    options = (f"--gpu-architecture={arch}", *_OPTIONS, "--fmad=false")
    return Compilation(text, include_from / "generated.cu", options).cubin(cache_dir)


def _compile(compilation: Compilation) -> bytes:
    from cuda.bindings import nvrtc

    path = compilation.path
    options = [option.encode() for option in compilation.options]
    options.append(b"--include-path=" + bytes(path.parent))
    source = compilation.text.encode()
    program = _check(nvrtc.nvrtcCreateProgram(source, path.name.encode(), 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            log = bytearray(_check(nvrtc.nvrtcGetProgramLogSize(program)))
            _check(nvrtc.nvrtcGetProgramLog(program, log))
            messages = log.decode(errors="replace").rstrip("\0")
            raise CompileError(f"NVRTC answered {status.name} for {path}:\n{messages}")
        cubin = bytearray(_check(nvrtc.nvrtcGetCUBINSize(program)))
        _check(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _check(answer: tuple[Any, ...]) -> Any:
    """Return the value of a ``cuda.bindings.nvrtc`` call, or raise `CompileError`."""
    if answer[0]:
        raise CompileError(f"NVRTC answered {answer[0].name}")
    return answer[1] if len(answer) > 1 else None
