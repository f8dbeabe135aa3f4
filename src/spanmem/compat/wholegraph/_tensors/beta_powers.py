"""WholeGraph's state ``beta12t``: Adam's betas to the power of each row's count of steps."""

from typing import Any

import numpy as np
import torch

from spanmem.device.arrays import Array
from spanmem.store.kernels.dtypes import FLOAT32
from spanmem.store.tensor import DistTensor
from spanmem.torch._wholegraph_files import step_counts_of


class BetaPowers:
    """Stands in for a `DistTensor` of ``beta12t``, as far as `WholeMemoryTensor` needs.

    spanmem stores only the counts of steps, and this converts on each read and write. So it is
    always up to date, but its views are copies.
    """

    dtype = torch.float32
    numpy_dtype = FLOAT32

    def __init__(self, steps: DistTensor, betas: tuple[float, ...]) -> None:
        self._steps = steps
        self._betas = betas
        self.ctx = steps.ctx
        self.shape = len(steps), len(betas)
        self.local_range = steps.local_range

    def flush(self) -> None:
        self._steps.flush()

    def mark_restored(self) -> None:
        self._steps.mark_restored()

    def close(self) -> None:
        self._steps.close()

    def __getitem__(self, index: slice | tuple[slice, slice]) -> "BetaPowers":
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        return BetaPowers(self._steps[rows], self._betas[columns])

    def gather(self, ids: Any, *, dtype: Any = None) -> torch.Tensor:
        return self._powers_of(self._steps.gather(ids)).to(dtype or self.dtype)

    def scatter(self, ids: Any, rows: Any) -> None:
        if not (isinstance(rows, torch.Tensor) and rows.shape[1:] == self.shape[1:]):
            # The store refuses rows of this shape, and so raises on all ranks of the call.
            self._steps.scatter(ids, np.empty((0, *self.shape), np.int32))
        self._steps.scatter(ids, step_counts_of(rows.cpu().numpy(), self._betas))

    def local(self, library: str) -> torch.Tensor:
        return self._powers_of(self._steps.local(library))

    def whole(self, library: str) -> torch.Tensor:
        return self._powers_of(self._steps.whole(library))

    def chunks(self, library: str) -> list[torch.Tensor]:
        return [self._powers_of(chunk) for chunk in self._steps.chunks(library)]

    def read_local(self, start: int, stop: int) -> Array:
        counts = torch.from_numpy(self._steps.read_local(start, stop))
        return self._powers_of(counts).numpy()

    def write_local(self, start: int, values: Array) -> None:
        self._steps.write_local(start, step_counts_of(values, self._betas))

    def _powers_of(self, counts: torch.Tensor) -> torch.Tensor:
        return (counts.new_tensor(self._betas, dtype=torch.float64) ** counts).float()
