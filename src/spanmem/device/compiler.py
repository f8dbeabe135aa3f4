"""Compiles ``.cu`` files with NVRTC, which needs neither nvcc nor a GPU, and caches the result."""

import contextlib
import hashlib
import os
import re
import tempfile
from pathlib import Path

_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)


def _sources(path: Path) -> list[str]:
    """A file's text, and that of every header that it includes in quotes."""
    text = path.read_text()
    return [text, *(s for name in _INCLUDE.findall(text) for s in _sources(path.parent / name))]


def build(source: Path, arch: str, defines: tuple[str, ...], cache_dir: str) -> bytes:
    """The cubin of ``source`` for ``arch``, such as "sm_90".

    The cache is keyed on all sources, the options and NVRTC's version. Processes may share it. An
    entry that is damaged is built again, and a cache that cannot be written is done without.
    """
    from cuda.bindings import nvrtc

    recipe = (_sources(source), arch, defines, nvrtc.nvrtcVersion()[1:])
    key = hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]
    entry = Path(cache_dir, "kernels", f"{source.parent.name}-{key}.cubin")
    with contextlib.suppress(OSError):
        stored = entry.read_bytes()
        if hashlib.sha256(stored[:-32]).digest() == stored[-32:]:
            return stored[:-32]
    cubin = _compile(source, arch, defines)
    with contextlib.suppress(OSError):
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent) as draft:
            Path(draft, "cubin").write_bytes(cubin + hashlib.sha256(cubin).digest())
            os.replace(Path(draft, "cubin"), entry)
    return cubin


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
