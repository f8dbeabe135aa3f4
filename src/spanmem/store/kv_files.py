"""The methods of `KVStore` that read and write files. docs/store-files.md is the manual."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from spanmem.store.files.types import FileBackedKV, PathName, SomeKV

if TYPE_CHECKING:
    from spanmem.query.dataset import Dataset


class KVFiles:
    """A base class of `KVStore`. In each method, an error on any rank is raised on all."""

    def save(
        self: FileBackedKV, folder: PathName, overwrite: bool = False, *, filesystem: Any = None
    ) -> None:
        """Write a checkpoint with the optimizer's state, which appears whole or not at all.

        All ranks call this together. The path may be a URL, or on a ``filesystem`` of pyarrow's or
        fsspec's.
        """
        from spanmem.store.files.checkpoints import kv

        kv.save(self, folder, overwrite, filesystem)

    @classmethod
    def load(
        cls: Callable[..., SomeKV],
        folder: PathName,
        *,
        filesystem: Any = None,
        optimizer_state: bool = True,
        **options: Any,
    ) -> SomeKV:
        """Load a checkpoint that was saved with any number of ranks, device or location.

        All ranks call this together. ``options`` are the constructor's. The path may be a URL, or
        on a ``filesystem`` of pyarrow's or fsspec's. Without ``optimizer_state``, only the rows are
        read and held.
        """
        from spanmem.store.files.checkpoints import kv

        return kv.load(cls, folder, filesystem, optimizer_state, options)

    def restore(self: FileBackedKV, folder: PathName, *, filesystem: Any = None) -> None:
        """`load` in place, once the whole checkpoint is verified. Other keys are dropped.

        All ranks call this together. The path may be a URL, or on a ``filesystem`` of pyarrow's or
        fsspec's.
        """
        from spanmem.store.files.checkpoints import kv

        kv.restore(self, folder, filesystem)

    @classmethod
    def from_dataset(
        cls: Callable[..., SomeKV],
        ds: "Dataset",
        values: str | Sequence[str],
        keys: str,
        dtype: Any = None,
        **options: Any,
    ) -> SomeKV:
        """Make a store with a row for each integer in column ``keys``, which may not repeat.

        ``values`` are scalar columns, one a feature, or one column of lists. All ranks call this
        together. ``options`` are the constructor's.
        """
        from spanmem.store.files.formats import datasets

        return datasets.load_kv(cls, ds, values, keys, dtype, options)
