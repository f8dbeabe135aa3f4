"""The CUDA streams on which a caller's arrays are ordered."""

import functools
from collections.abc import Callable
from typing import Any

from spanmem.device import arrays
from spanmem.device.gpu import Gpu, Stream


@functools.cache
def torch_stream_getter() -> Callable[[int], int]:
    """A function from a device to its current stream's pointer. The public way takes 5 µs."""
    import torch

    quick = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return quick or (lambda device: int(torch.cuda.current_stream(device).cuda_stream))


def streams_of(gpu: Gpu, values: tuple[object, ...]) -> list[Stream]:
    """The stream to work on for these arguments, and any other that they are ordered on."""
    ours = gpu.current_stream()
    cupys = any(isinstance(value, gpu.cupy.ndarray) for value in values)
    tensors: list[Any] = [value for value in values if arrays.is_tensor(value)]
    if not any(tensor.is_cuda for tensor in tensors):
        # With nothing on the GPU to go by, either library may be using a view of the store.
        return [ours] if cupys else [ours, *filter(None, [gpu.torch_stream()])]
    if (pointer := torch_stream_getter()(gpu.ordinal)) == ours.ptr:
        return [ours]
    theirs = gpu.torch_stream() if pointer else gpu.default_stream
    return [theirs, ours] if cupys else [theirs]
