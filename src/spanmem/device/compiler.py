"""Compiles ``.cu`` files with NVRTC, which needs neither nvcc nor a GPU, and caches the result."""

from pathlib import Path

from spanmem.device.kernel_cache import cached, cuda_sources


def build(source: Path, arch: str, defines: tuple[str, ...], cache_dir: str) -> bytes:
    """The cubin of ``source`` for ``arch``, such as "sm_90"."""
    from cuda.bindings import nvrtc

    recipe = (cuda_sources(source), arch, defines, nvrtc.nvrtcVersion()[1:])
    name = f"{source.parent.name}.cubin"
    return cached(cache_dir, name, recipe, lambda: _compile(source, arch, defines))


def _compile(source: Path, arch: str, defines: tuple[str, ...]) -> bytes:
    from cuda.core import Program, ProgramOptions

    options = ProgramOptions(
        name=source.name,
        arch=arch,
        std="c++17",
        lineinfo=True,
        device_int128=True,
        device_as_default_execution_space=True,  # older NVRTCs need it for generic lambdas
        include_path=str(source.parent),
        define_macro=list(defines) or None,
    )
    return bytes(Program(source.read_text(), "c++", options).compile("cubin").code)
