"""An optimizer's state for one embedding, as an entry of the optimizer's state dict.

For a `DistTensor` it has the form of torch's state for an ``nn.Embedding``. That counts steps once
for the whole table, as "step", so each row's own count is beside it as "row_steps".
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from spanmem.collectives.consistency import on_all_ranks
from spanmem.store.backend.base import STEPS
from spanmem.store.kernels.update.rule import UpdateMethod, UpdateRule
from spanmem.store.kv import KVStore
from spanmem.store.tensor import DistTensor
from spanmem.torch._state_entries import kv as kv_entry
from spanmem.torch._state_entries import tensor as tensor_entry
from spanmem.torch._trainable_store import TrainableStore

_COUNTED_AT = "row_steps_at"
"""The "step" that "row_steps" is for. torch's optimizers keep both, and advance only "step"."""
_OPTIONAL_STATES = ("step", "momentum_buffer")
_NOT_APPLIED = (
    "a checkpoint was read into the state dict of this embedding's optimizer, but not applied; "
    "call the optimizer's load_state_dict() with it"
)


def export(trainable: TrainableStore, names: Collection[str], rule: UpdateRule) -> dict[str, Any]:
    """Return the entry for the states of these names. No other rank takes part."""
    store = trainable.store
    entry: dict[str, Any] = {"step": torch.tensor(float(store.notes.get(STEPS, 0)), device="cpu")}
    if isinstance(store, DistTensor):
        states = store.states()
        for name in sorted(names):
            entry[_key_for(name)] = tensor_entry.export(states[name], _offset(name, rule))
        if "step" in names:
            entry[_COUNTED_AT] = int(entry["step"])
    elif names:
        faults = trainable.load_faults
        entry["keyed"] = kv_entry.export(
            store, sorted(names), on_replace=lambda: faults.add(_NOT_APPLIED)
        )
    return entry


def check(trainable: TrainableStore, rule: UpdateRule, entry: Mapping[str, Any]) -> None:
    """Raise ValueError on all ranks, unless this is the state of such an optimizer and table."""
    store = trainable.store

    def check_own() -> None:
        if "keyed" in entry and not isinstance(store, KVStore):
            raise ValueError("the state dict is of a KVStore's optimizer, but this is a DistTensor")
        saved_names = state_names(entry)
        for name in rule.states:
            if name and name not in saved_names and name not in _OPTIONAL_STATES:
                raise ValueError(f"the state dict has no {name}; is it another optimizer's?")
        if isinstance(store, DistTensor):
            for name in saved_names - {"step"}:
                tensor_entry.check(store, entry[name])
        elif saved_names:
            kv_entry.check(store, entry.get("keyed"))

    on_all_ranks(store.ctx, check_own)


def state_names(entry: Mapping[str, Any]) -> set[str]:
    """Return the names of the states that an entry has for each row."""
    if "keyed" in entry:
        return set(kv_entry.columns_of(entry["keyed"]))
    keys = {key for key, value in entry.items() if value is not None} - {"step", _COUNTED_AT}
    return {"step" if key == "row_steps" else key for key in keys}


def load(
    trainable: TrainableStore, names: Collection[str], rule: UpdateRule, entry: Mapping[str, Any]
) -> None:
    """Replace the states of these names, which must exist. All ranks call this together."""
    store = trainable.store
    steps = int(entry.get("step", 0))
    if isinstance(store, KVStore):
        for name in sorted(names):
            store.backend.zero_state(name)
        if "keyed" in entry:
            kv_entry.load_states(store, entry["keyed"], trainable.initializer)
    else:
        states = store.states()
        for name in sorted(names):
            rows = _saved_rows(entry, name, steps, states[name].shape)
            tensor_entry.load(states[name], rows, _offset(name, rule))
    store.notes[STEPS] = steps
    trainable.load_faults.discard(_NOT_APPLIED)


def _saved_rows(
    entry: Mapping[str, Any], name: str, steps: int, shape: tuple[int, ...]
) -> torch.Tensor:
    """Return a state for all rows. Under torch's optimizer, every row took every step."""
    rows = entry.get(_key_for(name))
    if rows is None:
        return torch.tensor(steps if name == "step" else 0).expand(shape)
    if name == "step":
        steps_under_torch = steps - entry.get(_COUNTED_AT, steps)
        if steps_under_torch:
            return rows + steps_under_torch
    return rows


def _key_for(name: str) -> str:
    return "row_steps" if name == "step" else name


def _offset(name: str, rule: UpdateRule) -> float:
    """Return what a store leaves out of a state: Adagrad's initial sum, so that new rows are 0."""
    return rule.initial_sum if rule.method is UpdateMethod.ADAGRAD and name == "sum" else 0.0
