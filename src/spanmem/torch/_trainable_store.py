"""The part of an `Embedding` that its optimizer and its state dict work on."""

import operator
from typing import Any

import torch

from spanmem.collectives.consistency import check_consistent
from spanmem.collectives.values import broadcast
from spanmem.config import whole_number
from spanmem.context import Context
from spanmem.store.backend.base import ROWS, RowInitializer
from spanmem.store.kernels.dtypes import TRAINABLE_DTYPES, RowType
from spanmem.store.kv import KVStore
from spanmem.store.tensor import DistTensor
from spanmem.torch._initializers import as_int64, make_initializer, unsaved_function
from spanmem.torch._patches import exclude_placeholders
from spanmem.torch._placeholder import PlaceholderParameter


class TrainableStore:
    """A store, with the parameter that stands for its rows and the way that new rows are made.

    All ranks make one together. An argument that is None comes from the store's notes, which keep
    what its last embedding had. A `DistTensor` is filled unless ``init`` is None.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        store: DistTensor | KVStore,
        init: Any,
        seed: Any,
        padding_idx: Any,
    ) -> None:
        self.store = store
        self.load_faults: set[str] = set()
        """Each says why a load has not given the rows. A lookup raises while there is one."""
        self.padding_idx: int | None = None
        self.initializer: RowInitializer | None = None

        notes = store.backend.notes
        earlier_init = notes.get("init", {})
        if init is None and isinstance(store, KVStore):
            had_function = earlier_init.get("function")
            init = unsaved_function if had_function else earlier_init.get("deviation", 1.0)
        if padding_idx is None:
            padding_idx = notes.get("padding_idx")
        if seed is None and init is not None:
            seed = earlier_init["seed"] if "seed" in earlier_init else _draw_seed(store.ctx)

        described_init = "a function" if callable(init) else init
        description = f"init={described_init}, seed={seed} and padding_idx={padding_idx}"
        check_consistent(
            store.ctx, lambda: self._take_arguments(init, seed, padding_idx), lambda _: description
        )
        self._write_notes(init, seed)

        exclude_placeholders()
        self.placeholder = PlaceholderParameter.of(module, store.backend)
        if self.initializer and isinstance(store, DistTensor):
            store.backend.fill(ROWS, self.initializer, like=self.placeholder)

    def _take_arguments(self, init: Any, seed: Any, padding_idx: Any) -> None:
        self.row_type = _checked_row_type(self.store)
        if padding_idx is not None:
            self.padding_idx = _checked_padding_id(self.store, padding_idx)
        if init is not None:
            seed = whole_number("seed", seed, 0)
            self.initializer = make_initializer(init, seed, self.row_type, self.padding_idx)

    def _write_notes(self, init: Any, seed: Any) -> None:
        """Note what a checkpoint must keep. Only a `KVStore` makes rows after it is loaded."""
        notes = self.store.backend.notes
        if self.padding_idx is not None:
            notes["padding_idx"] = self.padding_idx
        if not isinstance(self.store, KVStore):
            return
        if callable(init):
            notes["init"] = {"function": True}
        else:
            notes["init"] = {"deviation": float(init), "seed": int(seed)}

    def reconcile_notes(self, notes_before_load: dict[str, Any]) -> None:
        """After a load, keep this padding and function, but take the saved deviation and seed."""
        notes = self.store.notes
        notes.pop("padding_idx", None)
        if self.padding_idx is not None:
            notes["padding_idx"] = self.padding_idx
        if not isinstance(self.store, KVStore):
            return
        own_init = notes_before_load.get("init", {})
        saved_init = notes.get("init", {})
        if "deviation" in own_init and "deviation" in saved_init:
            self.initializer = make_initializer(
                saved_init["deviation"], saved_init["seed"], self.row_type, self.padding_idx
            )
        elif own_init:
            notes["init"] = own_init

    def without_padding(self, ids: torch.Tensor, grads: torch.Tensor) -> tuple[Any, Any]:
        """Return ids and gradients that leave the padding's row untrained."""
        if self.padding_idx is None:
            return ids, grads
        is_padding = ids == self.padding_idx
        if isinstance(self.store, DistTensor):
            return ids.masked_fill(is_padding, -1), grads
        return ids[~is_padding], grads[~is_padding]  # -1 is a key like any other


def _draw_seed(ctx: Context) -> int:
    """Return a number from rank 0's generator, so that ``torch.manual_seed`` governs the rows."""
    own = int(torch.randint(1 << 62, (), device="cpu"))
    return int(broadcast(own, ctx=ctx))


def _checked_row_type(store: DistTensor | KVStore) -> RowType:
    store.backend.check_open()
    row_type = store.backend.columns[ROWS].row_type
    if row_type.dtype not in TRAINABLE_DTYPES or len(row_type.shape) != 1 or not row_type.nbytes:
        raise TypeError(
            "an embedding's rows are vectors of float32, float16 or bfloat16, not "
            f"{row_type.shape} of {row_type.dtype}"
        )
    if not store.is_whole:
        raise ValueError("an embedding needs a whole store, not a part or a state of one")
    return row_type


def _checked_padding_id(store: DistTensor | KVStore, padding_idx: Any) -> int:
    """Return the padding's id. A negative one counts from a tensor's end, but is a plain key."""
    index = operator.index(padding_idx)
    if isinstance(store, KVStore):
        return as_int64(index)
    if not -len(store) <= index < len(store):
        raise ValueError(f"padding_idx is {index}, but the embedding has {len(store):,} rows")
    return index % len(store)
