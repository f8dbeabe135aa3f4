"""Named tensors with a row for each node or each edge."""

from collections.abc import Iterator, MutableMapping, Sequence

from spanmem.collectives.ranks import same_ranks
from spanmem.context import Context
from spanmem.store.tensor import DistTensor


def check_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"an attribute's name must be a string, not {name!r}")
    return name


def check_ranks(ours: Context, theirs: Context, what: str) -> None:
    if not same_ranks(ours, theirs):
        raise ValueError(f"{what} has other ranks than the graph; make both in one context")


def check_tensor(ctx: Context | None, tensor: object, what: str) -> DistTensor:
    if not isinstance(tensor, DistTensor):
        raise TypeError(f"{what} must be a DistTensor, not a {type(tensor).__name__}")
    tensor._live().check_open()
    check_ranks(ctx or tensor.ctx, tensor.ctx, what)
    return tensor


class Attributes(MutableMapping[str, DistTensor]):
    """A dict of `DistTensor`s by name, each with a row for each node or each edge.

    It borrows what is put in it, and checks its length and its ranks. No other rank takes part.
    """

    def __init__(self, ctx: Context, of: str, lengths: Sequence[int]) -> None:
        self._ctx, self._of, self._lengths = ctx, of, list(dict.fromkeys(lengths))
        self._tensors: dict[str, DistTensor] = {}

    def __getitem__(self, name: str) -> DistTensor:
        if name not in self._tensors:
            known = ", ".join(self._tensors) or "none"
            raise KeyError(f"the {self._of} have no attribute {name!r}; they have {known}")
        return self._tensors[name]

    def __setitem__(self, name: str, tensor: DistTensor) -> None:
        what = f"attribute {check_name(name)!r}"
        if len(check_tensor(self._ctx, tensor, what)) not in self._lengths:
            wanted = " or ".join(f"{length:,}" for length in self._lengths)
            raise ValueError(
                f"{what} has {len(tensor):,} rows, but there are {wanted} {self._of}; give a row "
                "for each"
            )
        self._tensors[name] = tensor

    def __delitem__(self, name: str) -> None:
        self[name]
        del self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return repr(self._tensors)
