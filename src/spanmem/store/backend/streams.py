"""Finds the CUDA streams on which a caller's arrays are ordered."""

import functools
from collections.abc import Callable
from typing import Any

from spanmem.device import arrays
from spanmem.device.gpu import Gpu, Stream


@functools.cache
def torch_stream_getter() -> Callable[[int], int]:
    """Return a function from a device to the pointer of torch's current stream on it.

    The public way takes 5 µs. This is the one private name of torch's in the stores, and
    tests/torch/test_private_api.py fails if it changes.
    """
    import torch

    fast = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # noqa: SLF001
    return fast or (lambda device: int(torch.cuda.current_stream(device).cuda_stream))


def streams_of(gpu: Gpu, values: tuple[object, ...]) -> list[Stream]:
    """Return the stream to work on for these arguments, then any other that they are ordered on."""
    cupy_stream = gpu.current_stream()
    has_cupy_arrays = any(isinstance(value, gpu.cupy.ndarray) for value in values)
    tensors: list[Any] = [value for value in values if arrays.is_tensor(value)]
    if not any(tensor.is_cuda for tensor in tensors):
        if has_cupy_arrays:
            return [cupy_stream]
        # With nothing on the GPU to go by, either library may be using a view of the store.
        torch_stream = gpu.torch_stream()
        return [cupy_stream, torch_stream] if torch_stream else [cupy_stream]

    torch_pointer = torch_stream_getter()(gpu.ordinal)
    if torch_pointer == cupy_stream.ptr:
        return [cupy_stream]
    torch_stream = gpu.torch_stream() if torch_pointer else gpu.default_stream
    return [torch_stream, cupy_stream] if has_cupy_arrays else [torch_stream]
