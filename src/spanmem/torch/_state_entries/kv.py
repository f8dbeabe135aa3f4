"""A `KVStore` as an entry of a state dict.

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
from spanmem.store.backend.operands import as_library
from spanmem.store.files.batching import in_rounds
from spanmem.store.kernels.dtypes import INT64, RowType, to_torch
from spanmem.store.kv import KVStore
from spanmem.torch._state_entries.sharded import ShardedRows, rows_of

_SLOTS = 256
_KEYS = RowType(INT64, ())

Block = tuple[torch.Tensor, ...]
"""Some keys, and then their rows in each column."""


class _KeySlots(dict[str, Any]):
    """Tells when a slot is replaced, since the store does not see that as a tensor's view would."""

    on_replace: Callable[[], None]

    def __setitem__(self, slot: str, blocks: Any) -> None:
        self.on_replace()
        super().__setitem__(slot, blocks)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # By default, torch.load takes an OrderedDict and no other class of dict.
        return OrderedDict, (), None, None, iter(self.items())


def export(store: KVStore, names: Sequence[str], on_replace: Callable[[], None]) -> dict[str, Any]:
    """Copy this rank's keys and columns to the host. No other rank takes part."""
    ctx = store.ctx
    own_slots = _own_slots(store)
    forms = [_KEYS, *(store.backend.columns[name].form for name in names)]
    blocks = tuple(
        tuple(_as_tensor(array, form) for array, form in zip(arrays, forms, strict=True))
        for arrays in store._walk(names)
        if len(arrays[0])
    )
    slots = _KeySlots({str(slot): blocks if slot == own_slots[0] else () for slot in own_slots})
    slots.on_replace = on_replace
    # On several ranks, the counts make torch.save raise, where it would write one rank's share.
    counts = torch.tensor([_count_keys(each) for each in slots.values()], device="cpu")
    return {
        "columns": json.dumps(list(names)),
        "notes": json.dumps(store.notes),
        "key_counts": counts if ctx.size == 1 else ShardedRows(counts, own_slots, _SLOTS),
        "slots": slots,
    }


def columns_of(saved: Mapping[str, Any]) -> list[str]:
    return list(json.loads(saved["columns"]))


def notes_of(saved: Mapping[str, Any]) -> dict[str, Any]:
    return dict(json.loads(saved["notes"]))


def check(store: KVStore, saved: object) -> None:
    """Raise ValueError unless this is what `export` gave for a store of the same width."""
    if not isinstance(saved, Mapping) or "key_counts" not in saved:
        raise ValueError("this embedding is over a KVStore, but the state dict has no keys")
    expected = int(rows_of(saved["key_counts"], _own_slots(store)).sum())
    if (found := _count_keys(_own_blocks(store, saved))) != expected:
        raise ValueError(
            f"the state dict should have {expected:,} keys for this rank, but has {found:,}; "
            "load it as state_dict() or torch.distributed.checkpoint gave it"
        )
    names = columns_of(saved)
    for _, *columns in _own_blocks(store, saved):
        for name, rows in zip(names, columns, strict=True):
            if name != "step" and rows.shape[1] != store.width:
                raise ValueError(
                    f"size mismatch: the state dict has rows of {rows.shape[1]} values, but the "
                    f"embedding needs {store.width}"
                )


def load_rows(store: KVStore, saved: Mapping[str, Any]) -> None:
    """Leave just the saved keys and rows. All ranks call this together.

    Keys that stay keep their optimizer state, which may have been loaded first.
    """
    ctx = store.ctx
    had_keys = store.count() > 0
    _for_each_block(store, saved, lambda keys, columns: store.backend.put(keys, columns))
    if not had_keys:
        return
    with KVStore(1, np.bool_, ctx=ctx) as loaded:

        def remember(keys: torch.Tensor, _: object) -> None:
            loaded.put(keys, torch.ones(len(keys), 1, dtype=torch.bool, device="cpu"))

        def drop_unless_loaded(keys: Array) -> None:
            store.delete(keys[~loaded.get(keys)[1]])

        _for_each_block(store, saved, remember)
        present = (keys.reshape(-1) for (keys,) in store._walk([]))
        in_rounds(ctx, present, np.empty(0, np.int64), drop_unless_loaded)


def load_states(store: KVStore, saved: Mapping[str, Any], make: RowInitializer | None) -> None:
    """Write the saved states, with new rows from ``make`` for absent keys. All ranks call this."""

    def put(keys: torch.Tensor, columns: Mapping[str, torch.Tensor]) -> None:
        store.backend.get(ROWS, keys, make)
        store.backend.put(keys, columns)

    _for_each_block(store, saved, put)


def _for_each_block(
    store: KVStore,
    saved: Mapping[str, Any],
    take: Callable[[torch.Tensor, Mapping[str, torch.Tensor]], object],
) -> None:
    """Call ``take`` equally often on all ranks, with keys and columns of the store's dtypes."""
    forms = {name: store.backend.columns[name].form for name in columns_of(saved)}

    def take_block(block: Block) -> None:
        keys, *columns = block
        dtypes = [to_torch(form.dtype) for form in forms.values()]
        cast = [rows.to("cpu", dtype) for rows, dtype in zip(columns, dtypes, strict=True)]
        take(keys.cpu(), dict(zip(forms, cast, strict=True)))

    no_keys = torch.empty(0, dtype=torch.int64)
    empty = no_keys, *(torch.empty(0, *form.shape) for form in forms.values())
    in_rounds(store.ctx, _own_blocks(store, saved), empty, take_block)


def _own_slots(store: KVStore) -> range:
    ctx = store.ctx
    if ctx.size > _SLOTS:
        raise ValueError(
            f"a state dict holds a KVStore of at most {_SLOTS} ranks; make the embedding with "
            "in_state_dict=False, and call its save()"
        )
    return even_share(_SLOTS, ctx.rank, ctx.size)


def _own_blocks(store: KVStore, saved: Mapping[str, Any]) -> Generator[Block]:
    for slot in _own_slots(store):
        yield from saved.get("slots", {}).get(str(slot), ())  # torch may have dropped empty ones


def _count_keys(blocks: Iterable[Block]) -> int:
    return sum(len(block[0]) for block in blocks)


def _as_tensor(array: Array, form: RowType) -> torch.Tensor:
    return as_library(array.reshape(-1).view(np.uint8), form, len(array), "torch")
