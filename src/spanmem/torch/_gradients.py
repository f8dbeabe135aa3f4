"""The gradients that an embedding's rows get between two steps."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.linalg import vector_norm

from spanmem.collectives.values import all_gather
from spanmem.store.backend.base import ROWS, StoreBackend
from spanmem.store.backend.streams import torch_stream_getter
from spanmem.store.kernels.dtypes import TRAINABLE_DTYPES, to_torch
from spanmem.torch._interop.device import device_of

_TRAINABLE_DTYPES = {to_torch(dtype) for dtype in TRAINABLE_DTYPES}
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D


class GradientBatch(NamedTuple):
    """A gradient for each of some ids, and the CUDA stream on which they are ready."""

    ids: torch.Tensor
    grads: torch.Tensor
    stream: Any


class SparseGradient:
    """This rank's contributions to the gradient of a whole table.

    The table's gradient is the sum of all ranks' contributions, times ``reduce_factor``. Nothing is
    summed until a step, a norm or a clamp needs it, so a step that nobody clips pays for no norm.
    """

    def __init__(self, backend: StoreBackend) -> None:
        self.backend = backend
        self.device = device_of(backend.ctx)
        self.reduce_factor = 1.0
        self._width = backend.columns[ROWS].row_type.shape[0]
        self._batches: list[GradientBatch] = []
        self._is_summed = False
        self._last_stream: Any = None

    @property
    def is_empty(self) -> bool:
        return not self._batches

    def batch_of(self, ids: torch.Tensor, grads: torch.Tensor) -> GradientBatch:
        """Flatten int64 ids and their gradients for `add`, with no copy if they are contiguous."""
        if grads.dtype not in _TRAINABLE_DTYPES:
            grads = grads.float()
        if grads.requires_grad or ids.dim() != 1:
            ids, grads = ids.reshape(-1), grads.detach().reshape(-1, self._width)
        return GradientBatch(ids.contiguous(), grads.contiguous(), self._current_stream())

    def add(self, batch: GradientBatch) -> None:
        self._batches.append(batch)
        self._is_summed = False

    def clear(self) -> None:
        self._batches.clear()

    def take(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Remove all ids and gradients, and return them as one batch on the current stream."""
        batches = self._ready_batches()
        self._batches = []
        return self._concatenate(batches)

    def multiply(self, factor: torch.Tensor | float) -> None:
        """Multiply by a number, which must be the same on all ranks.

        It makes new tensors, since those from ``add_gradients`` still belong to the caller.
        """
        batches = self._ready_batches()
        self._batches = [self.batch_of(ids, grads.float() * factor) for ids, grads, _ in batches]

    def norm(self, order: float) -> torch.Tensor:
        """Return the norm of the whole table's gradient. All ranks call this together."""
        self._sum_on_owners()
        # Row by row first: on a CPU, one float32 sum of millions of squares loses digits.
        row_norms = [
            vector_norm(batch.grads, order, dim=1) for batch in self._batches if len(batch.ids)
        ]
        if row_norms:
            own_norm = vector_norm(_joined(row_norms), order)
        else:
            own_norm = torch.zeros((), dtype=torch.float32, device=self.device)
        if self.backend.ctx.size == 1:
            return own_norm
        all_norms = all_gather(own_norm.item() * self.reduce_factor, self.backend.ctx)
        return vector_norm(own_norm.new_tensor(all_norms), order)

    def clamp(self, lowest: float, highest: float) -> None:
        """Clamp the whole table's gradient to a range around 0. All ranks call this together."""
        self._sum_on_owners()
        for batch in self._batches:
            batch.grads.clamp_(lowest / self.reduce_factor, highest / self.reduce_factor)

    def _sum_on_owners(self) -> None:
        """Leave each row's whole gradient in one place, on the rank that owns the row."""
        batches = self._ready_batches()
        if self._is_summed and self.backend.ctx.size == 1:  # another rank may have added more
            return
        ids, grads = self._concatenate(batches)
        sums = self.backend.sum_gradients(ids, grads, split_by_hash)
        self._batches = [self.batch_of(*pair) for pair in sums]
        self._is_summed = True

    def _ready_batches(self) -> list[GradientBatch]:
        """Return the batches, once the current stream waits for those made on other streams."""
        current = self._current_stream()
        for ids, grads, stream in self._batches:
            if stream is not current and stream != current:
                current.wait_stream(stream)
                ids.record_stream(current)
                grads.record_stream(current)
        return self._batches

    def _concatenate(self, batches: list[GradientBatch]) -> tuple[torch.Tensor, torch.Tensor]:
        if not batches:
            grads = torch.empty(0, self._width, device=self.device, dtype=torch.float32)
            return torch.empty(0, dtype=torch.int64, device=self.device), grads
        ids = _joined([batch.ids for batch in batches])
        return ids, _joined([batch.grads for batch in batches])

    def _current_stream(self) -> Any:
        """Return torch's current stream. It is cached, since asking takes longer than a launch."""
        if self.device.type == "cpu":
            return None
        handle = torch_stream_getter()(self.device.index)
        if self._last_stream is None or self._last_stream.cuda_stream != handle:
            self._last_stream = torch.cuda.current_stream(self.device)
        return self._last_stream


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def split_by_hash(ids: torch.Tensor, grads: torch.Tensor, parts: int) -> Iterator[tuple[Any, Any]]:
    """Cut gradients into parts by a hash of their ids, as a `GradientSplitter`.

    Equal ids are summed first, so that a frequent one cannot crowd its part.
    """
    distinct, inverse = torch.unique(ids, return_inverse=True)
    sums = grads.new_zeros((len(distinct), grads.shape[1]), dtype=torch.float32)
    sums.index_add_(0, inverse, grads.float())
    hashes = ((distinct ^ (distinct >> 29)) * _HASH_MULTIPLIER) >> 32
    part_of_id = hashes % parts
    order = part_of_id.argsort()
    sizes = torch.bincount(part_of_id, minlength=parts).tolist()
    return ((distinct[positions], sums[positions]) for positions in order.split(sizes))
