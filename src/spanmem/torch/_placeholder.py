"""The parameter that stands for an embedding's rows in a model's ``parameters()`` and autograd."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, Self

import torch

from spanmem.store.backend.base import StoreBackend
from spanmem.torch._grad_proxy import GradProxy
from spanmem.torch._gradients import GradientBatch, SparseGradient
from spanmem.torch._interop.private_api import current_backward_pass
from spanmem.torch._interop.tracing import uncompiled
from spanmem.torch._no_values import NoValues

NO_WEIGHT_TENSOR = (
    "the weight of a spanmem Embedding is no tensor, since its rows lie in embedding.store; read "
    "them with embedding(ids), and set them with init= or load_state_dict({'weight': rows})"
)


class PlaceholderParameter(NoValues, torch.nn.Parameter):  # type: ignore[misc]
    """A parameter of no elements, through which torch freezes, clears, clips and unscales the rows.

    Its ``grad`` is a `GradProxy`. Autograd's own gradient for it is empty, and is never shown.
    """

    data: torch.Tensor
    gradient: SparseGradient
    grad_proxy: GradProxy
    embedding: Callable[[], Any]
    """Returns the `Embedding`, or None once that is gone."""
    optimizer: Callable[[], Any]
    """Returns the optimizer that trains the rows, or None."""
    pending_batches: dict[int | None, list[GradientBatch]]
    """The lookups' gradients in each backward pass that is under way, or has failed."""

    @classmethod
    def of(cls, embedding: torch.nn.Module, backend: StoreBackend) -> Self:
        gradient = SparseGradient(backend)
        placeholder = cls(torch.empty(0, device=gradient.device))
        placeholder.gradient = gradient
        placeholder.grad_proxy = GradProxy.of(gradient)
        placeholder.embedding = weakref.ref(embedding)
        placeholder.optimizer = lambda: None
        placeholder.pending_batches = {}
        placeholder.register_post_accumulate_grad_hook(partial(uncompiled, cls._accumulate))
        return placeholder

    @property
    def grad(self) -> GradProxy | None:
        """The proxy, if there are gradients. On several ranks another rank may always have some."""
        is_shared = self.gradient.backend.ctx.size > 1 and self.optimizer() is not None
        return self.grad_proxy if is_shared or not self.gradient.is_empty else None

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if value is self.grad_proxy:
            return
        if value is not None and value.numel():
            raise TypeError("to give a spanmem Embedding gradients, use its add_gradients()")
        self.gradient.clear()

    @grad.deleter
    def grad(self) -> None:
        self.gradient.clear()

    def record(self, ids: torch.Tensor, grads: torch.Tensor) -> None:
        """Hold one lookup's gradients until autograd accumulates them."""
        batches = self.pending_batches.setdefault(current_backward_pass(), [])
        batches.append(self.gradient.batch_of(ids, grads))

    def take_gradients(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Remove the ids and gradients for a step, and drop those that were never accumulated."""
        if self.pending_batches and current_backward_pass() is None:
            self.pending_batches.clear()
        return self.gradient.take()

    def add_batches(self, batches: list[GradientBatch]) -> None:
        """Add gradients for the next step, or raise if no optimizer would ever take them."""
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
        """Add this backward pass's gradients. Autograd calls this once it has all of them."""
        batches = self.pending_batches.pop(current_backward_pass(), [])
        if batches:
            self.add_batches(batches)

    def __repr__(self) -> str:
        return "<the parameter that stands for a spanmem Embedding's rows>"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.nn.Parameter:
        return torch.nn.Parameter(self.data.clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


class EmbeddingLookup(torch.autograd.Function):  # type: ignore[misc]
    """Calls ``read`` for the rows, and in the backward pass hands their gradients to ``record``."""

    @staticmethod
    def forward(
        ctx: Any,
        placeholder: PlaceholderParameter,
        read: Callable[[], torch.Tensor],
        record: Callable[[torch.Tensor], None],
    ) -> torch.Tensor:
        ctx.dtype = placeholder.dtype
        ctx.device = placeholder.device
        ctx.record = record
        return read()

    @staticmethod
    def backward(ctx: Any, grads: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        # Autograd may give the same memory to a parameter, whose gradient is then changed in place.
        uncompiled(ctx.record, grads.clone(memory_format=torch.contiguous_format))
        return torch.empty(0, dtype=ctx.dtype, device=ctx.device), None, None


class WeightHandle:
    """What ``embedding.weight`` gives: the flags of a parameter, and a clear error for its values.

    The placeholder has no elements, so ``weight.shape`` or ``weight.norm()`` of it would mislead.
    """

    __slots__ = ("device", "dtype", "placeholder", "shape")

    def __init__(
        self, placeholder: PlaceholderParameter, shape: tuple[int, ...], dtype: torch.dtype
    ) -> None:
        self.placeholder = placeholder
        self.device = placeholder.gradient.device
        self.dtype = dtype
        self.shape = torch.Size(shape)

    @property
    def requires_grad(self) -> bool:
        return bool(self.placeholder.requires_grad)

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.placeholder.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @property
    def grad(self) -> GradProxy | None:
        return self.placeholder.grad

    @grad.setter
    def grad(self, value: None) -> None:
        self.placeholder.grad = value

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(NO_WEIGHT_TENSOR)

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(NO_WEIGHT_TENSOR)

    @classmethod
    def __torch_function__(cls, *call: Any, **options: Any) -> NoReturn:
        raise TypeError(NO_WEIGHT_TENSOR)
