"""The options with which all of a graph's tensors are made."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from spanmem.context import Context
from spanmem.store.kernels.dtypes import DType
from spanmem.store.placement.sharded import check_layout_and_location
from spanmem.store.tensor import DistTensor


@dataclass(frozen=True)
class GraphTensorOptions:
    """The context, layout and location of a graph's tensors."""

    ctx: Context
    layout: str
    location: str

    @classmethod
    def checked(cls, ctx: Context, layout: str, location: str) -> Self:
        """Check the options now, so that a mistake is not found only after a long sort."""
        check_layout_and_location(ctx.runtime, layout, location)
        return cls(ctx, layout, location)

    def new_tensor(
        self, shape: int | tuple[int, ...], dtype: DType, partition: Sequence[int] | None = None
    ) -> DistTensor:
        """Make a tensor, which the caller owns. All ranks call this together."""
        return DistTensor(
            shape,
            dtype,
            layout=self.layout,
            location=self.location,
            partition=partition,
            ctx=self.ctx,
        )
