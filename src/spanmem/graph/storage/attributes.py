"""Named tensors with a row for each node or each edge."""

from collections.abc import Iterator, MutableMapping, Sequence

from spanmem.context import Context
from spanmem.graph.storage.validation import check_attribute_name, check_tensor
from spanmem.store.tensor import DistTensor


class Attributes(MutableMapping[str, DistTensor]):
    """A dict of `DistTensor`s by name, each with a row for each node or each edge.

    It borrows what is put in it, and checks its length and its ranks. No other rank takes part.
    """

    def __init__(self, ctx: Context, of: str, lengths: Sequence[int]) -> None:
        self._ctx = ctx
        self._of = of  # "nodes" or "edges", for errors
        self._allowed_lengths = list(dict.fromkeys(lengths))  # two, for a bipartite graph's nodes
        self._tensors: dict[str, DistTensor] = {}

    def __getitem__(self, name: str) -> DistTensor:
        self._check_present(name)
        return self._tensors[name]

    def __setitem__(self, name: str, tensor: DistTensor) -> None:
        what = f"attribute {check_attribute_name(name)!r}"
        check_tensor(self._ctx, tensor, what)
        if len(tensor) not in self._allowed_lengths:
            wanted = " or ".join(f"{length:,}" for length in self._allowed_lengths)
            raise ValueError(
                f"{what} has {len(tensor):,} rows, but there are {wanted} {self._of}; give a row "
                "for each"
            )
        self._tensors[name] = tensor

    def __delitem__(self, name: str) -> None:
        self._check_present(name)
        del self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return repr(self._tensors)

    def _check_present(self, name: str) -> None:
        if name not in self._tensors:
            known = ", ".join(self._tensors) or "none"
            raise KeyError(f"the {self._of} have no attribute {name!r}; they have {known}")
