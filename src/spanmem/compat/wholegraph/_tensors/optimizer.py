"""WholeGraph's optimizers, which sum a row's gradients over the ranks."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from spanmem.collectives.consistency import check_consistent
from spanmem.compat.wholegraph._runtime.choices import one_of
from spanmem.compat.wholegraph._runtime.communicator import WholeMemoryCommunicator
from spanmem.compat.wholegraph._runtime.groups import get_global_communicator
from spanmem.compat.wholegraph._runtime.rmm import rmm_setting_applied
from spanmem.compat.wholegraph._tensors.beta_powers import BetaPowers
from spanmem.compat.wholegraph._tensors.embedding import EmbeddingTrainer, WholeMemoryEmbedding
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
        self.global_comm = global_comm
        self.embeddings: list[WholeMemoryEmbedding] = []
        self._kind = _kind
        self._settings = _settings
        self._is_destroyed = False

    def add_embedding(self, wm_embedding: WholeMemoryEmbedding) -> None:
        """Train an embedding that has no optimizer yet. All ranks of its communicator call this."""
        self._check_alive()
        _check_untrained(wm_embedding)
        rows = wm_embedding.rows
        comm = wm_embedding.get_embedding_tensor().get_comm()
        module = Embedding.from_store(rows)
        with rmm_setting_applied(rows.ctx, rows.layout):
            optimizer = self._make_row_optimizer(module)
        rule = optimizer.rule_for(module)
        states = wm_embedding.optimizer_states
        states.clear()
        for name in filter(None, rule.states):
            state: Any = optimizer.row_state(module, name)
            if name == "step":
                states["beta12t"] = WholeMemoryTensor(comm, BetaPowers(state, rule.betas))
            else:
                states[WHOLEGRAPH_STATE_NAMES[name]] = WholeMemoryTensor(comm, state)
        wm_embedding.trainer = EmbeddingTrainer(module, optimizer)
        self.embeddings.append(wm_embedding)

    def step(self, lr: float) -> None:
        """Update all its embeddings. All ranks call this, and each then sees all the new rows."""
        self._check_alive()
        for embedding in self.embeddings:
            if embedding.need_grad():
                embedding.apply_gradients(lr)
        self.global_comm.barrier()

    def destroy(self) -> None:
        """Internal: do `destroy_wholememory_optimizer`."""
        self._is_destroyed = True
        for embedding in self.embeddings:
            embedding.trainer = None
        self.embeddings = []

    def _make_row_optimizer(self, module: Embedding) -> RowOptimizer:
        settings = self._settings
        options: dict[str, Any] = {"weight_decay": settings["weight_decay"], "grad_reduce": "sum"}
        if self._kind == "sgd":
            return SGD(module, **options)
        options["eps"] = settings["epsilon"]
        if self._kind == "adagrad":
            return Adagrad(module, **options)
        if self._kind == "rmsprop":
            return RMSprop(module, alpha=settings["alpha"], **options)
        adam_class = AdamW if settings["adam_w"] > 0.5 else Adam
        return adam_class(module, betas=(settings["beta1"], settings["beta2"]), **options)

    def _check_alive(self) -> None:
        if self._is_destroyed:
            raise ValueError("this optimizer is destroyed")


def _check_untrained(embedding: object) -> None:
    if not isinstance(embedding, WholeMemoryEmbedding):
        raise TypeError(f"an optimizer trains a WholeMemoryEmbedding, not {embedding!r}")
    if embedding.trainer:
        raise ValueError("this embedding has an optimizer already; use that one")


def create_wholememory_optimizer(
    embeddings: WholeMemoryEmbedding | Iterable[WholeMemoryEmbedding],
    optimizer_type: str,
    param_dict: Mapping[str, float],
) -> WholeMemoryOptimizer:
    """Return an "sgd", "adam", "adagrad" or "rmsprop" optimizer. All ranks call this together."""
    comm = get_global_communicator()

    def check_arguments() -> tuple[list[WholeMemoryEmbedding], dict[str, float]]:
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

    members, settings = check_consistent(comm.ctx, check_arguments)
    optimizer = WholeMemoryOptimizer(comm, optimizer_type, settings)
    for member in members:
        optimizer.add_embedding(member)
    return optimizer


def destroy_wholememory_optimizer(optimizer: WholeMemoryOptimizer) -> None:
    """Stop training its embeddings. They keep their state, for `WholeMemoryEmbedding.save`."""
    optimizer.destroy()
