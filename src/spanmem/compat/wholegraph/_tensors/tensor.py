"""WholeGraph's tensor, over a `DistTensor`."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from spanmem.collectives.consistency import check_consistent
from spanmem.compat.wholegraph._files import listing as _listing
from spanmem.compat.wholegraph._files import rows as _files
from spanmem.compat.wholegraph._files.listing import Names, RowFiles
from spanmem.compat.wholegraph._runtime.choices import check_place
from spanmem.compat.wholegraph._runtime.communicator import WholeMemoryCommunicator, context_of
from spanmem.compat.wholegraph._runtime.startup import allocating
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
        _owner: DistTensor | None = None,
    ) -> None:
        self._comm, self._rows, self._offset, self._owner = _comm, _rows, _offset, _owner
        self._stride = max(_rows.shape[1:], default=1) if _stride is None else _stride
        self._device = device_of(_rows.ctx)
        self._graphs: dict[tuple[tuple[DistTensor, ...], bool], Graph] = {}
        """Those whose offsets it is, as `graph_of` keeps them."""

    @property
    def dtype(self) -> torch.dtype:
        """Always torch's."""
        return self._rows.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The rows of all ranks, and in two dimensions their width without any padding."""
        return tuple(self._rows.shape)

    @property
    def wmb_tensor(self) -> "WholeMemoryTensor":
        """What the lower-level operations take, which here is the tensor itself."""
        return self

    def dim(self) -> int:
        """1 or 2."""
        return len(self.shape)

    def stride(self) -> tuple[int, ...]:
        """In values. A sub-tensor has its parent's."""
        return (self._stride, 1)[: self.dim()]

    def storage_offset(self) -> int:
        """How many values lie before a sub-tensor's first, in the tensor that was created."""
        return self._offset

    def get_comm(self) -> WholeMemoryCommunicator:
        """The communicator that it was created with."""
        return self._comm

    def gather(self, indice: torch.Tensor, *, force_dtype: Any = None) -> torch.Tensor:
        """On the rank's device. A negative id gives zeros, and one past the end raises."""
        return self._rows.gather(moved(indice, self._device), dtype=force_dtype)

    def scatter(self, input_tensor: torch.Tensor, indice: torch.Tensor) -> None:
        """Floats are cast to a tensor of floats, and integers to one of integers if they fit."""
        is_tensor = isinstance(input_tensor, torch.Tensor)
        if is_tensor and input_tensor.is_floating_point() == self.dtype.is_floating_point:
            cast = input_tensor.detach().to(self.dtype)
            narrowed = cast.dtype != input_tensor.dtype and not cast.is_floating_point()
            # Left as it is, it is refused for its dtype on all ranks of the call.
            if not narrowed or torch.equal(cast.long(), input_tensor.long()):
                input_tensor = cast
        self._rows.scatter(indice, input_tensor)

    def get_sub_tensor(self, starts: Sequence[int], ends: Sequence[int]) -> "WholeMemoryTensor":
        """On the same memory. -1 stands for the edge, at either end."""
        if min(len(starts), len(ends)) < self.dim():
            raise ValueError(f"give {self.dim()} starts and ends, not {starts} and {ends}")
        spans, offset = [], self._offset
        for start, end, size, stride in zip(starts, ends, self.shape, self.stride(), strict=False):
            first = 0 if start == -1 else whole_number("a start", start, 0, size - 1)
            last = size if end == -1 else whole_number("an end", end, first + 1, size)
            spans.append(slice(first, last))
            offset += first * stride
        return WholeMemoryTensor(self._comm, self._rows[tuple(spans)], self._stride, offset)

    def get_local_tensor(self, host_view: bool = False) -> tuple[torch.Tensor, int]:
        """This rank's rows, with no copy, and the number of the first."""
        return self._seen(self._rows.local("torch"), host_view), self._rows.local_range.start

    def get_global_tensor(self, host_view: bool = False) -> torch.Tensor:
        """All rows, with no copy. It must be continuous, or chunked at "cpu"."""
        return self._seen(self._rows.whole("torch"), host_view)

    def get_all_chunked_tensor(self, host_view: bool = False) -> list[torch.Tensor]:
        """Each rank's rows, with no copy. It must be continuous or chunked."""
        return [self._seen(chunk, host_view) for chunk in self._rows.chunks("torch")]

    def from_filelist(
        self, filelist: Names, round_robin_size: int = 0, file_format: str = "binary"
    ) -> None:
        """Fill it with the files' rows, joined in order.

        With ``round_robin_size``, the ranks take blocks of that many rows in turn.
        """
        _files.read(self._rows, self._survey(filelist, file_format), round_robin_size)

    def from_file_prefix(self, file_prefix: PathName, part_count: int | None = None) -> None:
        """What `to_file_prefix` wrote. By default there are as many parts as ranks."""
        _files.read(self._rows, self._survey_parts(file_prefix, part_count))

    def local_to_file(self, filename: PathName) -> None:
        """Each rank names a file of its own, which is replaced."""
        _files.write(self._rows, filename)

    def to_file_prefix(self, file_prefix: PathName) -> None:
        """Each rank replaces its own file, which `get_part_file_name` names."""
        rank, size = self._comm.get_rank(), self._comm.get_size()
        self.local_to_file(_listing.get_part_file_name(file_prefix, rank, size))

    def _survey(self, filelist: Names, file_format: str = "binary") -> RowFiles:
        width = max(self.shape[1:], default=0)
        return _listing.survey(self._comm._ctx, filelist, file_format, self.dtype, width)

    def _survey_parts(self, prefix: PathName, count: int | None) -> RowFiles:
        count = self._comm.get_size() if count is None else count
        return self._survey(_listing.get_part_file_list(prefix, count))

    def _seen(self, view: torch.Tensor, on_host: bool) -> torch.Tensor:
        if on_host and view.is_cuda:
            raise ValueError("rows at 'cuda' have no host view; leave host_view out, and copy")
        if on_host or view.device == self._device:
            return view
        if not (view.numel() and isinstance(self._rows, DistTensor)):
            return view.to(self._device)
        # The rows are pinned, so the GPU reaches them at the same addresses.
        count = (len(view) - 1) * view.stride(0) + max(view.shape[1:], default=1)
        gpu = self._rows.ctx.runtime.gpu
        data = arrays.view(view.data_ptr(), count * view.element_size(), view, gpu)
        values = arrays.ArrayDescription("torch", True, view.dtype, (count,)).rebuild(data)
        return values.as_strided(view.shape, view.stride())


def tensor_of(given: object) -> WholeMemoryTensor:
    if not isinstance(given, WholeMemoryTensor):
        raise TypeError(f"give a WholeMemoryTensor, not a {type(given).__name__}")
    return given


def moved(ids: Any, device: torch.device) -> Any:
    """What cannot be a tensor is left for the store, which raises on all ranks."""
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
    ctx = context_of(comm)
    check_consistent(ctx, lambda: check_place(memory_type, location))
    dtype = check_consistent(ctx, lambda: to_torch(as_dtype(dtype)))
    flat = (memory_type, location) == ("chunked", "cpu")  # WholeGraph gives a global view of that
    layout = "continuous" if flat else memory_type
    if partition is not None and not len(partition):
        partition = None
    with allocating(ctx, layout):
        rows = DistTensor(shape, dtype, layout, location, cache, partition=partition, ctx=ctx)
    comm._tensors.add(rows)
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
    """Zeros, in one or two dimensions. All ranks of ``comm`` call this together."""

    def read_sizes() -> tuple[int, ...]:
        # cuGraph-PyG gives the number of rows as a tensor.
        numbers = [size.tolist() if isinstance(size, torch.Tensor) else size for size in sizes]
        return tuple(whole_number("a size", number, 0) for number in numbers)

    def padded() -> tuple[int, ...]:
        shape = read_sizes()
        if len(shape) not in (1, 2):
            raise ValueError(f"a tensor has 1 or 2 sizes, not {shape}")
        if strides is None:
            return shape
        if len(strides) != len(shape) or strides[-1] != 1:
            raise ValueError(
                f"{shape} needs as many strides, of which the last is 1, not {strides}"
            )
        return shape[0], *(whole_number("a row's stride", strides[0], size) for size in shape[1:])

    shape = check_consistent(context_of(comm), padded)
    owner = allocate(comm, memory_type, memory_location, shape, dtype, tensor_entry_partition)
    unpadded = read_sizes()
    rows = owner if shape == unpadded else owner[:, : unpadded[1]]
    return WholeMemoryTensor(comm, rows, max(shape[1:], default=1), 0, owner)


def create_wholememory_tensor_from_filelist(
    comm: WholeMemoryCommunicator,
    memory_type: str,
    memory_location: str,
    filelist: Names,
    dtype: torch.dtype,
    last_dim_size: int | None = None,
    last_dim_strides: int = -1,
    tensor_entry_partition: Sequence[int] | None = None,
    file_format: str = "binary",
    expected_entry_count: int | None = None,
    expected_shape: Sequence[int] | None = None,
    fail_on_dtype_mismatch: bool = False,
) -> WholeMemoryTensor:
    """The files' rows, joined in order. A ``last_dim_size`` of 0 gives one dimension."""
    listing = _listing.survey(
        context_of(comm),
        filelist,
        file_format,
        dtype,
        last_dim_size,
        rows=expected_entry_count,
        shape=expected_shape,
        strict=fail_on_dtype_mismatch,
    )
    shape = listing.shape
    strides = None if last_dim_strides == -1 or len(shape) == 1 else (last_dim_strides, 1)
    tensor = create_wholememory_tensor(
        comm, memory_type, memory_location, shape, dtype, strides, tensor_entry_partition
    )
    assert tensor._owner is not None
    with closed_on_error(tensor._owner):
        _files.read(tensor._rows, listing)
    return tensor


def destroy_wholememory_tensor(wm_tensor: WholeMemoryTensor) -> None:
    """Free this rank's part, once no view of it is left. A sub-tensor ends only itself."""
    while wm_tensor._graphs:
        wm_tensor._graphs.popitem()[1].close()
    wm_tensor._rows.close()
    if wm_tensor._owner is not None:
        wm_tensor._owner.close()
