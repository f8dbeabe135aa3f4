"""The methods of `KVStore` that read and write files. docs/store-files.md is the manual."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from spanmem.store.files.seams import Keyed, Name, SomeKeyed

if TYPE_CHECKING:
    from spanmem.dataset.dataset import Dataset


class KVFiles:
    """An error on any rank is raised on all."""

    def save(self: Keyed, folder: Name, overwrite: bool = False, *, filesystem: Any = None) -> None:
        """A checkpoint with the optimizer's state, which appears whole or not at all.

        All ranks call this together. The path may be a URL, or on a ``filesystem`` of pyarrow's or
        fsspec's.
        """
        from spanmem.store.files import kv_checkpoint

        kv_checkpoint.save(self, folder, overwrite, filesystem)

    @classmethod
    def load(
        cls: Callable[..., SomeKeyed],
        folder: Name,
        *,
        filesystem: Any = None,
        optimizer_state: bool = True,
        **options: Any,
    ) -> SomeKeyed:
        """From a checkpoint of any number of ranks, device or location.

        All ranks call this together. ``options`` are the constructor's. The path may be a URL, or
        on a ``filesystem`` of pyarrow's or fsspec's. Without ``optimizer_state``, only the rows are
        read and held.
        """
        from spanmem.store.files import kv_checkpoint

        return kv_checkpoint.load(cls, folder, filesystem, optimizer_state, options)

    def restore(self: Keyed, folder: Name, *, filesystem: Any = None) -> None:
        """`load` in place, once the whole checkpoint is verified. Other keys are dropped.

        All ranks call this together. The path may be a URL, or on a ``filesystem`` of pyarrow's or
        fsspec's.
        """
        from spanmem.store.files import kv_checkpoint

        kv_checkpoint.restore(self, folder, filesystem)

    @classmethod
    def from_dataset(
        cls: Callable[..., SomeKeyed],
        ds: "Dataset",
        values: str | Sequence[str],
        keys: str,
        dtype: Any = None,
        **options: Any,
    ) -> SomeKeyed:
        """A row for each of the integers in column ``keys``, which may not repeat.

        ``values`` are scalar columns, one a feature, or one column of lists. All ranks call this
        together. ``options`` are the constructor's.
        """
        from spanmem.store.files import datasets

        return datasets.load_keyed(cls, ds, values, keys, dtype, options)
