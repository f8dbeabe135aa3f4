import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import spanmem
from spanmem.device.kernels import cache, cuda_compiler
from spanmem.device.kernels.background import BackgroundCompiler
from spanmem.query.warm_up import query_sources
from spanmem.table.kernels.partition.cuda import KERNELS as PARTITION
from spanmem.table.kernels.partition.cuda import WIDE

pytest.importorskip("cuda.core")
KERNELS = [(path, ()) for path in sorted(Path(spanmem.__file__).parent.rglob("*.cu"))]


# The oldest and the newest, which NVRTC compiles differently. No source asks which it is.
@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", pytest.param("sm_100", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    ("source", "defines"),
    [*KERNELS, (PARTITION.source, WIDE)],
    ids=lambda value: value.parent.name if isinstance(value, Path) else "".join(value),
)
def test_every_kernel_compiles_without_a_gpu(source, defines, arch, tmp_path):
    assert cuda_compiler.build(source, arch, defines, tmp_path).startswith(b"\x7fELF")


@pytest.fixture
def source(tmp_path):
    (tmp_path / "value.cuh").write_text("#define VALUE 1\n")
    path = tmp_path / "kernel.cu"
    path.write_text('#include "value.cuh"\nextern "C" __global__ void f(int* x) { *x = VALUE; }\n')
    return path


def test_the_cache_is_used_until_a_header_changes(source, tmp_path, monkeypatch):
    first = cuda_compiler.build(source, "sm_90", (), tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr(cuda_compiler, "_compile")
        assert cuda_compiler.build(source, "sm_90", (), tmp_path) == first
    (tmp_path / "value.cuh").write_text("#define VALUE 2\n")
    assert cuda_compiler.build(source, "sm_90", (), tmp_path) != first


def test_a_damaged_or_unwritable_cache_does_no_harm(source, tmp_path):
    first = cuda_compiler.build(source, "sm_90", (), tmp_path)
    (entry,) = (tmp_path / "kernels").iterdir()
    entry.write_bytes(entry.read_bytes()[:100])
    assert cuda_compiler.build(source, "sm_90", (), tmp_path) == first
    assert cuda_compiler.build(source, "sm_90", (), source) == first


def test_generated_source_is_cached_by_its_text_and_headers(source, tmp_path):
    def build(text):
        return cuda_compiler.build_generated(text, tmp_path, "sm_90", tmp_path)

    text = source.read_text()
    first = build(text)
    assert build(text) == first
    assert build(text.replace("= VALUE", "= -VALUE")) != first
    (tmp_path / "value.cuh").write_text("#define VALUE 2\n")
    assert build(text) != first
    assert len(list((tmp_path / "kernels").iterdir())) == 3


def test_a_source_that_does_not_compile_is_explained(tmp_path):
    with pytest.raises(cuda_compiler.CompileError, match=r'generated.cu\(1\).*"missing"'):
        cuda_compiler.build_generated("int f() { return missing; }", tmp_path, "sm_90", tmp_path)


def test_threads_build_different_entries_at_once_and_each_entry_once(tmp_path):
    both_are_building = threading.Barrier(2, timeout=20)
    built = []

    def get(name):
        def build():
            built.append(name)
            both_are_building.wait()
            return name.encode()

        return cache.cached(tmp_path, "entry", name, build)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(get, "aabb")) == [b"a", b"a", b"b", b"b"]
    assert sorted(built) == ["a", "b"]


def test_what_was_compiled_in_the_background_is_found_in_the_cache(source, tmp_path, monkeypatch):
    broken = tmp_path / "broken.cu"
    broken.write_text("nonsense")
    BackgroundCompiler([broken, source], "sm_90", tmp_path).wait()
    monkeypatch.delattr(cuda_compiler, "_compile")
    assert cuda_compiler.build(source, "sm_90", (), tmp_path).startswith(b"\x7fELF")


def test_the_warm_up_has_the_kernels_of_scans_and_operators():
    folders = {source.parent.name for source in query_sources()}
    assert folders >= {"kernels", "compression", "runtime", "take", "hashtable", "aggregate"}


FORK_AND_EXIT = """
import os, sys, time
from pathlib import Path
from spanmem.device.kernels.background import BackgroundCompiler
from spanmem.table.kernels.sort.cuda import KERNELS

BackgroundCompiler([KERNELS.source], "sm_90", sys.argv[1])
while not any(Path(sys.argv[1]).glob("kernels/*")):
    time.sleep(0.001)
if os.fork():
    assert os.wait()[1] == 0
"""


def test_a_process_may_fork_and_exit_while_it_compiles(tmp_path):
    subprocess.run([sys.executable, "-c", FORK_AND_EXIT, tmp_path], check=True, timeout=60)
    assert [entry.suffix for entry in (tmp_path / "kernels").iterdir()] == [".cubin"]
