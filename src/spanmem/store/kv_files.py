"""The methods of `KVStore` that read and write files. docs/store-files.md is the manual."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from spanmem.store.files.types import FileBackedKV, PathName, SomeKeyed

if TYPE_CHECKING:
    from spanmem.query.dataset import Dataset


class KVFiles:
    """An error on any rank is raised on all."""

    def save(
        self: FileBackedKV, folder: PathName, overwrite: bool = False, *, filesystem: Any = None
    ) -> None:
        """A checkpoint with the optimizer's state, which appears whole or not at all.

        All ranks call this together. The path may be a URL, or on a ``filesystem`` of pyarrow's or
        fsspec's.
        """
        from spanmem.store.files.checkpoints import kv

        kv.save(self, folder, overwrite, filesystem)

    @classmethod
    def load(
        cls: Callable[..., SomeKeyed],
        folder: PathName,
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
        from spanmem.store.files.formats import datasets

        return datasets.load_keyed(cls, ds, values, keys, dtype, options)
