"""An optimizer's state for one embedding, as an entry of the optimizer's state dict.

For a `DistTensor` it has the form of torch's state for an ``nn.Embedding``. That counts steps once
for the whole table, as "step", so each row's own count is beside it as "row_steps".
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from spanmem.collectives.consistency import on_all_ranks
from spanmem.store.backend.base import STEPS
from spanmem.store.kernels.update import UpdateMethod, UpdateRule
from spanmem.store.kv import KVStore
from spanmem.store.tensor import DistTensor
from spanmem.torch._embedding import Embedding
from spanmem.torch._state_entries import kv, tensor

_COUNTED_AT = "row_steps_at"
"""The "step" that "row_steps" is for. torch's optimizers keep both, and advance only "step"."""
_NOT_APPLIED = (
    "a checkpoint was read into the state dict of this embedding's optimizer, but not applied; "
    "call the optimizer's load_state_dict() with it"
)


def export(embedding: Embedding, names: Collection[str], rule: UpdateRule) -> dict[str, Any]:
    """No other rank takes part."""
    store = embedding.store
    entry: dict[str, Any] = {"step": torch.tensor(float(store.notes.get(STEPS, 0)), device="cpu")}
    if isinstance(store, DistTensor):
        states = store.states()
        for name in sorted(names):
            entry[_saved_name(name)] = tensor.export(states[name], _offset(name, rule))
        if "step" in names:
            entry[_COUNTED_AT] = int(entry["step"])
    elif names:
        faults = embedding._load_faults
        entry["keyed"] = kv.export(store, sorted(names), lambda: faults.add(_NOT_APPLIED))
    return entry


def check(embedding: Embedding, rule: UpdateRule, saved: Mapping[str, Any]) -> None:
    """Raise ValueError on all ranks, unless this is the state of such an optimizer and table."""
    store = embedding.store

    def check_own() -> None:
        if "keyed" in saved and not isinstance(store, KVStore):
            raise ValueError("the state dict is of a KVStore's optimizer, but this is a DistTensor")
        found = saved_names(saved)
        for name in filter(None, rule.states):
            if name not in found and name not in ("step", "momentum_buffer"):
                raise ValueError(f"the state dict has no {name}; is it another optimizer's?")
        if found and isinstance(store, KVStore):
            kv.check(store, saved.get("keyed"))
        elif isinstance(store, DistTensor):
            for name in found - {"step"}:
                tensor.check(store, saved[name])

    on_all_ranks(store.ctx, check_own)


def saved_names(saved: Mapping[str, Any]) -> set[str]:
    """Give the names of the states that an entry has for each row."""
    if "keyed" in saved:
        return set(kv.columns_of(saved["keyed"]))
    names = {name for name, value in saved.items() if value is not None} - {"step", _COUNTED_AT}
    return {"step" if name == "row_steps" else name for name in names}


def load(
    embedding: Embedding, names: Collection[str], rule: UpdateRule, saved: Mapping[str, Any]
) -> None:
    """Replace the states of these names, which must exist. All ranks call this together."""
    store, steps = embedding.store, int(saved.get("step", 0))
    if isinstance(store, KVStore):
        for name in sorted(names):
            store.backend.zero_state(name)
        if "keyed" in saved:
            kv.load_states(store, saved["keyed"], embedding._make)
    else:
        states = store.states()
        for name in sorted(names):
            rows = saved.get(_saved_name(name))
            if rows is None:
                fill = torch.tensor(steps if name == "step" else 0)
                rows = fill.expand(states[name].shape)
            elif name == "step" and (later_steps := steps - saved.get(_COUNTED_AT, steps)):
                rows = rows + later_steps
            tensor.load(states[name], rows, _offset(name, rule))
    store.notes[STEPS] = steps
    embedding._load_faults.discard(_NOT_APPLIED)


def _saved_name(name: str) -> str:
    return "row_steps" if name == "step" else name


def _offset(name: str, rule: UpdateRule) -> float:
    """Adagrad's sums are stored less their initial value, so that a new row's are zeros."""
    return rule.b if rule.method is UpdateMethod.ADAGRAD and name == "sum" else 0.0
