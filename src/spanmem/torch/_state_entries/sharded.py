"""The tensor in a state dict for a table whose rows are shared out among several ranks."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch

from spanmem.torch._interop import private_api
from spanmem.torch._interop.private_api import tree_leaves, tree_map_only

_CHUNK_BYTES = 256 << 20
_HOW_TO_SAVE = (
    "on all ranks, save the state dict with torch.distributed.checkpoint, or make the embedding "
    "with in_state_dict=False and call its save()"
)


class ReadOnlyRows(torch.Tensor):  # type: ignore[misc]
    """Rows that several ranks share, or a view of them. Operations read them through `whole`.

    A write raises, since every rank would make it to the same rows.
    """

    read_whole: Callable[[], torch.Tensor] | None
    """Returns all the rows as a plain tensor. It is None if this rank cannot do that alone."""

    __torch_function__ = private_api.NO_TORCH_FUNCTION

    @staticmethod
    def of(view: torch.Tensor) -> "ReadOnlyRows":
        layout = {"strides": view.stride(), "dtype": view.dtype, "device": view.device}
        rows: ReadOnlyRows = private_api.make_wrapper_subclass(ReadOnlyRows, view.shape, **layout)
        rows.read_whole = lambda: view
        return rows

    def whole(self) -> torch.Tensor:
        if self.read_whole is None:
            raise RuntimeError(
                "this rank holds only a share of a spanmem Embedding, so it cannot save or use the "
                f"whole alone; {_HOW_TO_SAVE}"
            )
        return self.read_whole()

    @classmethod
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        written = []
        if private_api.is_mutating(func):
            written = tree_leaves([args[0], kwargs.get("out")])
        if any(isinstance(each, ReadOnlyRows) for each in written):
            raise RuntimeError(
                "the ranks share the rows of a spanmem Embedding, so they cannot be changed "
                "through its state dict; put new ones in the dict, and load that on all ranks"
            )
        args, kwargs = tree_map_only(ReadOnlyRows, ReadOnlyRows.whole, (args, kwargs))
        result = func(*args, **kwargs)
        return tree_map_only(torch.Tensor, ReadOnlyRows.of, result) if func.is_view else result

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole().__reduce_ex__(protocol)

    def numpy(self, **options: Any) -> Any:
        array = self.whole().numpy(**options)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.whole().tolist()

    def untyped_storage(self) -> NoReturn:
        raise RuntimeError(
            "the rows of a spanmem Embedding on several ranks have no one storage, which "
            f"safetensors needs; {_HOW_TO_SAVE}"
        )

    def __repr__(self) -> str:
        return repr(self.whole())


class ShardedRows(ReadOnlyRows):
    """A tensor of the whole table's shape, of which this rank holds ``shard``.

    ``torch.distributed.checkpoint`` saves and loads each rank's shard. Anything else, pickling
    included, acts on the whole table if this rank can read that alone, and otherwise raises.
    """

    shard: torch.Tensor
    own_rows: range

    def __new__(
        cls,
        shard: torch.Tensor,
        own_rows: range,
        length: int,
        read_whole: Callable[[], torch.Tensor] | None = None,
    ) -> Self:
        shape = length, *shard.shape[1:]
        rows: Self = private_api.make_wrapper_subclass(
            cls, shape, dtype=shard.dtype, device=shard.device
        )
        rows.shard = shard
        rows.own_rows = own_rows
        rows.read_whole = read_whole
        return rows

    def with_shard(self, shard: torch.Tensor) -> "ShardedRows":
        """Return a table that is sharded alike, and whose whole cannot be read."""
        return ShardedRows(shard, self.own_rows, len(self))

    @classmethod
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        aten = torch.ops.aten
        first = args[0]
        kwargs = kwargs or {}
        if not isinstance(first, ShardedRows):
            return super().__torch_dispatch__(func, types, args, kwargs)
        if func is aten.detach.default:
            return ShardedRows(first.shard, first.own_rows, len(first), first.read_whole)
        if func in (aten.clone.default, private_api.TO_COPY) and first.read_whole is None:
            return first.with_shard(func(first.shard, **kwargs))
        # With the next three, async_save makes its copy of each shard.
        if func in (aten.empty_like.default, aten.zeros_like.default):
            return first.with_shard(func(first.shard, **kwargs))
        if func is aten.new_empty.default and tuple(args[1]) == first.shape:
            return first.with_shard(first.shard.new_empty(first.shard.shape, **kwargs))
        if func is aten.copy_.default and _have_the_same_rows(first, args[1]):
            first.shard.copy_(args[1].shard)
            return first
        return super().__torch_dispatch__(func, types, args, kwargs)

    def __repr__(self) -> str:
        own = self.own_rows
        return f"<rows {own.start} to {own.stop} of a spanmem table of {tuple(self.shape)}>"

    # These are the three methods by which torch.distributed.checkpoint knows a sharded tensor.

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        row_shape = self.shape[1:]
        return [
            ChunkStorageMetadata(
                offsets=torch.Size([start, *(0 for _ in row_shape)]),
                sizes=torch.Size([len(self._chunk_at(start)), *row_shape]),
            )
            for start in self.own_rows[:: self._chunk_rows()]
        ]

    def __create_write_items__(self, fqn: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        if len(self.own_rows) < len(self) and not torch.distributed.is_initialized():
            raise RuntimeError(
                "without a process group, torch.distributed.checkpoint would keep only one rank's "
                "rows of a spanmem Embedding; call torch.distributed.init_process_group() first"
            )
        properties = TensorProperties(dtype=self.dtype)
        return [
            WriteItem(
                index=MetadataIndex(fqn, chunk.offsets),
                type=WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        return self._chunk_at(index.offset[0])

    def _chunk_rows(self) -> int:
        """Return the rows of a chunk, which are limited since it is copied to the host whole."""
        return max(_CHUNK_BYTES // (self.shape[1:].numel() * self.element_size()), 1)

    def _chunk_at(self, start: int) -> torch.Tensor:
        first = start - self.own_rows.start
        return self.shard[first : first + self._chunk_rows()]


def _have_the_same_rows(first: object, second: object) -> bool:
    if not (isinstance(first, ShardedRows) and isinstance(second, ShardedRows)):
        return False
    return first.own_rows == second.own_rows and first.shape == second.shape


def rows_of(table: torch.Tensor, rows: range) -> torch.Tensor:
    """Return some rows of a state dict's tensor, whether that is sharded or plain."""
    if isinstance(table, ShardedRows) and table.own_rows == rows:
        return table.shard
    if isinstance(table, ReadOnlyRows):
        table = table.whole()
    return table.to_dense()[rows.start : rows.stop]
