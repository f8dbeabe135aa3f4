"""Teaches Dask to size and send torch tensors and tables. Each library loads only when met."""

import functools
import sys
from typing import Any

from dask.sizeof import sizeof
from distributed.protocol import dask_deserialize, dask_serialize, deserialize, serialize

from spanmem.cluster.worker.results import tensors


@functools.cache
def register() -> None:
    """Register the serialisers with Dask, once for the process."""
    if "torch" in sys.modules:  # Dask may have looked it up already
        _register_torch()
    for dispatch in (sizeof, dask_serialize):
        dispatch.register_lazy("torch", _register_torch)
    for dispatch in (dask_serialize, dask_deserialize):
        dispatch.register_lazy("spanmem", _register_tables)


@functools.cache
def _register_torch() -> None:
    import torch
    from distributed.protocol.torch import serialize_torch_Tensor

    def size(tensor: Any) -> int:
        parts = tensors.sparse_parts(tensor) or [tensor]
        return sum(part.numel() * part.element_size() for part in parts)

    def serialise(tensor: Any) -> Any:
        try:
            return serialize_torch_Tensor(tensor)
        except (TypeError, RuntimeError):  # NumPy cannot hold it
            raise NotImplementedError from None  # makes Dask use torch's own pickle

    sizeof.register(torch.Tensor, size)
    dask_serialize.register(torch.Tensor, serialise)


@functools.cache
def _register_tables() -> None:
    """Let ``scatter`` send a table. Between workers, tables travel as `ResultFrames` instead."""
    from spanmem.table.table import Table

    def serialise(table: Table) -> Any:
        header, frames = serialize(table.to_arrow(), serializers=["pickle"])
        return {"arrow": header}, frames

    def deserialise(header: dict[str, Any], frames: list[Any]) -> Table:
        return Table.from_arrow(deserialize(header["arrow"], frames))

    dask_serialize.register(Table, serialise)
    dask_deserialize.register(Table, deserialise)
