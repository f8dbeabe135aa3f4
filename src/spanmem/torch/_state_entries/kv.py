"""Turns a `KVStore` into an entry of a state dict, and loads it from one.

``torch.distributed.checkpoint`` loads only the entries that a state dict has already, and only
tensors of the size that they have there. A store's keys fit neither rule. So the entry has a fixed
number of slots, which the ranks divide among them, and each slot holds any number of keys as a
plain object. Whichever rank loads a slot sends its keys to their owners.
"""

import json
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from spanmem.collectives.row_ranges import even_share
from spanmem.device.arrays import Array
from spanmem.store.backend.base import ROWS, RowInitializer
from spanmem.store.backend.operands import rows_as_library
from spanmem.store.files.batching import in_lockstep
from spanmem.store.kernels.dtypes import INT64_ROW, to_torch
from spanmem.store.kv import KVStore
from spanmem.torch._state_entries.sharded import ShardedRows, rows_of

_SLOTS = 256

_KeyBatch = tuple[torch.Tensor, ...]
"""Some keys, and then their rows in each column. A slot holds a tuple of these."""


class _KeySlots(dict[str, Any]):
    """The slots of an entry. It calls ``on_replace`` when a checkpoint is read into one.

    The store does not see such a load, as it would through a tensor's view.
    """

    on_replace: Callable[[], None]

    def __setitem__(self, slot: str, batches: Any) -> None:
        self.on_replace()
        super().__setitem__(slot, batches)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # By default, torch.load takes an OrderedDict and no other class of dict.
        return OrderedDict, (), None, None, iter(self.items())


def export(store: KVStore, names: Sequence[str], on_replace: Callable[[], None]) -> dict[str, Any]:
    """Return an entry with host copies of this rank's keys and columns. No other rank helps."""
    own_slots = _own_slots(store)
    row_types = [INT64_ROW, *(store.backend.columns[name].row_type for name in names)]
    batches = []
    for arrays in store.backend.iter_local(names):
        if len(arrays[0]):
            typed = zip(arrays, row_types, strict=True)
            batches.append(tuple(rows_as_library(array, each, "torch") for array, each in typed))

    # All of a rank's keys go in its first slot.
    by_slot: dict[str, tuple[_KeyBatch, ...]] = {str(slot): () for slot in own_slots}
    by_slot[str(own_slots[0])] = tuple(batches)
    slots = _KeySlots(by_slot)
    slots.on_replace = on_replace
    # On several ranks, the counts make torch.save raise, where it would write one rank's share.
    counts = torch.tensor([_count_keys(each) for each in slots.values()], device="cpu")
    return {
        "columns": json.dumps(list(names)),
        "notes": json.dumps(store.notes),
        "key_counts": counts if store.ctx.size == 1 else ShardedRows(counts, own_slots, _SLOTS),
        "slots": slots,
    }


def columns_of(entry: Mapping[str, Any]) -> list[str]:
    return list(json.loads(entry["columns"]))


def notes_of(entry: Mapping[str, Any]) -> dict[str, Any]:
    return dict(json.loads(entry["notes"]))


def check(store: KVStore, entry: object) -> None:
    """Raise ValueError unless this is what `export` gave for a store of the same width."""
    if not isinstance(entry, Mapping) or "key_counts" not in entry:
        raise ValueError("this embedding is over a KVStore, but the state dict has no keys")
    expected = int(rows_of(entry["key_counts"], _own_slots(store)).sum())
    found = _count_keys(_own_batches(store, entry))
    if found != expected:
        raise ValueError(
            f"the state dict should have {expected:,} keys for this rank, but has {found:,}; "
            "load it as state_dict() or torch.distributed.checkpoint gave it"
        )
    names = columns_of(entry)
    for _, *columns in _own_batches(store, entry):
        for name, rows in zip(names, columns, strict=True):
            if name != "step" and rows.shape[1] != store.width:
                raise ValueError(
                    f"size mismatch: the state dict has rows of {rows.shape[1]} values, but the "
                    f"embedding needs {store.width}"
                )


def load_rows(store: KVStore, entry: Mapping[str, Any]) -> None:
    """Leave just the saved keys and rows. All ranks call this together.

    Keys that stay keep their optimizer state, which may have been loaded first.
    """
    had_keys = store.count() > 0
    _for_each_batch(store, entry, store.backend.put)
    if had_keys:
        _delete_unsaved_keys(store, entry)


def _delete_unsaved_keys(store: KVStore, entry: Mapping[str, Any]) -> None:
    with KVStore(1, np.bool_, ctx=store.ctx) as saved_keys:

        def remember(keys: torch.Tensor, _: object) -> None:
            saved_keys.put(keys, torch.ones(len(keys), 1, dtype=torch.bool, device="cpu"))

        def delete_unless_saved(keys: Array) -> None:
            _, is_saved = saved_keys.get(keys)
            store.delete(keys[~is_saved])

        _for_each_batch(store, entry, remember)
        own_keys = (keys.reshape(-1) for (keys,) in store.backend.iter_local([]))
        in_lockstep(store.ctx, own_keys, np.empty(0, np.int64), delete_unless_saved)


def load_states(
    store: KVStore, entry: Mapping[str, Any], initializer: RowInitializer | None
) -> None:
    """Write the saved states, after giving absent keys new rows. All ranks call this together."""

    def put(keys: torch.Tensor, columns: Mapping[str, torch.Tensor]) -> None:
        store.backend.get(ROWS, keys, initializer)
        store.backend.put(keys, columns)

    _for_each_batch(store, entry, put)


def _for_each_batch(
    store: KVStore,
    entry: Mapping[str, Any],
    consume: Callable[[torch.Tensor, Mapping[str, torch.Tensor]], object],
) -> None:
    """Call ``consume`` equally often on all ranks, with keys and columns of the store's dtypes."""
    row_types = {name: store.backend.columns[name].row_type for name in columns_of(entry)}

    def consume_on_host(batch: _KeyBatch) -> None:
        keys, *columns = batch
        converted = {
            name: rows.to("cpu", to_torch(row_types[name].dtype))
            for name, rows in zip(row_types, columns, strict=True)
        }
        consume(keys.cpu(), converted)

    no_keys = torch.empty(0, dtype=torch.int64)
    no_rows = [torch.empty(0, *row_type.shape) for row_type in row_types.values()]
    in_lockstep(store.ctx, _own_batches(store, entry), (no_keys, *no_rows), consume_on_host)


def _own_slots(store: KVStore) -> range:
    ctx = store.ctx
    if ctx.size > _SLOTS:
        raise ValueError(
            f"a state dict holds a KVStore of at most {_SLOTS} ranks; make the embedding with "
            "in_state_dict=False, and call its save()"
        )
    return even_share(_SLOTS, ctx.rank, ctx.size)


def _own_batches(store: KVStore, entry: Mapping[str, Any]) -> Generator[_KeyBatch]:
    for slot in _own_slots(store):
        yield from entry.get("slots", {}).get(str(slot), ())  # torch may have dropped empty ones


def _count_keys(batches: Iterable[_KeyBatch]) -> int:
    return sum(len(batch[0]) for batch in batches)
