"""The parameter that stands for an embedding's rows in a model's ``parameters()``."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch

from spanmem.torch._grad_proxy import GradProxy
from spanmem.torch._gradients import GradientBatch, SparseGradient
from spanmem.torch._interop.tracing import uncompiled
from spanmem.torch._no_values import NoValues

if TYPE_CHECKING:
    from spanmem.torch._embedding import Embedding


def backward_pass() -> int | None:
    """Give the number of the backward pass that this thread is in, if any."""
    # A private name of torch's. The test of a failed backward pass fails if it changes.
    number: int = torch._C._current_graph_task_id()
    return None if number < 0 else number


class PlaceholderParameter(NoValues, torch.nn.Parameter):  # type: ignore[misc]
    """A parameter of no elements, through which torch freezes, clears, clips and unscales the rows.

    Its ``grad`` is a `GradProxy`. Autograd's own gradient for it is empty, and is never shown.
    """

    data: torch.Tensor
    gradient: SparseGradient
    embedding: "weakref.ref[Embedding]"
    optimizer: Callable[[], Any]
    """Gives the optimizer that trains the rows, or None."""
    _proxy: GradProxy
    _by_pass: dict[int | None, list[GradientBatch]]
    """The lookups' gradients in each backward pass that is under way, or has failed."""

    @classmethod
    def of(cls, embedding: "Embedding") -> Self:
        gradient = SparseGradient(embedding.store.backend)
        stand_in = cls(torch.empty(0, device=gradient.device))
        stand_in.gradient = gradient
        stand_in.embedding = weakref.ref(embedding)
        stand_in.optimizer = lambda: None
        stand_in._proxy = GradProxy.of(gradient)
        stand_in._by_pass = {}
        stand_in.register_post_accumulate_grad_hook(partial(uncompiled, cls._accumulate))
        return stand_in

    @property
    def grad(self) -> GradProxy | None:
        """On several ranks there always is one, since another rank may have gradients."""
        is_shared = self.gradient.store.ctx.size > 1 and self.optimizer() is not None
        return self._proxy if is_shared or not self.gradient.is_empty else None

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if value is self._proxy:
            return
        if value is not None and value.numel():
            raise TypeError("to give a spanmem Embedding gradients, use its add_gradients()")
        self.gradient.clear()

    @grad.deleter
    def grad(self) -> None:
        self.gradient.clear()

    def record(self, ids: torch.Tensor, grads: torch.Tensor) -> None:
        """Hold one lookup's gradients until autograd accumulates them."""
        self._by_pass.setdefault(backward_pass(), []).append(self.gradient.batch_of(ids, grads))

    def take(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Remove the ids and gradients for a step, and drop those that were never accumulated."""
        if self._by_pass and backward_pass() is None:
            self._by_pass.clear()
        return self.gradient.take()

    def add(self, batches: list[GradientBatch]) -> None:
        if self.optimizer() is None:
            raise RuntimeError(
                "this spanmem Embedding got gradients, but has no optimizer, and torch's "
                "cannot train its rows; make and keep one such as sm.torch.Adam(embedding), or "
                "freeze it with embedding.requires_grad_(False)"
            )
        for batch in batches:
            self.gradient.add(batch)

    def convert(self, conversion: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Follow the model's ``to()``, so that its parameters agree. The rows stay as they are."""
        torch.Tensor.grad.__set__(self, None)
        self.data = conversion(self.data).as_subclass(NoValues)

    def _accumulate(self) -> None:
        batches = self._by_pass.pop(backward_pass(), [])
        if batches:
            self.add(batches)

    def __repr__(self) -> str:
        return "<the parameter that stands for a spanmem Embedding's rows>"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.nn.Parameter:
        return torch.nn.Parameter(self.data.clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


class EmbeddingLookup(torch.autograd.Function):  # type: ignore[misc]
    """Reads rows, and in the backward pass hands their gradients to ``keep``."""

    @staticmethod
    def forward(
        ctx: Any,
        stand_in: PlaceholderParameter,
        read: Callable[[], torch.Tensor],
        keep: Callable[[torch.Tensor], None],
    ) -> torch.Tensor:
        ctx.dtype, ctx.device, ctx.keep = stand_in.dtype, stand_in.device, keep
        return read()

    @staticmethod
    def backward(ctx: Any, grads: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        # Autograd may give the same memory to a parameter, whose gradient is then changed in place.
        uncompiled(ctx.keep, grads.clone(memory_format=torch.contiguous_format))
        return torch.empty(0, dtype=ctx.dtype, device=ctx.device), None, None


class WeightHandle:
    """What ``embedding.weight`` gives: the flags of a parameter, and a clear error for its values.

    The stand-in has no elements, so ``weight.shape`` or ``weight.norm()`` of it would mislead.
    """

    __slots__ = ("_stand_in", "device", "dtype", "shape")

    def __init__(
        self, stand_in: PlaceholderParameter, shape: tuple[int, ...], dtype: torch.dtype
    ) -> None:
        self._stand_in = stand_in
        self.device, self.dtype, self.shape = stand_in.gradient.device, dtype, torch.Size(shape)

    @property
    def requires_grad(self) -> bool:
        return bool(self._stand_in.requires_grad)

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self._stand_in.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @property
    def grad(self) -> GradProxy | None:
        return self._stand_in.grad

    @grad.setter
    def grad(self, value: None) -> None:
        self._stand_in.grad = value

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(NO_WEIGHT_TENSOR)

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(NO_WEIGHT_TENSOR)

    @classmethod
    def __torch_function__(cls, *call: Any, **options: Any) -> NoReturn:
        raise TypeError(NO_WEIGHT_TENSOR)


NO_WEIGHT_TENSOR = (
    "the weight of a spanmem Embedding is no tensor, since its rows lie in embedding.store; read "
    "them with embedding(ids), and set them with init= or load_state_dict({'weight': rows})"
)
