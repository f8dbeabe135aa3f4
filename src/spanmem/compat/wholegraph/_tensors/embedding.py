"""WholeGraph's embedding: a tensor with a cache, which an optimizer may train."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from spanmem.collectives.consistency import check_consistent
from spanmem.compat.wholegraph._files import listing as _listing
from spanmem.compat.wholegraph._files import rows as _files
from spanmem.compat.wholegraph._files.listing import Names
from spanmem.compat.wholegraph._files.round_robin import RoundRobin
from spanmem.compat.wholegraph._runtime.communicator import WholeMemoryCommunicator, context_of
from spanmem.compat.wholegraph._tensors.cache_policy import WholeMemoryCachePolicy, cache_for
from spanmem.compat.wholegraph._tensors.tensor import WholeMemoryTensor, allocate, moved
from spanmem.config import whole_number
from spanmem.memory.owner import closed_on_error
from spanmem.store.files.types import PathName
from spanmem.store.tensor import DistTensor
from spanmem.torch._embedding import Embedding
from spanmem.torch._optimizers import RowOptimizer


class WholeMemoryEmbedding:
    """`create_embedding` makes one. Ranks gather from it as they would from its tensor."""

    def __init__(
        self, _comm: WholeMemoryCommunicator, _rows: DistTensor, _turns: RoundRobin | None
    ) -> None:
        self._rows, self._turns = _rows, _turns
        self._tensor = WholeMemoryTensor(_comm, _rows[:])
        self._training: tuple[Embedding, RowOptimizer] | None = None
        self._states: dict[str, WholeMemoryTensor] = {}

    @property
    def shape(self) -> tuple[int, ...]:
        """Rows and width. With ``round_robin_size`` there may be more rows than were asked for."""
        return self._tensor.shape

    def dim(self) -> int:
        """Always 2."""
        return 2

    def need_grad(self) -> bool:
        """True until it is destroyed, as in WholeGraph."""
        return not self._rows.is_closed

    def gather(
        self, indice: torch.Tensor, *, is_training: bool = False, force_dtype: Any = None
    ) -> torch.Tensor:
        """If ``is_training``, the result is a leaf, whose ``grad`` is for `add_gradients`."""
        rows = self._rows.gather(self._placed(indice), dtype=force_dtype)
        return rows.requires_grad_() if is_training and rows.is_floating_point() else rows

    def add_gradients(self, indice: torch.Tensor, grad_outputs: torch.Tensor) -> None:
        """Both are kept, with no copy, until the next step. No other rank takes part."""
        self._trained()[0].add_gradients(self._placed(indice), grad_outputs)

    def apply_gradients(self, lr: float) -> None:
        """All ranks of its communicator call this together, with gradients or without."""
        optimizer = self._trained()[1]
        (group,) = optimizer.param_groups
        optimizer._check(group | {"lr": lr})
        group["lr"] = lr
        optimizer.step()

    def set_adjust_cache(self, adjust_cache: bool) -> None:
        """Changes nothing: a cache goes on admitting rows, and needs no other rank for that."""

    def writeback_all_cache(self) -> None:
        """Bring the tensor up to date. Where the cache holds writes, all ranks call this."""
        self._settle(drop=False)

    def drop_all_cache(self) -> None:
        """`writeback_all_cache`, and then empty the cache."""
        self._settle(drop=True)

    def get_embedding_tensor(self) -> WholeMemoryTensor:
        """Its gathers and scatters go through the cache, so they never meet a stale row."""
        return self._tensor

    def get_optimizer_state_names(self) -> list[str]:
        """WholeGraph's names for its optimizer's states. There are none until it has one."""
        return list(self._states)

    def get_optimizer_state(self, state_name: str) -> WholeMemoryTensor:
        """One of `get_optimizer_state_names`, with no copy. But views of "beta12t" are copies."""
        if state_name not in self._states:
            raise KeyError(f"no state {state_name!r}; it has {', '.join(self._states) or 'none'}")
        return self._states[state_name]

    def save(self, file_prefix: PathName) -> None:
        """A file a rank for the rows, and for each state. All ranks call this together."""
        for prefix, tensor in self._by_prefix(file_prefix):
            tensor.to_file_prefix(prefix)

    def load(
        self,
        file_prefix: PathName,
        *,
        ignore_embedding: bool = False,
        part_count: int | None = None,
    ) -> None:
        """What `save` wrote. Nothing changes unless all the files are there and fit."""
        wanted = self._by_prefix(file_prefix)[bool(ignore_embedding) :]
        found = [(each._rows, each._survey_parts(prefix, part_count)) for prefix, each in wanted]
        for rows, listing in found:
            _files.check_fit(rows, listing)
        for rows, listing in found:
            _files.read(rows, listing)

    def _by_prefix(self, prefix: PathName) -> list[tuple[str, WholeMemoryTensor]]:
        tensors = {"embedding_tensor": self._tensor, **self._states}
        return [(f"{os.fspath(prefix)}_{name}", tensor) for name, tensor in tensors.items()]

    def _placed(self, given: Any) -> Any:
        ids = moved(given, self._tensor._device)
        if self._turns and isinstance(ids, torch.Tensor) and not ids.is_floating_point():
            return self._turns.rows(ids, len(self._rows))
        return ids

    def _trained(self) -> tuple[Embedding, RowOptimizer]:
        if self._training is None:
            raise ValueError(
                "this embedding has no optimizer; give it to create_wholememory_optimizer()"
            )
        return self._training

    def _settle(self, drop: bool) -> None:
        store = self._rows.backend
        if store.cache:
            store.settle(alone=not store.cache.write_back, drop=drop)


class WholeMemoryEmbeddingModule(torch.nn.Module):  # type: ignore[misc]
    """Looks rows up. In training, ``backward`` keeps their gradients for the optimizer's step."""

    def __init__(self, wm_embedding: WholeMemoryEmbedding) -> None:
        super().__init__()
        self.wm_embedding = wm_embedding

    def forward(self, indice: torch.Tensor, force_dtype: Any = None) -> torch.Tensor:
        """`WholeMemoryEmbedding.gather`, with gradients in training if it has an optimizer."""
        embedding = self.wm_embedding
        if self.training and embedding._training:
            return embedding._training[0](embedding._placed(indice), force_dtype)
        return embedding.gather(indice, force_dtype=force_dtype)


def create_embedding(
    comm: WholeMemoryCommunicator,
    memory_type: str,
    memory_location: str,
    dtype: torch.dtype,
    sizes: Sequence[int],
    *,
    cache_policy: WholeMemoryCachePolicy | None = None,
    embedding_entry_partition: Sequence[int] | None = None,
    random_init: bool = False,
    gather_sms: int = -1,
    round_robin_size: int = 0,
) -> WholeMemoryEmbedding:
    """Zeros, or with ``random_init`` Xavier-uniform in each shard. All ranks call this together.

    With ``round_robin_size``, the ranks hold blocks of that many ids in turn, and the shape grows
    until they have equally many. ``gather_sms`` is ignored.
    """
    ctx = context_of(comm)

    def read() -> tuple[int, int, int]:
        if len(sizes) != 2:
            raise ValueError(f"an embedding has 2 sizes, not {tuple(sizes)}")
        if random_init and not getattr(dtype, "is_floating_point", True):
            raise TypeError(f"random_init needs floats, not {dtype}")
        rows, width = (whole_number("a size", size, 0) for size in sizes)
        return rows, width, whole_number("round_robin_size", round_robin_size, 0)

    rows, width, block = check_consistent(ctx, read, lambda found: f"round_robin_size={found[2]}")
    cache = check_consistent(ctx, lambda: cache_for(cache_policy, ctx, memory_type))
    partition = embedding_entry_partition
    if partition is not None and cache_policy is not None:
        warnings.warn("an embedding with a cache ignores its partition", stacklevel=2)
        partition = None
    if partition is not None and block:
        warnings.warn("an embedding with a partition ignores round_robin_size", stacklevel=2)
        block = 0
    turns = RoundRobin(block, ctx.size) if block and ctx.size > 1 else None
    shape = turns.count(rows) * ctx.size if turns else rows, width
    store = allocate(comm, memory_type, memory_location, shape, dtype, partition, cache)
    embedding = WholeMemoryEmbedding(comm, store, turns)
    if random_init:
        if (own := embedding._tensor.get_local_tensor()[0]).numel():
            torch.nn.init.xavier_uniform_(own)
        store.flush()
    return embedding


def create_embedding_from_filelist(
    comm: WholeMemoryCommunicator,
    memory_type: str,
    memory_location: str,
    filelist: Names,
    dtype: torch.dtype,
    last_dim_size: int | None = None,
    *,
    cache_policy: WholeMemoryCachePolicy | None = None,
    embedding_entry_partition: Sequence[int] | None = None,
    gather_sms: int = -1,
    round_robin_size: int = 0,
    file_format: str = "binary",
    expected_entry_count: int | None = None,
    expected_shape: Sequence[int] | None = None,
    fail_on_dtype_mismatch: bool = False,
) -> WholeMemoryEmbedding:
    """Id i has row i of the files, joined in order. All ranks call this together."""
    expected: dict[str, Any] = {"rows": expected_entry_count, "shape": expected_shape}
    expected["strict"] = fail_on_dtype_mismatch
    ctx = context_of(comm)
    listing = _listing.survey(ctx, filelist, file_format, dtype, last_dim_size, **expected)
    if len(listing.shape) == 1:
        raise ValueError("these files give one dimension; for an embedding, give last_dim_size=1")
    embedding = create_embedding(
        comm,
        memory_type,
        memory_location,
        dtype,
        listing.shape,
        cache_policy=cache_policy,
        embedding_entry_partition=embedding_entry_partition,
        round_robin_size=round_robin_size,
    )
    dealt = embedding._turns or (listing.is_parquet and embedding_entry_partition is None)
    with closed_on_error(embedding._rows) as rows:
        _files.read(rows, listing, round_robin_size if dealt else 0)
    return embedding


def destroy_embedding(wm_embedding: WholeMemoryEmbedding) -> None:
    """Free this rank's rows, cache and state, once no view of them is left."""
    if wm_embedding._training:
        wm_embedding._training[0].zero_grad()
    wm_embedding._rows.close()
