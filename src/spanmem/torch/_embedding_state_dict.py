"""An embedding's part in its model's ``state_dict()`` and ``load_state_dict()``."""

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from spanmem.collectives.consistency import on_all_ranks
from spanmem.store.kv import KVStore
from spanmem.torch._state_entries import kv, tensor

if TYPE_CHECKING:
    from spanmem.torch._embedding import Embedding

VERSION = 2
"""A state dict's metadata has this for each embedding. Those of version 1 have no rows."""

_NO_ROWS = (
    "the state dict that was loaded has no rows for this spanmem Embedding, so they are still "
    "untrained; call its restore() with the folder that its save() wrote, or make it with "
    "in_state_dict=False if its rows are right as they are"
)
_NOT_APPLIED = (
    "a checkpoint was read into this embedding's state dict, but not applied; call the model's "
    "load_state_dict() with it"
)


def export(embedding: "Embedding") -> Any:
    """No other rank takes part."""
    check_has_rows(embedding)
    store, faults = embedding.store, embedding._load_faults
    if isinstance(store, KVStore):
        return kv.export(store, ["rows"], lambda: faults.add(_NOT_APPLIED))
    return tensor.export(store)


def load(
    embedding: "Embedding",
    state_dict: Mapping[str, Any],
    prefix: str,
    metadata: Mapping[str, Any],
    _strict: bool,
    missing_keys: list[str],
    unexpected_keys: list[str],
    errors: list[str],
) -> None:
    """Take the arguments of ``_load_from_state_dict``. With rows to load, all ranks call this."""
    key = f"{prefix}weight"
    if key in unexpected_keys:  # torch has loaded the rest, and does not know of this one
        unexpected_keys.remove(key)
    if key in state_dict:
        try:
            _load_rows(embedding, state_dict[key])
        except ValueError as error:
            errors.append(f"for {key}, {error}")
    elif embedding.in_state_dict:
        if metadata.get("version") != 1 and not _is_strict():
            missing_keys.append(key)
        else:
            embedding._load_faults.add(_NO_ROWS)


def check_has_rows(embedding: "Embedding") -> None:
    """Raise unless the rows that a load left out have come from a checkpoint, before or since."""
    if embedding.store.backend.restored:
        embedding._load_faults.discard(_NO_ROWS)
    if _NO_ROWS in embedding._load_faults:
        raise RuntimeError(_NO_ROWS)


def check_loaded(embedding: "Embedding") -> None:
    """Raise if a load was begun, and has not given the rows or their optimizer state."""
    check_has_rows(embedding)
    if embedding._load_faults:
        raise RuntimeError(min(embedding._load_faults))


def _load_rows(embedding: "Embedding", saved: Any) -> None:
    store = embedding.store
    if isinstance(store, KVStore):
        on_all_ranks(store.ctx, lambda: kv.check(store, saved))
        kv.load_rows(store, saved)
        own_notes = dict(store.notes)
        store.notes.update(kv.notes_of(saved))
        embedding._reconcile_notes(own_notes)
    else:
        on_all_ranks(store.ctx, lambda: tensor.check(store, saved))
        tensor.load(store, saved)
    embedding._load_faults.difference_update([_NO_ROWS, _NOT_APPLIED])


def _is_strict() -> bool:
    """Find what the caller gave ``load_state_dict``, which tells every submodule True."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not torch.nn.Module.load_state_dict.__code__:
        frame = frame.f_back
    return frame is None or bool(frame.f_locals["strict"])
