"""The gradients that an embedding's rows get between two steps."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from spanmem.store.dtypes import REALS, to_torch
from spanmem.store.streams import torchs_stream

_REALS = {to_torch(dtype) for dtype in REALS}
_MIXER = 0x2545F4914F6CDD1D


class Gradients:
    def __init__(self, device: torch.device, width: int) -> None:
        self._device, self._width = device, width
        self._waiting: list[tuple[torch.Tensor, torch.Tensor, Any]] = []
        self._last: Any = None

    def add(self, ids: torch.Tensor, grads: torch.Tensor) -> None:
        """Both are kept as they are, on the device."""
        if grads.dtype not in _REALS:
            grads = grads.float()
        if grads.requires_grad or ids.dim() != 1:
            ids, grads = ids.reshape(-1), grads.detach().reshape(-1, self._width)
        self._waiting.append((ids.contiguous(), grads.contiguous(), self._stream()))

    def _stream(self) -> Any:
        """The current one. Asking torch for its object takes longer than a launch."""
        if self._device.type == "cpu":
            return None
        if self._last is None or self._last.cuda_stream != torchs_stream()(self._device.index):
            self._last = torch.cuda.current_stream(self._device)
        return self._last

    def take(self) -> tuple[torch.Tensor, torch.Tensor]:
        """All as one, on the current stream."""
        waiting, self._waiting = self._waiting, []
        if not waiting:
            grads = torch.empty(0, self._width, device=self._device, dtype=torch.float32)
            return torch.empty(0, dtype=torch.int64, device=self._device), grads
        current = self._stream()
        for ids, grads, stream in waiting:
            if stream is not current and stream != current:
                current.wait_stream(stream)
                ids.record_stream(current)
                grads.record_stream(current)
        if len(waiting) == 1:
            return waiting[0][:2]
        return torch.cat([each[0] for each in waiting]), torch.cat([each[1] for each in waiting])

    def clear(self) -> None:
        self._waiting.clear()


def split(ids: torch.Tensor, grads: torch.Tensor, parts: int) -> Iterator[tuple[Any, Any]]:
    """A `Splitter`. Equal ids are summed first, so that a frequent one cannot crowd its part."""
    distinct, places = torch.unique(ids, return_inverse=True)
    sums = grads.new_zeros((len(distinct), grads.shape[1]), dtype=torch.float32)
    sums.index_add_(0, places, grads.float())
    homes = ((distinct ^ distinct >> 29) * _MIXER >> 32) % parts
    order, sizes = homes.argsort(), torch.bincount(homes, minlength=parts).tolist()
    return ((distinct[some], sums[some]) for some in order.split(sizes))


class Lookup(torch.autograd.Function):  # type: ignore[misc]
    """``anchor`` is a leaf that only makes autograd come here."""

    @staticmethod
    def forward(
        ctx: Any,
        anchor: torch.Tensor,
        ids: torch.Tensor,
        read: Callable[[], torch.Tensor],
        keep: Callable[[torch.Tensor, torch.Tensor], None],
    ) -> torch.Tensor:
        ctx.ids, ctx.keep = ids, keep
        return read()

    @staticmethod
    def backward(ctx: Any, grads: torch.Tensor) -> tuple[None, ...]:
        # Autograd may give the same memory to a parameter, whose gradient is then changed in place.
        ctx.keep(ctx.ids, grads.clone(memory_format=torch.contiguous_format))
        return None, None, None, None
