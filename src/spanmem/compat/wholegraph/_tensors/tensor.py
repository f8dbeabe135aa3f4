"""WholeGraph's tensor, over a `DistTensor`."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from spanmem.collectives.consistency import check_consistent
from spanmem.compat.wholegraph._files.listing import (
    FileList,
    RowFiles,
    get_part_file_list,
    get_part_file_name,
    inspect_files,
)
from spanmem.compat.wholegraph._files.rows import read_files, write_local_file
from spanmem.compat.wholegraph._runtime.choices import check_memory
from spanmem.compat.wholegraph._runtime.communicator import WholeMemoryCommunicator, context_of
from spanmem.compat.wholegraph._runtime.rmm import rmm_setting_applied
from spanmem.config import whole_number
from spanmem.device import arrays
from spanmem.graph.graph import Graph
from spanmem.memory.owner import closed_on_error
from spanmem.store.cache.policy import Cache
from spanmem.store.files.types import PathName
from spanmem.store.kernels.dtypes import as_dtype, to_torch
from spanmem.store.tensor import DistTensor
from spanmem.torch._interop.device import device_of


class WholeMemoryTensor:
    """Rows that the ranks of a communicator share. `create_wholememory_tensor` makes one.

    A rank gathers and scatters alone if the memory type is continuous or chunked, and otherwise
    all do so together. All read and write files together.
    """

    def __init__(
        self,
        _comm: WholeMemoryCommunicator,
        _rows: Any,
        _stride: int | None = None,
        _offset: int = 0,
        _allocation: DistTensor | None = None,
    ) -> None:
        self.rows = _rows
        """Internal: the `DistTensor` without any padding, or a `BetaPowers`."""
        self.allocation = _allocation
        """Internal: the padded tensor that this one owns, or None if it is a part of another."""
        self.device = device_of(_rows.ctx)
        """Internal: the rank's device."""
        self.graphs: dict[tuple[tuple[DistTensor, ...], bool], Graph] = {}
        """Internal: the graphs whose offsets this tensor is, as `graph_of` caches them."""
        self._comm = _comm
        self._offset = _offset
        self._stride = max(_rows.shape[1:], default=1) if _stride is None else _stride

    @property
    def dtype(self) -> torch.dtype:
        """The dtype, which is always torch's."""
        return self.rows.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The rows of all ranks, and in two dimensions their width without any padding."""
        return tuple(self.rows.shape)

    @property
    def wmb_tensor(self) -> "WholeMemoryTensor":
        """The handle that the lower-level operations take, which here is the tensor itself."""
        return self

    def dim(self) -> int:
        """Return the number of dimensions, which is 1 or 2."""
        return len(self.shape)

    def stride(self) -> tuple[int, ...]:
        """Return the strides, in values. A sub-tensor has its parent's."""
        return (self._stride, 1)[: self.dim()]

    def storage_offset(self) -> int:
        """Return how many values lie before a sub-tensor's first, in the created tensor."""
        return self._offset

    def get_comm(self) -> WholeMemoryCommunicator:
        """Return the communicator that it was created with."""
        return self._comm

    def gather(self, indice: torch.Tensor, *, force_dtype: Any = None) -> torch.Tensor:
        """Return rows on the rank's device. A negative id gives zeros; one past the end raises."""
        return self.rows.gather(ids_on_device(indice, self.device), dtype=force_dtype)

    def scatter(self, input_tensor: torch.Tensor, indice: torch.Tensor) -> None:
        """Write rows.

        Floats are cast to a tensor of floats, and integers to one of integers if they fit.
        """
        is_tensor = isinstance(input_tensor, torch.Tensor)
        if is_tensor and input_tensor.is_floating_point() == self.dtype.is_floating_point:
            cast = input_tensor.detach().to(self.dtype)
            narrowed = cast.dtype != input_tensor.dtype and not cast.is_floating_point()
            # Left as it is, it is refused for its dtype on all ranks of the call.
            if not narrowed or torch.equal(cast.long(), input_tensor.long()):
                input_tensor = cast
        self.rows.scatter(indice, input_tensor)

    def get_sub_tensor(self, starts: Sequence[int], ends: Sequence[int]) -> "WholeMemoryTensor":
        """Return a part of it, on the same memory. -1 stands for the edge, at either end."""
        if min(len(starts), len(ends)) < self.dim():
            raise ValueError(f"give {self.dim()} starts and ends, not {starts} and {ends}")
        slices = []
        offset = self._offset
        for start, end, size, stride in zip(starts, ends, self.shape, self.stride(), strict=False):
            first = 0 if start == -1 else whole_number("a start", start, 0, size - 1)
            last = size if end == -1 else whole_number("an end", end, first + 1, size)
            slices.append(slice(first, last))
            offset += first * stride
        return WholeMemoryTensor(self._comm, self.rows[tuple(slices)], self._stride, offset)

    def get_local_tensor(self, host_view: bool = False) -> tuple[torch.Tensor, int]:
        """Return this rank's rows, with no copy, and the number of the first."""
        return self._as_requested_view(
            self.rows.local("torch"), host_view
        ), self.rows.local_range.start

    def get_global_tensor(self, host_view: bool = False) -> torch.Tensor:
        """Return all rows, with no copy. It must be continuous, or chunked at "cpu"."""
        return self._as_requested_view(self.rows.whole("torch"), host_view)

    def get_all_chunked_tensor(self, host_view: bool = False) -> list[torch.Tensor]:
        """Return each rank's rows, with no copy. It must be continuous or chunked."""
        return [self._as_requested_view(chunk, host_view) for chunk in self.rows.chunks("torch")]

    def from_filelist(
        self, filelist: FileList, round_robin_size: int = 0, file_format: str = "binary"
    ) -> None:
        """Fill it with the files' rows, joined in order.

        With ``round_robin_size``, the ranks take blocks of that many rows in turn.
        """
        read_files(self.rows, self._inspect(filelist, file_format), round_robin_size)

    def from_file_prefix(self, file_prefix: PathName, part_count: int | None = None) -> None:
        """Read what `to_file_prefix` wrote. By default there are as many parts as ranks."""
        read_files(self.rows, self.inspect_parts(file_prefix, part_count))

    def local_to_file(self, filename: PathName) -> None:
        """Write this rank's rows. Each rank names a file of its own, which is replaced."""
        write_local_file(self.rows, filename)

    def to_file_prefix(self, file_prefix: PathName) -> None:
        """Write all rows. Each rank replaces its own file, which `get_part_file_name` names."""
        rank, size = self._comm.get_rank(), self._comm.get_size()
        self.local_to_file(get_part_file_name(file_prefix, rank, size))

    def _inspect(self, filelist: FileList, file_format: str = "binary") -> RowFiles:
        width = max(self.shape[1:], default=0)
        return inspect_files(self._comm.ctx, filelist, file_format, self.dtype, width)

    def inspect_parts(self, prefix: PathName, count: int | None) -> RowFiles:
        """Internal: check the files that `to_file_prefix` wrote. All ranks call this together."""
        count = self._comm.get_size() if count is None else count
        return self._inspect(get_part_file_list(prefix, count))

    def _as_requested_view(self, view: torch.Tensor, on_host: bool) -> torch.Tensor:
        """Return a view of the rows as a host tensor, or as one on the rank's device."""
        if on_host and view.is_cuda:
            raise ValueError("rows at 'cuda' have no host view; leave host_view out, and copy")
        if on_host or view.device == self.device:
            return view
        if not (view.numel() and isinstance(self.rows, DistTensor)):
            return view.to(self.device)
        # The rows are pinned, so the GPU reaches them at the same addresses.
        count = (len(view) - 1) * view.stride(0) + max(view.shape[1:], default=1)
        gpu = self.rows.ctx.runtime.gpu
        data = arrays.view(view.data_ptr(), count * view.element_size(), view, gpu)
        values = arrays.ArrayDescription("torch", True, view.dtype, (count,)).rebuild(data)
        return values.as_strided(view.shape, view.stride())


def checked_tensor(given: object) -> WholeMemoryTensor:
    if not isinstance(given, WholeMemoryTensor):
        raise TypeError(f"give a WholeMemoryTensor, not a {type(given).__name__}")
    return given


def ids_on_device(ids: Any, device: torch.device) -> Any:
    """Return ids as a tensor on ``device``.

    What cannot be a tensor is returned as it is, for the store to refuse on all ranks.
    """
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        return torch.as_tensor(ids, device=device)
    return ids


def allocate(
    comm: WholeMemoryCommunicator,
    memory_type: str,
    location: str,
    shape: Sequence[int],
    dtype: Any,
    partition: Any,
    cache: Cache | None = None,
) -> DistTensor:
    """Make the storage of a tensor or an embedding. All ranks of ``comm`` call this together."""
    ctx = context_of(comm)
    check_consistent(ctx, lambda: check_memory(memory_type, location))
    dtype = check_consistent(ctx, lambda: to_torch(as_dtype(dtype)))
    layout = memory_type
    if memory_type == "chunked" and location == "cpu":
        layout = "continuous"  # WholeGraph gives a global view of such a tensor.
    if partition is not None and not len(partition):
        partition = None
    with rmm_setting_applied(ctx, layout):
        rows = DistTensor(shape, dtype, layout, location, cache, partition=partition, ctx=ctx)
    comm.tensors.add(rows)
    return rows


def create_wholememory_tensor(
    comm: WholeMemoryCommunicator,
    memory_type: str,
    memory_location: str,
    sizes: Sequence[int],
    dtype: torch.dtype,
    strides: Sequence[int] | None,
    tensor_entry_partition: Sequence[int] | None = None,
) -> WholeMemoryTensor:
    """Return a tensor of zeros, in one or two dimensions. All ranks of ``comm`` call this."""

    def read_sizes() -> tuple[int, ...]:
        # cuGraph-PyG gives the number of rows as a tensor.
        numbers = [size.tolist() if isinstance(size, torch.Tensor) else size for size in sizes]
        return tuple(whole_number("a size", number, 0) for number in numbers)

    def padded_shape() -> tuple[int, ...]:
        shape = read_sizes()
        if len(shape) not in (1, 2):
            raise ValueError(f"a tensor has 1 or 2 sizes, not {shape}")
        if strides is None:
            return shape
        if len(strides) != len(shape) or strides[-1] != 1:
            raise ValueError(
                f"{shape} needs as many strides, of which the last is 1, not {strides}"
            )
        if len(shape) == 1:
            return shape
        return shape[0], whole_number("a row's stride", strides[0], shape[1])

    shape = check_consistent(context_of(comm), padded_shape)
    allocation = allocate(comm, memory_type, memory_location, shape, dtype, tensor_entry_partition)
    unpadded = read_sizes()
    rows = allocation if shape == unpadded else allocation[:, : unpadded[1]]
    return WholeMemoryTensor(comm, rows, max(shape[1:], default=1), _allocation=allocation)


def create_wholememory_tensor_from_filelist(
    comm: WholeMemoryCommunicator,
    memory_type: str,
    memory_location: str,
    filelist: FileList,
    dtype: torch.dtype,
    last_dim_size: int | None = None,
    last_dim_strides: int = -1,
    tensor_entry_partition: Sequence[int] | None = None,
    file_format: str = "binary",
    expected_entry_count: int | None = None,
    expected_shape: Sequence[int] | None = None,
    fail_on_dtype_mismatch: bool = False,
) -> WholeMemoryTensor:
    """Return a tensor of the files' rows, joined in order. All ranks of ``comm`` call this.

    A ``last_dim_size`` of 0 gives one dimension.
    """
    files = inspect_files(
        context_of(comm),
        filelist,
        file_format,
        dtype,
        last_dim_size,
        expected_rows=expected_entry_count,
        expected_shape=expected_shape,
        strict_dtype=fail_on_dtype_mismatch,
    )
    shape = files.shape
    strides = None if last_dim_strides == -1 or len(shape) == 1 else (last_dim_strides, 1)
    tensor = create_wholememory_tensor(
        comm, memory_type, memory_location, shape, dtype, strides, tensor_entry_partition
    )
    assert tensor.allocation is not None
    with closed_on_error(tensor.allocation):
        read_files(tensor.rows, files)
    return tensor


def destroy_wholememory_tensor(wm_tensor: WholeMemoryTensor) -> None:
    """Free this rank's part, once no view of it is left. A sub-tensor ends only itself."""
    while wm_tensor.graphs:
        _, graph = wm_tensor.graphs.popitem()
        graph.close()
    wm_tensor.rows.close()
    if wm_tensor.allocation is not None:
        wm_tensor.allocation.close()
