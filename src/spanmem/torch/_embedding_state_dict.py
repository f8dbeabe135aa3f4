"""An embedding's part in its model's ``state_dict()`` and ``load_state_dict()``.

A load that leaves the rows untrained adds a fault to the embedding, whose next lookup then raises.
"""

from typing import Any

from spanmem.collectives.consistency import on_all_ranks
from spanmem.store.backend.base import ROWS
from spanmem.store.kv import KVStore
from spanmem.torch._interop.private_api import is_loading_strictly
from spanmem.torch._state_entries import kv as kv_entry
from spanmem.torch._state_entries import tensor as tensor_entry
from spanmem.torch._trainable_store import TrainableStore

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


def export(trainable: TrainableStore) -> Any:
    """Return the entry for the rows. No other rank takes part."""
    check_has_rows(trainable)
    store = trainable.store
    if isinstance(store, KVStore):
        faults = trainable.load_faults
        return kv_entry.export(store, [ROWS], on_replace=lambda: faults.add(_NOT_APPLIED))
    return tensor_entry.export(store)


def load(trainable: TrainableStore, entry: Any) -> None:
    """Replace the rows, or raise ValueError if the entry does not fit. All ranks call this."""
    store = trainable.store
    if isinstance(store, KVStore):
        on_all_ranks(store.ctx, lambda: kv_entry.check(store, entry))
        kv_entry.load_rows(store, entry)
        notes_before_load = dict(store.notes)
        store.notes.update(kv_entry.notes_of(entry))
        trainable.reconcile_notes(notes_before_load)
    else:
        on_all_ranks(store.ctx, lambda: tensor_entry.check(store, entry))
        tensor_entry.load(store, entry)
    trainable.load_faults.difference_update([_NO_ROWS, _NOT_APPLIED])


def note_missing(
    trainable: TrainableStore, key: str, version: int | None, missing_keys: list[str]
) -> None:
    """Handle a state dict with no rows.

    Only a caller who gave ``strict=False`` finds the key among the missing ones. Otherwise the
    load succeeds, since ``restore`` may still give the rows, and lookups raise until it has.
    """
    if version != 1 and not is_loading_strictly():
        missing_keys.append(key)
    else:
        trainable.load_faults.add(_NO_ROWS)


def check_has_rows(trainable: TrainableStore) -> None:
    """Raise unless the rows that a load left out have come from a checkpoint, before or since."""
    if trainable.store.backend.restored:
        trainable.load_faults.discard(_NO_ROWS)
    if _NO_ROWS in trainable.load_faults:
        raise RuntimeError(_NO_ROWS)


def check_loaded(trainable: TrainableStore) -> None:
    """Raise if a load was begun, and has not given the rows or their optimizer state."""
    check_has_rows(trainable)
    if trainable.load_faults:
        raise RuntimeError(min(trainable.load_faults))
