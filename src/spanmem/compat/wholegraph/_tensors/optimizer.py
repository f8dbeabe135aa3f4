"""WholeGraph's optimizers, which sum a row's gradients over the ranks."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from spanmem.collectives.consistency import check_consistent
from spanmem.compat.wholegraph._runtime.choices import one_of
from spanmem.compat.wholegraph._runtime.communicator import (
    WholeMemoryCommunicator,
    get_global_communicator,
)
from spanmem.compat.wholegraph._runtime.startup import allocating
from spanmem.compat.wholegraph._tensors.beta_powers import BetaPowers
from spanmem.compat.wholegraph._tensors.embedding import WholeMemoryEmbedding
from spanmem.compat.wholegraph._tensors.tensor import WholeMemoryTensor
from spanmem.torch import SGD, Adagrad, Adam, AdamW, Embedding, RMSprop
from spanmem.torch._optimizers import RowOptimizer
from spanmem.torch._wholegraph_files import WHOLEGRAPH_STATE_NAMES

_DEFAULTS: dict[str, dict[str, float]] = {
    "sgd": {},
    "adam": {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8, "adam_w": 0.0},
    "adagrad": {"epsilon": 1e-8},
    "rmsprop": {"alpha": 0.99, "epsilon": 1e-8},
}


class WholeMemoryOptimizer:
    """Trains the rows that have gradients. `create_wholememory_optimizer` makes one."""

    def __init__(
        self, global_comm: WholeMemoryCommunicator, _kind: str, _settings: dict[str, float]
    ) -> None:
        self.global_comm, self._kind, self._settings = global_comm, _kind, _settings
        self.embeddings: list[WholeMemoryEmbedding] = []
        self._destroyed = False

    def add_embedding(self, wm_embedding: WholeMemoryEmbedding) -> None:
        """All ranks of its communicator call this together. It can have only one optimizer."""
        self._check_alive()
        _check_untrained(wm_embedding)
        rows, comm = wm_embedding._rows, wm_embedding._tensor.get_comm()
        module = Embedding.from_store(rows)
        with allocating(rows.ctx, rows.layout):
            optimizer = self._for(module)
        rule = optimizer._rule_for(module)
        wm_embedding._states.clear()
        for name in filter(None, rule.states):
            state: Any = optimizer.row_state(module, name)
            state = BetaPowers(state, (rule.a, rule.b)) if name == "step" else state
            wm_embedding._states[WHOLEGRAPH_STATE_NAMES.get(name, "beta12t")] = WholeMemoryTensor(
                comm, state
            )
        wm_embedding._training = module, optimizer
        self.embeddings.append(wm_embedding)

    def step(self, lr: float) -> None:
        """All ranks call this together. On return, each sees all the new rows."""
        self._check_alive()
        for embedding in self.embeddings:
            if embedding.need_grad():
                embedding.apply_gradients(lr)
        self.global_comm.barrier()

    def _for(self, module: Embedding) -> RowOptimizer:
        given = self._settings
        options: dict[str, Any] = {"weight_decay": given["weight_decay"], "grad_reduce": "sum"}
        if self._kind == "sgd":
            return SGD(module, **options)
        options["eps"] = given["epsilon"]
        if self._kind == "adagrad":
            return Adagrad(module, **options)
        if self._kind == "rmsprop":
            return RMSprop(module, alpha=given["alpha"], **options)
        kind = AdamW if given["adam_w"] > 0.5 else Adam
        return kind(module, betas=(given["beta1"], given["beta2"]), **options)

    def _check_alive(self) -> None:
        if self._destroyed:
            raise ValueError("this optimizer is destroyed")


def _check_untrained(embedding: object) -> None:
    if not isinstance(embedding, WholeMemoryEmbedding):
        raise TypeError(f"an optimizer trains a WholeMemoryEmbedding, not {embedding!r}")
    if embedding._training:
        raise ValueError("this embedding has an optimizer already; use that one")


def create_wholememory_optimizer(
    embeddings: WholeMemoryEmbedding | Iterable[WholeMemoryEmbedding],
    optimizer_type: str,
    param_dict: Mapping[str, float],
) -> WholeMemoryOptimizer:
    """An "sgd", "adam", "adagrad" or "rmsprop". All ranks call this together."""
    comm = get_global_communicator()

    def read() -> tuple[list[WholeMemoryEmbedding], dict[str, float]]:
        kind = one_of("optimizer_type", optimizer_type, _DEFAULTS)
        settings = {"weight_decay": 0.0, **_DEFAULTS[kind]}
        for name, value in dict(param_dict).items():
            one_of(f"a parameter of {kind}", name, settings)
            if not isinstance(value, numbers.Real):
                raise TypeError(f"{name} must be a number, not {value!r}")
            settings[name] = float(value)
        members: Any = list(embeddings) if isinstance(embeddings, Iterable) else [embeddings]
        for member in members:
            _check_untrained(member)
        return members, settings

    members, settings = check_consistent(comm._ctx, read)
    optimizer = WholeMemoryOptimizer(comm, optimizer_type, settings)
    for member in members:
        optimizer.add_embedding(member)
    return optimizer


def destroy_wholememory_optimizer(optimizer: WholeMemoryOptimizer) -> None:
    """Its embeddings keep their state, for `WholeMemoryEmbedding.save`, but train no more."""
    optimizer._destroyed = True
    for embedding in optimizer.embeddings:
        embedding._training = None
    optimizer.embeddings = []
