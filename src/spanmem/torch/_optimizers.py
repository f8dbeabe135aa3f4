"""Optimizers for embeddings. Each treats a row as a dense optimizer would treat it alone."""

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch

from spanmem.store.kernels.dtypes import FLOAT32, INT32, RowType
from spanmem.store.kernels.update.rule import StateNames, UpdateMethod, UpdateRule
from spanmem.store.kv import KVStore
from spanmem.store.tensor import DistTensor
from spanmem.torch import _optimizer_state_dict
from spanmem.torch._embedding import Embedding
from spanmem.torch._grad_proxy import GradProxy
from spanmem.torch._gradients import split_by_hash
from spanmem.torch._interop.private_api import hide_from_the_compiler
from spanmem.torch._patches import check_shared_by_torch_ranks
from spanmem.torch._placeholder import PlaceholderParameter, WeightHandle

Embeddings = Embedding | Iterable[Embedding] | Iterable[dict[str, Any]]
ParamGroup = dict[str, Any]

_STEP_COUNT = RowType(INT32, (1,))
_NUMERIC_SETTINGS = {
    "alpha",
    "betas",
    "eps",
    "initial_accumulator_value",
    "lr",
    "lr_decay",
    "momentum",
    "weight_decay",
}
_TORCH_ONLY_SETTINGS = {"amsgrad", "centered", "dampening", "maximize", "momentum", "nesterov"}
"""A group may have one of these only if it is off, or if this optimizer has it too."""
_ADAM_STATES = StateNames(first="exp_avg", second="exp_avg_sq", steps="step")


class RowOptimizer(torch.optim.Optimizer, ABC):  # type: ignore[misc]
    """The base of the optimizers, whose shared behaviour `Adam` describes.

    A group's "params" are the embeddings' placeholders. A subclass turns a group's settings into
    an `UpdateRule`, which the stores apply.
    """

    _trains_spanmem_rows = True
    """This tells the wrapper in _patches.py to leave the placeholders in the groups."""

    def __init__(self, embeddings: Embeddings, **defaults: Any) -> None:
        self._embeddings: dict[PlaceholderParameter, Embedding] = {}
        self._state_names: dict[PlaceholderParameter, set[str]] = {}
        given: list[Any] = [embeddings] if isinstance(embeddings, Embedding) else list(embeddings)
        is_grouped = given and all(isinstance(each, dict) for each in given)
        super().__init__(given if is_grouped else [{"params": given}], defaults)
        hide_from_the_compiler(GradProxy)

    def add_param_group(self, param_group: ParamGroup) -> None:
        """Add a group whose "params" are embeddings. All ranks call this, as it makes states."""
        embeddings = self._checked_embeddings(param_group["params"])
        self.check_group(self.defaults | param_group)
        all_embeddings = {*embeddings, *self._embeddings.values()}
        if len({embedding.store.backend for embedding in all_embeddings}) < len(all_embeddings):
            raise ValueError(
                "two of these embeddings are over one store, whose rows would take two steps; "
                "use one embedding in both places"
            )
        placeholders = [embedding.trainable_store.placeholder for embedding in embeddings]
        for placeholder in placeholders:
            check_shared_by_torch_ranks(placeholder)

        super().add_param_group(param_group | {"params": placeholders})
        for placeholder, embedding in zip(placeholders, embeddings, strict=True):
            self._embeddings[placeholder] = embedding
            self._state_names[placeholder] = set()
            self._ensure_states(placeholder, self._rule(self.param_groups[-1]).states)
            placeholder.optimizer = weakref.ref(self)
        self._apply_group_settings()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the gradients that have come since the last step, and drop them."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(RowOptimizer.step)(self, closure)
        if any(placeholder.optimizer() is not self for placeholder in self._embeddings):
            raise ValueError("a later optimizer has taken an embedding of this one's; use that")
        loss = None
        if closure:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            for placeholder in group["params"]:
                backend = placeholder.gradient.backend
                rule = self._rule(group)
                if backend.ctx.size > 1:
                    rule = rule._replace(scale=_reduce_factor(group, placeholder))
                self._ensure_states(placeholder, rule.states)
                ids, grads = placeholder.take_gradients()
                backend.train(ids, grads, rule, split_by_hash)
                del ids, grads  # before the next embedding's are joined
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients that wait for a step. `step` does so too."""
        for placeholder in self._embeddings:
            placeholder.gradient.clear()

    def state_dict(self) -> dict[str, Any]:
        """Return the settings and the rows' state, as an embedding's ``state_dict()`` does rows."""
        packed: dict[str, Any] = super().state_dict()
        for group, packed_group in zip(self.param_groups, packed["param_groups"], strict=True):
            for placeholder, index in zip(group["params"], packed_group["params"], strict=True):
                embedding = self._embeddings[placeholder]
                if embedding.in_state_dict:
                    packed["state"][index] = _optimizer_state_dict.export(
                        embedding.trainable_store, self._state_names[placeholder], self._rule(group)
                    )
        return packed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what `state_dict` gave, or torch's optimizer of the same name for the same table.

        All ranks call this together. Rows for which it has no state keep theirs.
        """
        # Everything is checked before anything changes. If the groups differ in number or size,
        # torch says so below.
        groups = [self.defaults | group for group in state_dict["param_groups"]]
        loads = []
        for group, own_group in zip(groups, self.param_groups, strict=False):
            self.check_group(group)
            rule = self._rule(group)
            for index, placeholder in zip(group["params"], own_group["params"], strict=False):
                entry = state_dict["state"].get(index)
                if entry:
                    trainable = self._embeddings[placeholder].trainable_store
                    _optimizer_state_dict.check(trainable, rule, entry)
                    loads.append((trainable, rule, entry))

        super().load_state_dict({"state": {}, "param_groups": groups})
        self._apply_group_settings()
        for trainable, rule, entry in loads:
            placeholder = trainable.placeholder
            saved_names = sorted(_optimizer_state_dict.state_names(entry))
            self._ensure_states(placeholder, [*rule.states, *saved_names])
            _optimizer_state_dict.load(trainable, self._state_names[placeholder], rule, entry)

    def row_state(self, embedding: Embedding, name: str) -> DistTensor | KVStore:
        """Return a state, by torch's name for it, with a row for each of the embedding's."""
        names = None
        if isinstance(embedding, Embedding):
            names = self._state_names.get(embedding.trainable_store.placeholder)
        if names is None:
            raise KeyError(f"no state {name!r}; this optimizer does not train that embedding")
        if name not in names:
            raise KeyError(f"no state {name!r}; it has {', '.join(sorted(names)) or 'none'}")
        return embedding.store.states()[name]

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"spanmem's {type(self).__name__} cannot be copied or pickled, since the ranks share "
            "its state; copy or save its state_dict() instead"
        )

    def rule_for(self, embedding: Embedding) -> UpdateRule:
        """Internal: return the rule by which this optimizer now updates an embedding's rows."""
        placeholder = embedding.trainable_store.placeholder
        for group in self.param_groups:
            if any(each is placeholder for each in group["params"]):
                return self._rule(group)
        raise ValueError("this optimizer does not train that embedding")

    def check_group(self, group: ParamGroup) -> None:
        """Internal: raise unless this optimizer can use a group's settings."""
        if group["grad_reduce"] not in ("mean", "sum"):
            raise ValueError(f"grad_reduce must be 'mean' or 'sum', not {group['grad_reduce']!r}")
        for name in sorted(_TORCH_ONLY_SETTINGS - self.defaults.keys()):
            if group.get(name):
                raise ValueError(f"spanmem's {type(self).__name__} has no {name}; leave it out")
        for name in _NUMERIC_SETTINGS & group.keys():
            limit = 1 if name in ("betas", "alpha") else math.inf
            values = group[name] if name == "betas" else [group[name]]
            if not all(0 <= float(value) < limit for value in values):
                raise ValueError(f"{name} must be at least 0 and below {limit}, not {group[name]}")
        self._rule(group)

    @abstractmethod
    def _rule(self, group: ParamGroup) -> UpdateRule:
        """Return the rule for a group's current settings."""

    def _checked_embeddings(self, params: Any) -> list[Embedding]:
        is_single = isinstance(params, Embedding | WeightHandle | torch.Tensor)
        embeddings = [_embedding_of(each) for each in ([params] if is_single else params)]
        if not embeddings or not all(isinstance(each, Embedding) for each in embeddings):
            raise TypeError(
                f"{type(self).__name__} takes spanmem embeddings themselves, and no other "
                "parameters; give dense parameters to an optimizer of torch's"
            )
        return embeddings

    def _apply_group_settings(self) -> None:
        """Tell each gradient its ``grad_reduce``, which a norm needs before any step."""
        for group in self.param_groups:
            for placeholder in group["params"]:
                placeholder.gradient.reduce_factor = _reduce_factor(group, placeholder)
                # torch.distributed.checkpoint would step an optimizer whose state has no entry.
                self.state.setdefault(placeholder, {})

    def _ensure_states(
        self, placeholder: PlaceholderParameter, names: Iterable[str | None]
    ) -> None:
        """Make the states that are missing. A scheduler may turn momentum on at any step."""
        known = self._state_names[placeholder]
        missing = [name for name in names if name and name not in known]
        if not missing:
            return
        moment = RowType(FLOAT32, (self._embeddings[placeholder].embedding_dim,))
        row_types = {name: _STEP_COUNT if name == "step" else moment for name in missing}
        placeholder.gradient.backend.claim_states(row_types)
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
        super().__init__(
            embeddings,
            lr=lr,
            grad_reduce=grad_reduce,
            momentum=momentum,
            nesterov=nesterov,
            weight_decay=weight_decay,
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the settings and the rows' state, with the ``dampening`` that torch needs."""
        packed = super().state_dict()
        for group in packed["param_groups"]:
            group["dampening"] = 0
        return packed

    def _rule(self, group: ParamGroup) -> UpdateRule:
        momentum = group["momentum"]
        states = StateNames(first="momentum_buffer" if momentum else None)
        return _make_rule(UpdateMethod.SGD, group, states, params=(momentum, group["nesterov"]))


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
        super().__init__(
            embeddings,
            lr=lr,
            grad_reduce=grad_reduce,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
        )

    def _rule(self, group: ParamGroup) -> UpdateRule:
        first_beta, second_beta = group["betas"]
        return _make_rule(UpdateMethod.ADAM, group, _ADAM_STATES, params=(first_beta, second_beta))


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

    def _rule(self, group: ParamGroup) -> UpdateRule:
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
        super().__init__(
            embeddings,
            lr=lr,
            grad_reduce=grad_reduce,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            eps=eps,
            initial_accumulator_value=initial_accumulator_value,
        )

    def _rule(self, group: ParamGroup) -> UpdateRule:
        lr_decay = group["lr_decay"]
        initial_sum = group["initial_accumulator_value"]
        states = StateNames(first="sum", steps="step" if lr_decay else None)
        return _make_rule(UpdateMethod.ADAGRAD, group, states, params=(lr_decay, initial_sum))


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
        super().__init__(
            embeddings,
            lr=lr,
            grad_reduce=grad_reduce,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
        )

    def _rule(self, group: ParamGroup) -> UpdateRule:
        states = StateNames(first="square_avg")
        return _make_rule(UpdateMethod.RMSPROP, group, states, params=(group["alpha"], 0))


def _embedding_of(given: Any) -> Any:
    """Return the embedding of a placeholder or a ``weight``, and anything else as it is."""
    parameter = given.placeholder if isinstance(given, WeightHandle) else given
    return parameter.embedding() if isinstance(parameter, PlaceholderParameter) else given


def _reduce_factor(group: ParamGroup, placeholder: PlaceholderParameter) -> float:
    """Return what the sum of the ranks' gradients is multiplied by."""
    return 1 / placeholder.gradient.backend.ctx.size if group["grad_reduce"] == "mean" else 1.0


def _make_rule(
    method: UpdateMethod, group: ParamGroup, states: StateNames, *, params: tuple[Any, Any]
) -> UpdateRule:
    """Return a rule with the settings that all methods share. `UpdateRule` explains ``params``."""
    method_param1, method_param2 = params
    return UpdateRule(
        method=method,
        lr=float(group.get("lr", 0)),
        decay=float(group.get("weight_decay", 0)),
        method_param1=float(method_param1),
        method_param2=float(method_param2),
        eps=float(group.get("eps", 0)),
        states=states,
    )
