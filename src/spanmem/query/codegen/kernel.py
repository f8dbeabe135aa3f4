"""Compiles and launches a pipeline's kernel."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from spanmem.device.gpu import check_cuda
from spanmem.device.kernels import cuda_compiler
from spanmem.device.kernels.arguments import Argument, KernelParameters
from spanmem.query.codegen.builder import CodeBuilder
from spanmem.query.codegen.pipeline import NeedsInterpreting
from spanmem.runtime import buffer_access
from spanmem.runtime.runtime import Runtime
from spanmem.runtime.scalars import upload_words
from spanmem.runtime.work import Work

_MAX_WORDS = 480  # since a kernel's parameters must fit 4 KiB
_MAX_LINES = 2000  # which bounds the time that compiling takes
_MAX_BYTES_AS_PARAMETERS = 2048
HEADERS = Path(__file__).with_name("cuda")

_SOURCE = """#include "{driver}.cuh"

struct Pipeline {{
  const u8* bytes;
  i64 words[{words}];
{members}
}};

extern "C" __global__ void __launch_bounds__({threads})
    {driver}_kernel(const __grid_constant__ Pipeline pipeline, {job} job) {{
  {driver}(pipeline, job);
}}
"""


def is_available(runtime: Runtime) -> bool:
    """Say whether a rank runs generated kernels."""
    return runtime.gpu is not None


def method(signature: str, lines: Sequence[str]) -> str:
    """Return a method of the pipeline's struct, in which ``p`` means the parameters."""
    body = "\n".join(["const Pipeline& p = *this;", *lines])
    return f"__device__ __forceinline__ void {signature} const {{\n{body}\n}}"


class GeneratedKernel:
    """A kernel that calls ``driver``, from the header of that name, with the generated ``members``.

    Each launch passes the builder's words as they then are.
    """

    def __init__(
        self, work: Work, code: CodeBuilder, driver: str, members: Sequence[str], threads: int
    ) -> None:
        lines = sum(member.count("\n") for member in members)
        if len(code.words) > _MAX_WORDS or lines > _MAX_LINES:
            raise NeedsInterpreting
        self._work, self._code, self._threads = work, code, threads
        self.name = f"{driver}_kernel"
        job = driver.removesuffix("_rows").title() + "Job"
        code.word()  # so that there is one at least
        self.source = _SOURCE.format(
            driver=driver,
            job=job,
            words=len(code.words),
            members="\n".join(members),
            threads=threads,
        )
        self._bytes = _upload(work, bytes(code.bytes))

    def launch(self, blocks: int, job: Argument) -> None:
        work, gpu = self._work, self._work.gpu
        assert gpu is not None
        function = cuda_compiler.load_generated(gpu, self.source, HEADERS, self.name)
        parameters = KernelParameters(self.arguments(job))
        shape = blocks, 1, 1, self._threads, 1, 1, 0
        launch = gpu.driver.cuLaunchKernel
        check_cuda(launch(function, *shape, work.stream.ptr, parameters.address, 0))

    def arguments(self, job: Argument) -> list[Argument]:
        return [(self._bytes, *self._code.words), job]


def _upload(work: Work, data: bytes) -> int:
    """Return the address of a copy of the constants, which is valid during ``work``."""
    if len(data) > _MAX_BYTES_AS_PARAMETERS:
        return work.read(buffer_access.copy_in(work.runtime, np.frombuffer(data, np.uint8)))
    return upload_words(work, [np.frombuffer(data, np.int64).tolist()]) if data else 0
