"""`Embedding`: a module that looks rows up in a store, and keeps their gradients for a step."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NoReturn, Self

import torch

from spanmem.context import Context, check_joined, resolve_joined
from spanmem.memory.owner import closed_on_error
from spanmem.store.backend.base import ROWS
from spanmem.store.backend.operands import InputArray
from spanmem.store.files.types import PathName
from spanmem.store.kernels.dtypes import as_dtype, to_torch
from spanmem.store.kv import KVStore
from spanmem.store.tensor import DistTensor
from spanmem.torch import _embedding_state_dict, _wholegraph_files
from spanmem.torch._initializers import Init
from spanmem.torch._interop import tracing
from spanmem.torch._interop.device import device_of
from spanmem.torch._interop.private_api import current_backward_pass
from spanmem.torch._placeholder import NO_WEIGHT_TENSOR, EmbeddingLookup, WeightHandle
from spanmem.torch._trainable_store import TrainableStore


class Embedding(torch.nn.Module):  # type: ignore[misc]
    """Like ``torch.nn.Embedding``, with its rows in a `DistTensor` that all ranks share.

    ``init`` is the standard deviation of the rows, which depend only on ``seed`` (by default drawn
    by torch on rank 0) and their ids; or a function from ids to rows. The row of ``padding_idx``
    starts as zeros and gets no gradient. ``options`` are the tensor's.

    Its one parameter has no elements, and stands for the rows when a model is frozen, or its
    gradients are cleared, clipped or unscaled. Only spanmem's optimizers train the rows, and
    ``to()`` does not move them. ``state_dict()`` holds them, unless ``in_state_dict`` is False.
    Ranks call it as they would `DistTensor.gather`, with ``check``.
    """

    trainable_store: TrainableStore
    """Internal: the part of the module that optimizers and state dicts work on."""

    _version = _embedding_state_dict.VERSION

    def __init__(
        self,
        rows: int,
        width: int,
        *,
        padding_idx: int | None = None,
        dtype: Any = torch.float32,
        init: Init = 1.0,
        seed: int | None = None,
        check: bool = True,
        in_state_dict: bool = True,
        ctx: Context | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        ctx = resolve_joined(ctx)
        store = DistTensor((rows, width), to_torch(as_dtype(dtype)), ctx=ctx, **options)
        self.check = check
        self.in_state_dict = in_state_dict
        with closed_on_error(store):
            self._open(store, init, seed, padding_idx)

    @classmethod
    def from_store(
        cls,
        store: DistTensor | KVStore,
        init: Init | None = None,
        *,
        padding_idx: int | None = None,
        seed: int | None = None,
        check: bool = True,
        in_state_dict: bool = True,
    ) -> Self:
        """Make an embedding over a store. All ranks call this together.

        A tensor keeps its rows, unless ``init`` is given. In a `KVStore`, an unseen key gets a row
        from ``init`` in a lookup that trains, and zeros in any other. ``init``, ``seed`` and
        ``padding_idx`` are by default those that the store last had, or else the constructor's.
        """
        if not isinstance(store, DistTensor | KVStore):
            raise TypeError(
                f"an embedding needs a DistTensor or a KVStore, not a {type(store).__name__}"
            )
        check_joined(store.ctx)
        embedding: Self = cls.__new__(cls)
        torch.nn.Module.__init__(embedding)
        embedding.check = check
        embedding.in_state_dict = in_state_dict
        embedding._open(store, init, seed, padding_idx)
        return embedding

    @classmethod
    def load(
        cls,
        folder: PathName,
        *,
        optimizer_state: bool = True,
        init: Init | None = None,
        seed: int | None = None,
        check: bool = True,
        in_state_dict: bool = True,
        **options: Any,
    ) -> Self:
        """Load what `save` wrote, on any number of ranks. ``options`` are the store's.

        The first optimizer that is made for it goes on from the state that was saved. Without
        ``optimizer_state``, that takes no memory. ``init`` and ``seed`` are for a `KVStore`'s
        unseen keys.
        """
        from spanmem.store.files.checkpoints.folder import CheckpointReader

        ctx = resolve_joined(options.get("ctx"))
        saved = CheckpointReader(ctx, None, folder, options.get("filesystem"))
        has_keys = saved.manifest.kind == "kv"
        store_class = KVStore if has_keys else DistTensor
        store = store_class.load(folder, optimizer_state=optimizer_state, **options)
        with closed_on_error(store):
            store.reports_torch_dtype = True
            init = init if has_keys else None
            return cls.from_store(store, init, seed=seed, check=check, in_state_dict=in_state_dict)

    def _open(self, store: DistTensor | KVStore, init: Any, seed: Any, padding_idx: Any) -> None:
        self.store = store
        self.trainable_store = TrainableStore(self, store, init, seed, padding_idx)
        self.embedding_dim = self.trainable_store.row_type.shape[0]
        self.padding_idx = self.trainable_store.padding_idx
        self._device = device_of(store.ctx)
        self._parameters["weight"] = self.trainable_store.placeholder

    @property
    def weight(self) -> Any:
        """The rows' ``requires_grad``, ``grad``, ``shape``, ``dtype`` and ``device``: no tensor."""
        rows = self.store.local_count if isinstance(self.store, KVStore) else len(self.store)
        dtype = to_torch(self.store.numpy_dtype)
        return WeightHandle(self.trainable_store.placeholder, (rows, self.embedding_dim), dtype)

    def forward(self, ids: Any, dtype: Any = None) -> torch.Tensor:
        """Return the rows of ``ids``, on the rank's device. A tensor's negative ids give zeros."""
        tracing.check_not_recorded(ids)
        if torch.compiler.is_compiling():
            return torch.compiler.disable(Embedding.forward)(self, ids, dtype)
        trainable = self.trainable_store
        placeholder = trainable.placeholder
        if trainable.load_faults:
            _embedding_state_dict.check_loaded(trainable)
        weight = self._parameters["weight"]
        if weight is not placeholder and weight.numel():
            raise TypeError(NO_WEIGHT_TENSOR)  # torch.func.functional_call has put other rows there
        with contextlib.suppress(TypeError, ValueError):  # the store raises those, on all ranks
            ids = self._ids_on_device(ids)

        needs_gradient = placeholder.requires_grad and torch.is_grad_enabled()
        if not (needs_gradient and isinstance(ids, torch.Tensor)):
            return self._read(ids, dtype, insert=needs_gradient)
        if ids.is_cuda and torch.cuda.is_current_stream_capturing():
            tracing.refuse("a CUDA graph")
        kept_ids = ids.to(torch.int64, copy=True)  # the caller may reuse its own before the step
        read = partial(self._read, ids, dtype, insert=True)
        return EmbeddingLookup.apply(placeholder, read, partial(self._record_gradients, kept_ids))

    def add_gradients(self, ids: Any, grads: Any) -> None:
        """Do what ``backward`` does for the rows of ``ids``. No other rank takes part.

        Neither is copied, so change neither until the next step.
        """
        ids = self._ids_on_device(ids)
        grads = self._on_device(grads)
        if self.check and isinstance(self.store, DistTensor):
            self.store.backend.check_ids(ids)
        if ids.dtype is not torch.int64:
            ids = InputArray.of_ids(ids, self.store.backend.gpu).value.to(torch.int64)
        if grads.shape != (*ids.shape, self.embedding_dim) or not grads.is_floating_point():
            raise ValueError(
                f"the gradients must be floats of shape {(*ids.shape, self.embedding_dim)}, not "
                f"{grads.dtype} of {tuple(grads.shape)}"
            )
        placeholder = self.trainable_store.placeholder
        if placeholder.requires_grad:
            ids, grads = self.trainable_store.without_padding(ids, grads)
            placeholder.add_batches([placeholder.gradient.batch_of(ids, grads)])

    def save(self, folder: PathName, overwrite: bool = False, **options: Any) -> None:
        """Write a checkpoint of the rows and their state. All ranks call this together."""
        _embedding_state_dict.check_has_rows(self.trainable_store)
        self.store.save(folder, overwrite, **options)

    def restore(self, folder: PathName, **options: Any) -> None:
        """`load` in place. Its optimizer goes on from the state that was saved.

        All ranks call this together.
        """
        trainable = self.trainable_store
        notes_before_load = dict(self.store.notes)
        self.store.restore(folder, **options)
        trainable.placeholder.gradient.clear()
        trainable.reconcile_notes(notes_before_load)
        trainable.load_faults.clear()

    def to_parts(self, prefix: PathName, overwrite: bool = False) -> None:
        """Write the files that WholeGraph's embeddings load, with the optimizer's state.

        All ranks call this together.
        """
        _wholegraph_files.write(self.trainable_store, os.fspath(prefix), overwrite)

    def read_parts(self, prefix: PathName) -> None:
        """Read what WholeGraph's embeddings save. Make the optimizer first, for its state.

        All ranks call this together.
        """
        _wholegraph_files.read(self.trainable_store, os.fspath(prefix))

    def close(self) -> None:
        """Close the store, even one from `from_store`, and drop the gradients."""
        self.trainable_store.placeholder.gradient.clear()
        self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def extra_repr(self) -> str:
        """Describe the store, for ``repr()``."""
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.store!r}{padding}"

    def _ids_on_device(self, given: Any) -> torch.Tensor:
        if not isinstance(given, torch.Tensor):
            given = InputArray.of_ids(given, self.store.backend.gpu).value
        return self._on_device(given)

    def _on_device(self, values: Any) -> torch.Tensor:
        if isinstance(values, torch.Tensor) and values.device == self._device:
            return values
        return torch.as_tensor(values, device=self._device)

    def _read(self, ids: torch.Tensor, dtype: Any, insert: bool) -> torch.Tensor:
        """Look rows up. With ``insert``, a `KVStore` in training mode adds the keys it lacks."""
        if isinstance(self.store, DistTensor):
            return self.store.gather(ids, self.check, dtype=dtype)
        initializer = self.trainable_store.initializer if insert and self.training else None
        if initializer and current_backward_pass() is not None:
            initializer = _refuse_late_insertion
        rows, _ = self.store.backend.get(ROWS, ids, initializer)
        return rows if dtype is None else rows.to(dtype)

    def _record_gradients(self, ids: torch.Tensor, grads: torch.Tensor) -> None:
        trainable = self.trainable_store
        trainable.placeholder.record(*trainable.without_padding(ids, grads))

    # The rest is what torch.nn.Module and torch's tools call.

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        if self.in_state_dict:
            destination[f"{prefix}weight"] = _embedding_state_dict.export(self.trainable_store)
        with self._hiding_the_placeholder():
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Mapping[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Load the rows, if the state dict has them. All ranks then call this together."""
        with self._hiding_the_placeholder():
            super()._load_from_state_dict(
                state_dict,
                prefix,
                local_metadata,
                strict,
                missing_keys,
                unexpected_keys,
                error_msgs,
            )
        key = f"{prefix}weight"
        if key in unexpected_keys:  # torch has loaded the rest, and does not know of this one
            unexpected_keys.remove(key)
        if key in state_dict:
            try:
                _embedding_state_dict.load(self.trainable_store, state_dict[key])
            except ValueError as error:
                error_msgs.append(f"for {key}, {error}")
        elif self.in_state_dict:
            version = local_metadata.get("version")
            _embedding_state_dict.note_missing(self.trainable_store, key, version, missing_keys)

    def _apply(self, conversion: Callable[[Any], Any], recurse: bool = True) -> Self:
        self.trainable_store.placeholder.convert(conversion)
        with self._hiding_the_placeholder():
            super()._apply(conversion, recurse)
        return self

    @contextlib.contextmanager
    def _hiding_the_placeholder(self) -> Iterator[None]:
        """Leave torch to handle only the parameters and buffers that a subclass has added."""
        self._parameters["weight"] = None
        try:
            yield
        finally:
            self._parameters["weight"] = self.trainable_store.placeholder

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise TypeError(f"{NO_WEIGHT_TENSOR}. Tell FSDP to ignore its parameters()")
        if name == "padding_idx" and "trainable_store" in vars(self):
            self.trainable_store.padding_idx = value
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(
            "a spanmem Embedding cannot be copied or pickled, nor can a model that holds one, "
            "since the ranks share its rows; copy or save the model's state_dict() instead"
        )

    def __prepare_scriptable__(self) -> NoReturn:
        tracing.refuse("torch.jit.script")


def _refuse_late_insertion(*_: object) -> NoReturn:
    raise RuntimeError(
        "activation checkpointing looked up a new key under no_grad, where it gave zeros, and now "
        "repeats that with gradients; give checkpoint() use_reentrant=False"
    )
