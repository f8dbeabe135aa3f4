"""The state ``beta12t``: Adam's betas to the power of each row's count of steps."""

from typing import Any

import numpy as np
import torch

from spanmem.device.arrays import Array
from spanmem.store.kernels.dtypes import FLOAT32
from spanmem.store.tensor import DistTensor
from spanmem.torch._wholegraph_files import step_counts_of


class BetaPowers:
    """As much of a `DistTensor` as `WholeMemoryTensor` needs, worked out from the counts.

    So it is always up to date, but its views are copies.
    """

    dtype, numpy_dtype = torch.float32, FLOAT32

    def __init__(self, steps: DistTensor, betas: tuple[float, ...]) -> None:
        self._steps, self._betas = steps, betas
        self.shape, self.local_range = (len(steps), len(betas)), steps.local_range
        self.ctx, self._settle, self.close = steps.ctx, steps._settle, steps.close

    def __getitem__(self, index: slice | tuple[slice, slice]) -> "BetaPowers":
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        return BetaPowers(self._steps[rows], self._betas[columns])

    def gather(self, ids: Any, *, dtype: Any = None) -> torch.Tensor:
        return self._raised(self._steps.gather(ids)).to(dtype or self.dtype)

    def scatter(self, ids: Any, rows: Any) -> None:
        if not (isinstance(rows, torch.Tensor) and rows.shape[1:] == self.shape[1:]):
            self._steps.scatter(ids, np.empty((0, *self.shape), np.int32))  # raises on all ranks
        self._steps.scatter(ids, step_counts_of(rows.cpu().numpy(), self._betas))

    def local(self, library: str) -> torch.Tensor:
        return self._raised(self._steps.local(library))

    def whole(self, library: str) -> torch.Tensor:
        return self._raised(self._steps.whole(library))

    def chunks(self, library: str) -> list[torch.Tensor]:
        return [self._raised(chunk) for chunk in self._steps.chunks(library)]

    def _export(self, start: int, stop: int) -> Array:
        return self._raised(torch.from_numpy(self._steps._export(start, stop))).numpy()

    def _absorb(self, start: int, values: Array) -> None:
        self._steps._absorb(start, step_counts_of(values, self._betas))

    def _raised(self, counts: torch.Tensor) -> torch.Tensor:
        return (counts.new_tensor(self._betas, dtype=torch.float64) ** counts).float()
