"""A module that looks rows up in a store, and keeps their gradients for an optimizer."""

import contextlib
import os
import weakref
from typing import TYPE_CHECKING, Any, Self

import torch

from spanmem.collectives.values import broadcast
from spanmem.config import whole_number
from spanmem.context import Context, resolve
from spanmem.files.agreement import alike
from spanmem.memory.holder import closed_on_error
from spanmem.store.base import ROWS
from spanmem.store.dtypes import REALS, Form, as_dtype, to_torch
from spanmem.store.files.seams import Name
from spanmem.store.kv import KVStore
from spanmem.store.operands import Operand
from spanmem.store.tensor import DistTensor
from spanmem.torch import _wholegraph
from spanmem.torch._device import device_of
from spanmem.torch._gradients import Gradients, Lookup
from spanmem.torch._new_rows import Init, forgotten, maker

if TYPE_CHECKING:
    from spanmem.torch._optimizers import RowOptimizer


class Embedding(torch.nn.Module):  # type: ignore[misc]
    """Like ``torch.nn.Embedding``, with its rows in a `DistTensor` that all ranks share.

    ``init`` is the standard deviation of the rows, which depend only on ``seed`` (by default drawn
    by torch on rank 0) and their ids; or a function from ids to rows. ``options`` are the tensor's.

    The rows are no parameter. So DDP and dense optimizers leave them alone, ``to()`` does not move
    them, and ``state_dict()`` holds nothing of them: use `save`. Ranks call it as they would
    `DistTensor.gather`, with ``check``.
    """

    def __init__(
        self,
        rows: int,
        width: int,
        *,
        dtype: Any = torch.float32,
        init: Init = 1.0,
        seed: int | None = None,
        check: bool = True,
        ctx: Context | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        ctx = resolve(ctx)
        store = DistTensor((rows, width), to_torch(as_dtype(dtype)), ctx=ctx, **options)
        with closed_on_error(store):
            drawn = broadcast(int(torch.randint(1 << 62, ())), ctx=ctx) if seed is None else seed
            self._open(store, init, drawn, check)

    @classmethod
    def from_store(
        cls,
        store: DistTensor | KVStore,
        init: Init | None = None,
        *,
        seed: int | None = None,
        check: bool = True,
    ) -> Self:
        """All ranks call this together. A tensor keeps its rows, unless ``init`` is given.

        In a `KVStore`, an unseen key gets a row from ``init`` in training, and zeros in evaluation.
        ``init`` and ``seed`` are by default those that it last had, or else 1.0 and 0.
        """
        if not isinstance(store, DistTensor | KVStore):
            raise TypeError(
                f"an embedding needs a DistTensor or a KVStore, not a {type(store).__name__}"
            )
        embedding = cls.__new__(cls)
        torch.nn.Module.__init__(embedding)
        embedding._open(store, init, seed, check)
        return embedding

    @classmethod
    def load(
        cls,
        folder: Name,
        *,
        init: Init | None = None,
        seed: int | None = None,
        check: bool = True,
        **options: Any,
    ) -> Self:
        """What `save` wrote, on any number of ranks. ``options`` are the store's.

        The first optimizer that is made for it goes on from the state that was saved. ``init`` and
        ``seed`` are for a `KVStore`'s unseen keys.
        """
        from spanmem.store.files.checkpoint import Checkpoint

        saved = Checkpoint(resolve(options.get("ctx")), None, folder, options.get("filesystem"))
        keyed = saved.contents.kind == "kv"
        with closed_on_error((KVStore if keyed else DistTensor).load(folder, **options)) as store:
            store._in_torch = True
            return cls.from_store(store, init if keyed else None, seed=seed, check=check)

    def _open(self, store: DistTensor | KVStore, init: Any, seed: Any, check: bool) -> None:
        keyed, earlier = isinstance(store, KVStore), store._store.notes.get("init", {})
        if keyed and init is None:
            init = forgotten if earlier.get("function") else earlier.get("deviation", 1.0)
        seed = earlier.get("seed", 0) if seed is None else seed

        def read() -> Form:
            store._store.check_open()
            form = store._store.columns[ROWS].form
            if form.dtype not in REALS or len(form.shape) != 1 or not form.nbytes:
                raise TypeError(
                    "an embedding's rows are vectors of float32, float16 or bfloat16, not "
                    f"{form.shape} of {form.dtype}"
                )
            if not store._is_whole:
                raise ValueError("an embedding needs a whole store, not a part or a state of one")
            self._make = init is not None and maker(init, whole_number("seed", seed, 0), form)
            return form

        gist = f"init={'a function' if callable(init) else init} and seed={seed}"
        form = alike(store._ctx, read, lambda _: gist)
        self.store, self.check, self.embedding_dim = store, check, form.shape[0]
        self._device = device_of(store._ctx)
        self._anchor = torch.zeros((), device=self._device, requires_grad=True)
        self._gradients = Gradients(self._device, self.embedding_dim)
        self._optimizer: weakref.ref[RowOptimizer] | None = None
        if keyed:
            drawn = {} if callable(init) else {"deviation": float(init), "seed": int(seed)}
            store._notes["init"] = drawn or {"function": True}
        if self._make and isinstance(store, DistTensor):
            store._store.fill(ROWS, self._make, self._anchor)

    def forward(self, ids: Any, dtype: Any = None) -> torch.Tensor:
        """A row for each of ``ids``, on the rank's device. A tensor's negative ids give zeros."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.forward)(ids, dtype)
        with contextlib.suppress(TypeError, ValueError):  # the store raises those, on all ranks
            ids = self._ids(ids)
        if not isinstance(ids, torch.Tensor):
            return self._read(ids, dtype)
        if not (self._anchor.requires_grad and torch.is_grad_enabled()):
            return self._read(ids, dtype)
        kept = ids.to(torch.int64, copy=True)  # the caller may reuse its own before the step
        return Lookup.apply(self._anchor, kept, lambda: self._read(ids, dtype), self._keep)

    def add_gradients(self, ids: Any, grads: Any) -> None:
        """What ``backward`` does for the rows of ``ids``, with no copy: change neither until the
        next step. No other rank takes part.
        """
        ids, grads = self._ids(ids), self._here(grads)
        if self.check and isinstance(self.store, DistTensor):
            self.store._store.check_ids(ids)
        if ids.dtype is not torch.int64:
            ids = Operand.of_ids(ids, self.store._store.gpu).value.to(torch.int64)
        if grads.shape != (*ids.shape, self.embedding_dim) or not grads.is_floating_point():
            raise ValueError(
                f"the gradients must be floats of shape {(*ids.shape, self.embedding_dim)}, not "
                f"{grads.dtype} of {tuple(grads.shape)}"
            )
        self._keep(ids, grads)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """False freezes the rows. Call it on the embedding, not on a module that holds it."""
        self._anchor.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients that wait for a step. A module that holds it does not call this."""
        self._gradients.clear()

    def save(self, folder: Name, overwrite: bool = False, **options: Any) -> None:
        """A checkpoint of the rows and their optimizer state. All ranks call this together."""
        self.store.save(folder, overwrite, **options)

    def restore(self, folder: Name, **options: Any) -> None:
        """`load` in place. Its optimizer goes on from the state that was saved.

        All ranks call this together.
        """
        ours = self.store._notes.get("init")
        self.store.restore(folder, **options)
        self._gradients.clear()
        if isinstance(self.store, KVStore) and ours:
            saved = self.store._notes.get("init", {})
            if "deviation" in ours and "deviation" in saved:
                self._make = maker(saved["deviation"], saved["seed"], self.store._form)
            else:
                self.store._notes["init"] = ours

    def to_parts(self, prefix: Name, overwrite: bool = False) -> None:
        """The files that WholeGraph's embeddings load, with the state of this one's optimizer.

        All ranks call this together.
        """
        _wholegraph.write(self, os.fspath(prefix), overwrite)

    def read_parts(self, prefix: Name) -> None:
        """The files that WholeGraph's embeddings save. Make the optimizer first, for its state.

        All ranks call this together.
        """
        _wholegraph.read(self, os.fspath(prefix))

    def close(self) -> None:
        """Close the store, even one from `from_store`, and drop the gradients."""
        self._gradients.clear()
        self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def extra_repr(self) -> str:
        """The store, for ``repr()``."""
        return repr(self.store)

    def _ids(self, given: Any) -> torch.Tensor:
        if not isinstance(given, torch.Tensor):
            given = Operand.of_ids(given, self.store._store.gpu).value
        return self._here(given)

    def _here(self, values: Any) -> torch.Tensor:
        if isinstance(values, torch.Tensor) and values.device == self._device:
            return values
        return torch.as_tensor(values, device=self._device)

    def _read(self, ids: torch.Tensor, dtype: Any) -> torch.Tensor:
        if isinstance(self.store, DistTensor):
            return self.store.gather(ids, self.check, dtype=dtype)
        rows = self.store._store.get(ROWS, ids, (self.training and self._make) or None)[0]
        return rows if dtype is None else rows.to(dtype)

    def _trainer(self) -> "RowOptimizer | None":
        return self._optimizer() if self._optimizer else None

    def _keep(self, ids: torch.Tensor, grads: torch.Tensor) -> None:
        if self._trainer():  # or they would pile up for ever
            self._gradients.add(ids, grads)
