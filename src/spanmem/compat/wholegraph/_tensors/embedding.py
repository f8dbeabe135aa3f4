"""WholeGraph's embedding: a tensor with a cache, which an optimizer may train."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from spanmem.collectives.consistency import check_consistent
from spanmem.compat.wholegraph._files.listing import FileList, inspect_files
from spanmem.compat.wholegraph._files.round_robin import RoundRobin
from spanmem.compat.wholegraph._files.rows import check_files_fit, read_files
from spanmem.compat.wholegraph._runtime.communicator import WholeMemoryCommunicator, context_of
from spanmem.compat.wholegraph._tensors.cache_policy import WholeMemoryCachePolicy, cache_for
from spanmem.compat.wholegraph._tensors.tensor import WholeMemoryTensor, allocate, ids_on_device
from spanmem.config import whole_number
from spanmem.memory.owner import closed_on_error
from spanmem.store.files.types import PathName
from spanmem.store.tensor import DistTensor
from spanmem.torch._embedding import Embedding
from spanmem.torch._optimizers import RowOptimizer


@dataclass(frozen=True)
class EmbeddingTrainer:
    """The module and the optimizer of `spanmem.torch` that train a WholeGraph embedding's rows."""

    module: Embedding
    optimizer: RowOptimizer


class WholeMemoryEmbedding:
    """A tensor of rows to look up and train. `create_embedding` makes one.

    Ranks gather from it as they would from its tensor.
    """

    def __init__(
        self, _comm: WholeMemoryCommunicator, _rows: DistTensor, _round_robin: RoundRobin | None
    ) -> None:
        self.rows = _rows
        """Internal: the storage, which this embedding owns."""
        self.round_robin = _round_robin
        """Internal: maps ids to rows, unless id i is row i."""
        self.trainer: EmbeddingTrainer | None = None
        """Internal: what trains it, while it has an optimizer."""
        self.optimizer_states: dict[str, WholeMemoryTensor] = {}
        """Internal: the optimizer's states, by WholeGraph's names for them."""
        self._tensor = WholeMemoryTensor(_comm, _rows[:])

    @property
    def shape(self) -> tuple[int, ...]:
        """The rows and the width. ``round_robin_size`` may give more rows than were asked for."""
        return self._tensor.shape

    def dim(self) -> int:
        """Return the number of dimensions, which is always 2."""
        return 2

    def need_grad(self) -> bool:
        """Return True until it is destroyed, as in WholeGraph."""
        return not self.rows.is_closed

    def gather(
        self, indice: torch.Tensor, *, is_training: bool = False, force_dtype: Any = None
    ) -> torch.Tensor:
        """Return rows. If ``is_training``, they are a leaf with a ``grad`` for `add_gradients`."""
        rows = self.rows.gather(self.rows_of(indice), dtype=force_dtype)
        return rows.requires_grad_() if is_training and rows.is_floating_point() else rows

    def add_gradients(self, indice: torch.Tensor, grad_outputs: torch.Tensor) -> None:
        """Keep ids and gradients, with no copy, until the next step. No other rank takes part."""
        self._require_trainer().module.add_gradients(self.rows_of(indice), grad_outputs)

    def apply_gradients(self, lr: float) -> None:
        """Take a step. All ranks of its communicator call this, with gradients or without."""
        optimizer = self._require_trainer().optimizer
        (group,) = optimizer.param_groups
        optimizer.check_group(group | {"lr": lr})
        group["lr"] = lr
        optimizer.step()

    def set_adjust_cache(self, adjust_cache: bool) -> None:
        """Do nothing: a cache goes on admitting rows, and needs no other rank for that."""

    def writeback_all_cache(self) -> None:
        """Bring the tensor up to date. Where the cache holds writes, all ranks call this."""
        self._write_back(drop=False)

    def drop_all_cache(self) -> None:
        """Bring the tensor up to date, as `writeback_all_cache` does, and then empty the cache."""
        self._write_back(drop=True)

    def get_embedding_tensor(self) -> WholeMemoryTensor:
        """Return its tensor, whose gathers and scatters use the cache and so see no stale row."""
        return self._tensor

    def get_optimizer_state_names(self) -> list[str]:
        """Return WholeGraph's names for its optimizer's states, or none until it has one."""
        return list(self.optimizer_states)

    def get_optimizer_state(self, state_name: str) -> WholeMemoryTensor:
        """Return one of `get_optimizer_state_names` with no copy. Views of "beta12t" are copies."""
        if state_name not in self.optimizer_states:
            known = ", ".join(self.optimizer_states) or "none"
            raise KeyError(f"no state {state_name!r}; it has {known}")
        return self.optimizer_states[state_name]

    def save(self, file_prefix: PathName) -> None:
        """Write a file for each rank's rows, and one for each state. All ranks call this."""
        for prefix, tensor in self._tensors_by_prefix(file_prefix):
            tensor.to_file_prefix(prefix)

    def load(
        self,
        file_prefix: PathName,
        *,
        ignore_embedding: bool = False,
        part_count: int | None = None,
    ) -> None:
        """Read what `save` wrote. Nothing changes unless all the files are there and fit."""
        wanted = self._tensors_by_prefix(file_prefix)
        if ignore_embedding:
            wanted = wanted[1:]
        found = [(tensor, tensor.inspect_parts(prefix, part_count)) for prefix, tensor in wanted]
        for tensor, files in found:
            check_files_fit(tensor.rows, files)
        for tensor, files in found:
            read_files(tensor.rows, files)

    def _tensors_by_prefix(self, prefix: PathName) -> list[tuple[str, WholeMemoryTensor]]:
        """Return the rows and then each state, with the prefix of its files."""
        tensors = {"embedding_tensor": self._tensor, **self.optimizer_states}
        return [(f"{os.fspath(prefix)}_{name}", tensor) for name, tensor in tensors.items()]

    def rows_of(self, given: Any) -> Any:
        """Internal: return the row numbers of some ids, on the rank's device."""
        ids = ids_on_device(given, self._tensor.device)
        if self.round_robin and isinstance(ids, torch.Tensor) and not ids.is_floating_point():
            return self.round_robin.rows_of(ids, len(self.rows))
        return ids

    def _require_trainer(self) -> EmbeddingTrainer:
        if self.trainer is None:
            raise ValueError(
                "this embedding has no optimizer; give it to create_wholememory_optimizer()"
            )
        return self.trainer

    def _write_back(self, drop: bool) -> None:
        backend = self.rows.backend
        if backend.cache:
            backend.flush_caches(alone=not backend.cache.write_back, drop=drop)


class WholeMemoryEmbeddingModule(torch.nn.Module):  # type: ignore[misc]
    """Looks rows up. In training, ``backward`` keeps their gradients for the optimizer's step."""

    def __init__(self, wm_embedding: WholeMemoryEmbedding) -> None:
        super().__init__()
        self.wm_embedding = wm_embedding

    def forward(self, indice: torch.Tensor, force_dtype: Any = None) -> torch.Tensor:
        """Gather rows by index. In training they get gradients, if there is an optimizer."""
        embedding = self.wm_embedding
        if self.training and embedding.trainer:
            return embedding.trainer.module(embedding.rows_of(indice), force_dtype)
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
    """Return an embedding of zeros, or with ``random_init`` Xavier-uniform in each shard.

    All ranks call this together. With ``round_robin_size``, the ranks hold blocks of that many ids
    in turn, and the shape grows until they have equally many. ``gather_sms`` is ignored.
    """
    ctx = context_of(comm)

    def check_arguments() -> tuple[int, int, int]:
        if len(sizes) != 2:
            raise ValueError(f"an embedding has 2 sizes, not {tuple(sizes)}")
        if random_init and not getattr(dtype, "is_floating_point", True):
            raise TypeError(f"random_init needs floats, not {dtype}")
        rows, width = (whole_number("a size", size, 0) for size in sizes)
        return rows, width, whole_number("round_robin_size", round_robin_size, 0)

    rows, width, block_size = check_consistent(
        ctx, check_arguments, lambda checked: f"round_robin_size={checked[2]}"
    )
    cache = check_consistent(ctx, lambda: cache_for(cache_policy, ctx, memory_type))
    partition = embedding_entry_partition
    if partition is not None and cache_policy is not None:
        warnings.warn("an embedding with a cache ignores its partition", stacklevel=2)
        partition = None
    if partition is not None and block_size:
        warnings.warn("an embedding with a partition ignores round_robin_size", stacklevel=2)
        block_size = 0
    round_robin = None
    if block_size and ctx.size > 1:
        round_robin = RoundRobin(block_size, ctx.size)
        rows = round_robin.shard_length(rows) * ctx.size

    storage = allocate(comm, memory_type, memory_location, (rows, width), dtype, partition, cache)
    embedding = WholeMemoryEmbedding(comm, storage, round_robin)
    if random_init:
        shard, _ = embedding.get_embedding_tensor().get_local_tensor()
        if shard.numel():
            torch.nn.init.xavier_uniform_(shard)
        storage.flush()
    return embedding


def create_embedding_from_filelist(
    comm: WholeMemoryCommunicator,
    memory_type: str,
    memory_location: str,
    filelist: FileList,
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
    """Return an embedding whose id i has row i of the joined files. All ranks call this."""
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
    if len(files.shape) == 1:
        raise ValueError("these files give one dimension; for an embedding, give last_dim_size=1")
    embedding = create_embedding(
        comm,
        memory_type,
        memory_location,
        dtype,
        files.shape,
        cache_policy=cache_policy,
        embedding_entry_partition=embedding_entry_partition,
        round_robin_size=round_robin_size,
    )
    # One rank, or a partition, ignores round_robin_size. Parquet passes it on only to be refused.
    is_refused = files.is_parquet and embedding_entry_partition is None
    block_size = round_robin_size if embedding.round_robin or is_refused else 0
    with closed_on_error(embedding.rows) as rows:
        read_files(rows, files, block_size)
    return embedding


def destroy_embedding(wm_embedding: WholeMemoryEmbedding) -> None:
    """Free this rank's rows, cache and state, once no view of them is left."""
    if wm_embedding.trainer:
        wm_embedding.trainer.module.zero_grad()
    wm_embedding.rows.close()
