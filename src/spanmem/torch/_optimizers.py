"""Optimizers for embeddings. Each treats a row as a dense optimizer would treat it alone."""

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch

from spanmem.store.kernels.dtypes import FLOAT32, INT32, RowType
from spanmem.store.kernels.update import UpdateMethod, UpdateRule
from spanmem.store.kv import KVStore
from spanmem.store.tensor import DistTensor
from spanmem.torch import _optimizer_state_dict
from spanmem.torch._embedding import Embedding
from spanmem.torch._grad_proxy import hide_from_the_compiler
from spanmem.torch._gradients import split
from spanmem.torch._patches import check_shared_by_torchs_ranks
from spanmem.torch._placeholder import PlaceholderParameter, WeightHandle

Embeddings = Embedding | Iterable[Embedding] | Iterable[dict[str, Any]]
Group = dict[str, Any]

_STEP = RowType(INT32, (1,))
_NUMBERS = {"lr", "lr_decay", "momentum", "betas", "alpha", "eps", "weight_decay"}
_NUMBERS |= {"initial_accumulator_value"}
_UNSUPPORTED = {"amsgrad", "centered", "dampening", "maximize", "momentum", "nesterov"}


class RowOptimizer(torch.optim.Optimizer, ABC):  # type: ignore[misc]
    """What the optimizers share, which `Adam` describes. Each gives a `UpdateRule` for a group."""

    _trains_rows = True

    def __init__(self, embeddings: Embeddings, **defaults: Any) -> None:
        self._embeddings: dict[PlaceholderParameter, Embedding] = {}
        self._states: dict[PlaceholderParameter, set[str]] = {}
        given: list[Any] = [embeddings] if isinstance(embeddings, Embedding) else list(embeddings)
        grouped = given and all(isinstance(each, dict) for each in given)
        super().__init__(given if grouped else [{"params": given}], defaults)
        hide_from_the_compiler()

    def add_param_group(self, param_group: Group) -> None:
        """Its "params" are embeddings. All ranks call this together, as it makes their states."""
        given = param_group["params"]
        listed = (
            [given] if isinstance(given, Embedding | WeightHandle | torch.Tensor) else list(given)
        )
        members = [_embedding_of(each) for each in listed]
        if not members or not all(isinstance(member, Embedding) for member in members):
            raise TypeError(
                f"{type(self).__name__} takes spanmem embeddings themselves, and no other "
                "parameters; give dense parameters to an optimizer of torch's"
            )
        self._check(self.defaults | param_group)
        stand_ins = [member._stand_in for member in members]
        embeddings = {*members, *self._embeddings.values()}
        if len({embedding.store.backend for embedding in embeddings}) < len(embeddings):
            raise ValueError(
                "two of these embeddings are over one store, whose rows would take two steps; "
                "use one embedding in both places"
            )
        for stand_in in stand_ins:
            check_shared_by_torchs_ranks(stand_in)
        super().add_param_group(param_group | {"params": stand_ins})
        for stand_in, embedding in zip(stand_ins, members, strict=True):
            self._embeddings[stand_in], self._states[stand_in] = embedding, set()
            self._provide(stand_in, self._rule(self.param_groups[-1]).states)
            stand_in.optimizer = weakref.ref(self)
        self._link_groups()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the gradients that have come since the last step, and drop them."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(RowOptimizer.step)(self, closure)
        if any(stand_in.optimizer() is not self for stand_in in self._embeddings):
            raise ValueError("a later optimizer has taken an embedding of this one's; use that")
        loss = None
        if closure:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            for stand_in in group["params"]:
                gradient, rule = stand_in.gradient, self._rule(group)
                if gradient.store.ctx.size > 1:
                    rule = rule._replace(scale=_reduce_factor(group, stand_in))
                self._provide(stand_in, rule.states)
                gradient.store.train(*stand_in.take(), rule, split)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients that wait for a step. `step` does so too."""
        for stand_in in self._embeddings:
            stand_in.gradient.clear()

    def state_dict(self) -> dict[str, Any]:
        """Give the settings and the rows' state, as the embedding's ``state_dict()`` gives rows."""
        packed: dict[str, Any] = super().state_dict()
        for group, packed_group in zip(self.param_groups, packed["param_groups"], strict=True):
            for stand_in, index in zip(group["params"], packed_group["params"], strict=True):
                embedding, names = self._embeddings[stand_in], self._states[stand_in]
                if embedding.in_state_dict:
                    packed["state"][index] = _optimizer_state_dict.export(
                        embedding, names, self._rule(group)
                    )
        return packed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what `state_dict` gave, or torch's optimizer of the same name for the same table.

        All ranks call this together. Rows for which it has no state keep theirs.
        """
        groups = [self.defaults | group for group in state_dict["param_groups"]]
        loads = []
        # If the groups differ in number or size, torch says so below.
        for group, own_group in zip(groups, self.param_groups, strict=False):
            self._check(group)
            for index, stand_in in zip(group["params"], own_group["params"], strict=False):
                if saved := state_dict["state"].get(index):
                    _optimizer_state_dict.check(
                        self._embeddings[stand_in], self._rule(group), saved
                    )
                    loads.append((stand_in, self._rule(group), saved))
        super().load_state_dict({"state": {}, "param_groups": groups})
        self._link_groups()
        for stand_in, rule, saved in loads:
            self._provide(
                stand_in, [*rule.states, *sorted(_optimizer_state_dict.saved_names(saved))]
            )
            _optimizer_state_dict.load(
                self._embeddings[stand_in], self._states[stand_in], rule, saved
            )

    def row_state(self, embedding: Embedding, name: str) -> DistTensor | KVStore:
        """A state, by torch's name for it, with a row for each of the embedding's."""
        known = self._states.get(embedding._stand_in) if isinstance(embedding, Embedding) else None
        if known is None or name not in known:
            has = f"it has {', '.join(sorted(known)) or 'none'}" if known is not None else ""
            raise KeyError(
                f"no state {name!r}; {has or 'this optimizer does not train that embedding'}"
            )
        return embedding.store.states()[name]

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"spanmem's {type(self).__name__} cannot be copied or pickled, since the ranks share "
            "its state; copy or save its state_dict() instead"
        )

    def _link_groups(self) -> None:
        for group in self.param_groups:
            for stand_in in group["params"]:
                stand_in.gradient.reduce_factor = _reduce_factor(group, stand_in)
                # torch.distributed.checkpoint would step an optimizer whose state has no entry.
                self.state.setdefault(stand_in, {})

    def _rule_for(self, embedding: Embedding) -> UpdateRule:
        return self.rule_for(embedding)

    def rule_for(self, embedding: Embedding) -> UpdateRule:
        """Internal: return the rule by which this optimizer now updates an embedding's rows."""
        (group,) = (
            g for g in self.param_groups if any(p is embedding._stand_in for p in g["params"])
        )
        return self._rule(group)

    @abstractmethod
    def _rule(self, group: Group) -> UpdateRule: ...

    def _check(self, group: Group) -> None:
        if group["grad_reduce"] not in ("mean", "sum"):
            raise ValueError(f"grad_reduce must be 'mean' or 'sum', not {group['grad_reduce']!r}")
        for name in sorted(_UNSUPPORTED & group.keys() - self.defaults.keys()):
            if group[name]:
                raise ValueError(f"spanmem's {type(self).__name__} has no {name}; leave it out")
        for name in _NUMBERS & group.keys():
            most = 1 if name in ("betas", "alpha") else math.inf
            values = group[name] if name == "betas" else [group[name]]
            if not all(0 <= float(value) < most for value in values):
                raise ValueError(f"{name} must be at least 0 and below {most}, not {group[name]}")
        self._rule(group)

    def _provide(self, stand_in: PlaceholderParameter, names: Iterable[str | None]) -> None:
        """Make the states that are missing. A scheduler may turn momentum on at any step."""
        known = self._states[stand_in]
        if missing := [name for name in names if name and name not in known]:
            moment = RowType(FLOAT32, (self._embeddings[stand_in].embedding_dim,))
            forms = {name: _STEP if name == "step" else moment for name in missing}
            stand_in.gradient.store.claim_states(forms)
            known.update(missing)


class SGD(RowOptimizer):
    """``torch.optim.SGD``, row by row. See `Adam` for what these optimizers share."""

    def __init__(
        self,
        embeddings: Embeddings,
        lr: float = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        grad_reduce: str = "mean",
    ) -> None:
        settings = {"momentum": momentum, "nesterov": nesterov, "weight_decay": weight_decay}
        super().__init__(embeddings, lr=lr, grad_reduce=grad_reduce, **settings)

    def state_dict(self) -> dict[str, Any]:
        """Give the settings and the rows' state, with the ``dampening`` that torch's SGD needs."""
        packed = super().state_dict()
        for group in packed["param_groups"]:
            group["dampening"] = 0
        return packed

    def _rule(self, group: Group) -> UpdateRule:
        states = "momentum_buffer" if group["momentum"] else None, None, None
        return _common(UpdateMethod.SGD, group, group["momentum"], group["nesterov"], states)


class Adam(RowOptimizer):
    """``torch.optim.Adam``, row by row. All ranks make it, and call `step`, together.

    A row's gradient is the sum over its uses on a rank, and by ``grad_reduce`` the "mean" or "sum"
    of that over the ranks. A row with none is left alone, and counts no step. The rows' state is
    in float32 beside them. It is in ``state_dict()`` if the rows are in the embedding's, and in the
    embedding's checkpoints.
    """

    def __init__(
        self,
        embeddings: Embeddings,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        grad_reduce: str = "mean",
    ) -> None:
        settings = {"betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(embeddings, lr=lr, grad_reduce=grad_reduce, **settings)

    def _rule(self, group: Group) -> UpdateRule:
        first, second = group["betas"]
        return _common(UpdateMethod.ADAM, group, first, second, ("exp_avg", "exp_avg_sq", "step"))


class AdamW(Adam):
    """``torch.optim.AdamW``, row by row. See `Adam` for what these optimizers share."""

    def __init__(
        self,
        embeddings: Embeddings,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        grad_reduce: str = "mean",
    ) -> None:
        super().__init__(embeddings, lr, betas, eps, weight_decay, grad_reduce=grad_reduce)

    def _rule(self, group: Group) -> UpdateRule:
        rule = super()._rule(group)
        return rule._replace(decay=0.0, shrink=1 - rule.lr * rule.decay)


class Adagrad(RowOptimizer):
    """``torch.optim.Adagrad``, row by row. See `Adam` for what these optimizers share."""

    def __init__(
        self,
        embeddings: Embeddings,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        grad_reduce: str = "mean",
    ) -> None:
        settings = {"lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        settings["initial_accumulator_value"] = initial_accumulator_value
        super().__init__(embeddings, lr=lr, grad_reduce=grad_reduce, **settings)

    def _rule(self, group: Group) -> UpdateRule:
        decay, start = group["lr_decay"], group["initial_accumulator_value"]
        return _common(
            UpdateMethod.ADAGRAD, group, decay, start, ("sum", None, "step" if decay else None)
        )


class RMSprop(RowOptimizer):
    """``torch.optim.RMSprop``, row by row. See `Adam` for what these optimizers share."""

    def __init__(
        self,
        embeddings: Embeddings,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        grad_reduce: str = "mean",
    ) -> None:
        settings = {"alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        super().__init__(embeddings, lr=lr, grad_reduce=grad_reduce, **settings)

    def _rule(self, group: Group) -> UpdateRule:
        return _common(UpdateMethod.RMSPROP, group, group["alpha"], 0, ("square_avg", None, None))


def _embedding_of(given: Any) -> Any:
    """An embedding may be given as its parameter or its ``weight``."""
    parameter = given._stand_in if isinstance(given, WeightHandle) else given
    return parameter.embedding() if isinstance(parameter, PlaceholderParameter) else given


def _reduce_factor(group: Group, stand_in: PlaceholderParameter) -> float:
    return 1 / stand_in.gradient.store.ctx.size if group["grad_reduce"] == "mean" else 1.0


def _common(method: UpdateMethod, group: Group, a: Any, b: Any, states: Any) -> UpdateRule:
    lr, decay, eps = (float(group.get(name, 0)) for name in ("lr", "weight_decay", "eps"))
    return UpdateRule(method, 1.0, lr, decay, 1.0, float(a), float(b), eps, states)
