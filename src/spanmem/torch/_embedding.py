"""A module that looks rows up in a store, and keeps their gradients for an optimizer."""

import contextlib
import operator
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn, Self

import torch

from spanmem.collectives.consistency import check_consistent
from spanmem.collectives.values import broadcast
from spanmem.config import whole_number
from spanmem.context import Context, check_joined, resolve_joined
from spanmem.memory.owner import closed_on_error
from spanmem.store.backend.base import ROWS, RowInitializer
from spanmem.store.backend.operands import InputArray
from spanmem.store.files.types import PathName
from spanmem.store.kernels.dtypes import TRAINABLE_DTYPES, RowType, as_dtype, to_torch
from spanmem.store.kv import KVStore
from spanmem.store.tensor import DistTensor
from spanmem.torch import _embedding_state_dict, _wholegraph_files
from spanmem.torch._initializers import Init, as_int64, maker, unsaved_function
from spanmem.torch._interop import tracing
from spanmem.torch._interop.device import device_of
from spanmem.torch._patches import exclude_stand_ins
from spanmem.torch._placeholder import (
    NO_WEIGHT_TENSOR,
    EmbeddingLookup,
    PlaceholderParameter,
    WeightHandle,
    backward_pass,
)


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
        self.check, self.in_state_dict = check, in_state_dict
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
        embedding = cls.__new__(cls)
        torch.nn.Module.__init__(embedding)
        embedding.check, embedding.in_state_dict = check, in_state_dict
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
        keyed = CheckpointReader(ctx, None, folder, options.get("filesystem")).manifest.kind == "kv"
        kind = KVStore if keyed else DistTensor
        store = kind.load(folder, optimizer_state=optimizer_state, **options)
        with closed_on_error(store):
            store.reports_torch_dtype = True
            init = init if keyed else None
            return cls.from_store(store, init, seed=seed, check=check, in_state_dict=in_state_dict)

    def _open(self, store: DistTensor | KVStore, init: Any, seed: Any, padding_idx: Any) -> None:
        keyed, notes = isinstance(store, KVStore), store.backend.notes
        earlier = notes.get("init", {})
        if keyed and init is None:
            init = unsaved_function if earlier.get("function") else earlier.get("deviation", 1.0)
        if padding_idx is None:
            padding_idx = notes.get("padding_idx")
        if seed is None and init is not None:
            seed = earlier["seed"] if "seed" in earlier else _draw_seed(store.ctx)
        self.store = store

        def read_arguments() -> None:
            form = _row_form(store)
            self.embedding_dim = form.shape[0]
            self.padding_idx = None if padding_idx is None else _padding_id(store, padding_idx)
            self._make: RowInitializer | None = None
            if init is not None:
                self._make = maker(init, whole_number("seed", seed, 0), form, self.padding_idx)

        described = "a function" if callable(init) else init
        gist = f"init={described}, seed={seed} and padding_idx={padding_idx}"
        check_consistent(store.ctx, read_arguments, lambda _: gist)
        if self.padding_idx is not None:
            notes["padding_idx"] = self.padding_idx
        if keyed and callable(init):
            notes["init"] = {"function": True}
        elif keyed:
            notes["init"] = {"deviation": float(init), "seed": int(seed)}

        exclude_stand_ins()
        self._device = device_of(store.ctx)
        self._load_faults: set[str] = set()
        """Each says why a load has not given the rows. A lookup raises while there is one."""
        # Assigning a parameter would register it under that name too.
        self.__dict__["_stand_in"] = self._parameters["weight"] = PlaceholderParameter.of(self)
        if self._make and isinstance(store, DistTensor):
            store.backend.fill(ROWS, self._make, self._stand_in)

    @property
    def weight(self) -> Any:
        """The rows' ``requires_grad``, ``grad``, ``shape``, ``dtype`` and ``device``: no tensor."""
        rows = self.store.local_count if isinstance(self.store, KVStore) else len(self.store)
        return WeightHandle(
            self._stand_in, (rows, self.embedding_dim), to_torch(self.store.numpy_dtype)
        )

    def forward(self, ids: Any, dtype: Any = None) -> torch.Tensor:
        """Give the rows of ``ids``, on the rank's device. A tensor's negative ids give zeros."""
        tracing.check_not_recorded(ids)
        if torch.compiler.is_compiling():
            return torch.compiler.disable(Embedding.forward)(self, ids, dtype)
        if self._load_faults:
            _embedding_state_dict.check_loaded(self)
        if self._parameters["weight"] is not self._stand_in and self._parameters["weight"].numel():
            raise TypeError(NO_WEIGHT_TENSOR)  # torch.func.functional_call has put other rows there
        with contextlib.suppress(TypeError, ValueError):  # the store raises those, on all ranks
            ids = self._ids(ids)
        needs_gradient = self._stand_in.requires_grad and torch.is_grad_enabled()
        if not (needs_gradient and isinstance(ids, torch.Tensor)):
            return self._read(ids, dtype, insert=needs_gradient)
        if ids.is_cuda and torch.cuda.is_current_stream_capturing():
            tracing.refuse("a CUDA graph")
        kept = ids.to(torch.int64, copy=True)  # the caller may reuse its own before the step
        read = partial(self._read, ids, dtype, insert=True)
        return EmbeddingLookup.apply(self._stand_in, read, partial(self._record_gradients, kept))

    def add_gradients(self, ids: Any, grads: Any) -> None:
        """Do what ``backward`` does for the rows of ``ids``. No other rank takes part.

        Neither is copied, so change neither until the next step.
        """
        ids, grads = self._ids(ids), self._here(grads)
        if self.check and isinstance(self.store, DistTensor):
            self.store.backend.check_ids(ids)
        if ids.dtype is not torch.int64:
            ids = InputArray.of_ids(ids, self.store.backend.gpu).value.to(torch.int64)
        if grads.shape != (*ids.shape, self.embedding_dim) or not grads.is_floating_point():
            raise ValueError(
                f"the gradients must be floats of shape {(*ids.shape, self.embedding_dim)}, not "
                f"{grads.dtype} of {tuple(grads.shape)}"
            )
        stand_in = self._stand_in
        if stand_in.requires_grad:
            stand_in.add([stand_in.gradient.batch_of(*self._without_padding(ids, grads))])

    def save(self, folder: PathName, overwrite: bool = False, **options: Any) -> None:
        """Write a checkpoint of the rows and their state. All ranks call this together."""
        _embedding_state_dict.check_has_rows(self)
        self.store.save(folder, overwrite, **options)

    def restore(self, folder: PathName, **options: Any) -> None:
        """`load` in place. Its optimizer goes on from the state that was saved.

        All ranks call this together.
        """
        own_notes = dict(self.store.notes)
        self.store.restore(folder, **options)
        self._stand_in.gradient.clear()
        self._reconcile_notes(own_notes)
        self._load_faults.clear()

    def to_parts(self, prefix: PathName, overwrite: bool = False) -> None:
        """Write the files that WholeGraph's embeddings load, with the optimizer's state.

        All ranks call this together.
        """
        _wholegraph_files.write(self, os.fspath(prefix), overwrite)

    def read_parts(self, prefix: PathName) -> None:
        """Read what WholeGraph's embeddings save. Make the optimizer first, for its state.

        All ranks call this together.
        """
        _wholegraph_files.read(self, os.fspath(prefix))

    def close(self) -> None:
        """Close the store, even one from `from_store`, and drop the gradients."""
        self._stand_in.gradient.clear()
        self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def extra_repr(self) -> str:
        """Describe the store, for ``repr()``."""
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.store!r}{padding}"

    # What torch.nn.Module calls.

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        if self.in_state_dict:
            destination[f"{prefix}weight"] = _embedding_state_dict.export(self)
        with self._hiding_the_stand_in():
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        with self._hiding_the_stand_in():
            super()._load_from_state_dict(*arguments)
        _embedding_state_dict.load(self, *arguments)

    def _apply(self, conversion: Callable[[Any], Any], recurse: bool = True) -> Self:
        self._stand_in.convert(conversion)
        with self._hiding_the_stand_in():
            super()._apply(conversion, recurse)
        return self

    @contextlib.contextmanager
    def _hiding_the_stand_in(self) -> Iterator[None]:
        """Leave torch to handle only the parameters and buffers that a subclass has added."""
        self._parameters["weight"] = None
        try:
            yield
        finally:
            self._parameters["weight"] = self._stand_in

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise TypeError(f"{NO_WEIGHT_TENSOR}. Tell FSDP to ignore its parameters()")
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(
            "a spanmem Embedding cannot be copied or pickled, nor can a model that holds one, "
            "since the ranks share its rows; copy or save the model's state_dict() instead"
        )

    def __prepare_scriptable__(self) -> NoReturn:
        tracing.refuse("torch.jit.script")

    def _ids(self, given: Any) -> torch.Tensor:
        if not isinstance(given, torch.Tensor):
            given = InputArray.of_ids(given, self.store.backend.gpu).value
        return self._here(given)

    def _here(self, values: Any) -> torch.Tensor:
        if isinstance(values, torch.Tensor) and values.device == self._device:
            return values
        return torch.as_tensor(values, device=self._device)

    def _read(self, ids: torch.Tensor, dtype: Any, insert: bool) -> torch.Tensor:
        if isinstance(self.store, DistTensor):
            return self.store.gather(ids, self.check, dtype=dtype)
        make = self._make if insert and self.training else None
        if make and backward_pass() is not None:
            make = _refuse_late_insertion
        rows = self.store.backend.get(ROWS, ids, make)[0]
        return rows if dtype is None else rows.to(dtype)

    def _record_gradients(self, ids: torch.Tensor, grads: torch.Tensor) -> None:
        self._stand_in.record(*self._without_padding(ids, grads))

    def _without_padding(self, ids: torch.Tensor, grads: torch.Tensor) -> tuple[Any, Any]:
        if self.padding_idx is None:
            return ids, grads
        is_padding = ids == self.padding_idx
        if isinstance(self.store, DistTensor):
            return ids.masked_fill(is_padding, -1), grads
        return ids[~is_padding], grads[~is_padding]  # -1 is a key like any other

    def _reconcile_notes(self, own_notes: dict[str, Any]) -> None:
        """After a load, keep its padding and function, but take the saved deviation and seed."""
        notes = self.store.notes
        notes.pop("padding_idx", None)
        if self.padding_idx is not None:
            notes["padding_idx"] = self.padding_idx
        if not isinstance(self.store, KVStore):
            return
        own_init, saved_init = own_notes.get("init", {}), notes.get("init", {})
        if "deviation" in own_init and "deviation" in saved_init:
            deviation, seed = saved_init["deviation"], saved_init["seed"]
            self._make = maker(deviation, seed, self.store._form, self.padding_idx)
        elif own_init:
            notes["init"] = own_init


def _draw_seed(ctx: Context) -> int:
    return int(broadcast(int(torch.randint(1 << 62, (), device="cpu")), ctx=ctx))


def _refuse_late_insertion(*_: object) -> NoReturn:
    raise RuntimeError(
        "activation checkpointing looked up a new key under no_grad, where it gave zeros, and now "
        "repeats that with gradients; give checkpoint() use_reentrant=False"
    )


def _row_form(store: DistTensor | KVStore) -> RowType:
    store.backend.check_open()
    form = store.backend.columns[ROWS].form
    if form.dtype not in TRAINABLE_DTYPES or len(form.shape) != 1 or not form.nbytes:
        raise TypeError(
            "an embedding's rows are vectors of float32, float16 or bfloat16, not "
            f"{form.shape} of {form.dtype}"
        )
    if not store.is_whole:
        raise ValueError("an embedding needs a whole store, not a part or a state of one")
    return form


def _padding_id(store: DistTensor | KVStore, padding_idx: Any) -> int:
    """As in torch, a negative one counts from a tensor's end. In a `KVStore` it is a key."""
    index = operator.index(padding_idx)
    if isinstance(store, KVStore):
        return as_int64(index)
    if not -len(store) <= index < len(store):
        raise ValueError(f"padding_idx is {index}, but the embedding has {len(store):,} rows")
    return index % len(store)
