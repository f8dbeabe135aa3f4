"""The methods of `DistTensor` that read and write files. docs/store-files.md is the manual.

Each imports its format when called, so that a tensor alone does not load the readers and writers.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from spanmem.store.files.types import FileBackedTensor, PathName, SomeTensor

if TYPE_CHECKING:
    from spanmem.query.dataset import Dataset


class TensorFiles:
    """A base class of `DistTensor`. In each method, an error on any rank is raised on all."""

    def save(
        self: FileBackedTensor, folder: PathName, overwrite: bool = False, *, filesystem: Any = None
    ) -> None:
        """Write a checkpoint with the optimizer's state, which appears whole or not at all.

        All ranks call this together. The path may be a URL, or on a ``filesystem`` of pyarrow's or
        fsspec's.
        """
        from spanmem.store.files.checkpoints import tensor

        tensor.save(self, folder, overwrite, filesystem)

    @classmethod
    def load(
        cls: Callable[..., SomeTensor],
        folder: PathName,
        *,
        filesystem: Any = None,
        optimizer_state: bool = True,
        **options: Any,
    ) -> SomeTensor:
        """Load a checkpoint that was saved with any number of ranks, device, layout or location.

        All ranks call this together. ``options`` are the constructor's. The path may be a URL, or
        on a ``filesystem`` of pyarrow's or fsspec's. Without ``optimizer_state``, only the rows are
        read and held.
        """
        from spanmem.store.files.checkpoints import tensor

        return tensor.load(cls, folder, filesystem, optimizer_state, options)

    def restore(self: FileBackedTensor, folder: PathName, *, filesystem: Any = None) -> None:
        """`load` in place, once the whole checkpoint is verified. State that it lacks is zeroed.

        All ranks call this together. The path may be a URL, or on a ``filesystem`` of pyarrow's or
        fsspec's.
        """
        from spanmem.store.files.checkpoints import tensor

        tensor.restore(self, folder, filesystem)

    @classmethod
    def from_npy(
        cls: Callable[..., SomeTensor],
        paths: PathName | Sequence[PathName],
        dtype: Any = None,
        **options: Any,
    ) -> SomeTensor:
        """Read files on a disk, joined in the order given. Each rank reads only its own rows.

        All ranks call this together. ``options`` are the constructor's.
        """
        from spanmem.store.files.formats import npy

        return npy.load(cls, paths, dtype, options)

    @classmethod
    def from_parquet(
        cls: Callable[..., SomeTensor],
        paths: PathName | Sequence[PathName],
        columns: str | Sequence[str] | None = None,
        dtype: Any = None,
        *,
        schema: Any = None,
        filesystem: Any = None,
        **options: Any,
    ) -> SomeTensor:
        """Read rows in the files' order, from scalar columns, one a feature, or one of lists.

        A scalar column that is named alone, not in a list, gives one dimension. All ranks call this
        together. ``options`` are the constructor's. The path, ``schema`` and ``filesystem`` are
        as for `read_parquet`.
        """
        from spanmem.store.files.formats import parquet

        return parquet.load(cls, paths, columns, dtype, filesystem, options, schema)

    @classmethod
    def from_dataset(
        cls: Callable[..., SomeTensor],
        ds: "Dataset",
        values: str | Sequence[str],
        ids: str | None = None,
        rows: int | None = None,
        dtype: Any = None,
        **options: Any,
    ) -> SomeTensor:
        """Make a tensor from a dataset, whose plan may be run more than once.

        ``values`` are columns as in `from_parquet`.

        With ``ids``, which may not repeat, rows that are not named are zeros, and ``rows`` is by
        default the largest id plus one. Without, the rows are in the dataset's order. All ranks
        call this together. ``options`` are the constructor's.
        """
        from spanmem.store.files.formats import datasets

        return datasets.load_tensor(cls, ds, values, ids, rows, dtype, options)

    @classmethod
    def from_parts(
        cls: Callable[..., SomeTensor],
        source: PathName | Sequence[PathName],
        dtype: Any,
        width: int | None = None,
        **options: Any,
    ) -> SomeTensor:
        """Read WholeGraph's binary files, given their prefix or a list of them.

        With no ``width``, or 0, the tensor has one dimension.

        All ranks call this together. ``options`` are the constructor's.
        """
        from spanmem.store.files.formats import parts

        return parts.load(cls, source, dtype, width, options)

    def read_parts(self: FileBackedTensor, source: PathName | Sequence[PathName]) -> None:
        """`from_parts` in place. No row changes unless the files have exactly the tensor's size.

        All ranks call this together.
        """
        from spanmem.store.files.formats import parts

        parts.read(self, source)

    def to_parts(self: FileBackedTensor, prefix: PathName, overwrite: bool = False) -> None:
        """Write ``{prefix}_part_{i}_of_{n}``, one a rank, in place of all parts of that prefix.

        All ranks call this together.
        """
        from spanmem.store.files.formats import parts

        parts.write(self, prefix, overwrite)

    def to_npy(self: FileBackedTensor, path: PathName, overwrite: bool = False) -> None:
        """Write one file at exactly this path, which appears whole or not at all.

        All ranks call this together.
        """
        from spanmem.store.files.formats import npy

        npy.write(self, path, overwrite)

    def to_parquet(
        self: FileBackedTensor,
        folder: PathName,
        overwrite: bool = False,
        scalar_columns: bool = False,
        *,
        filesystem: Any = None,
    ) -> None:
        """Write columns ``id`` and ``values``; or with ``scalar_columns``, ``f0``, ``f1``, etc.

        The folder appears whole or not at all. bfloat16 is written as float32. All ranks call this
        together. The path may be a URL, or on a ``filesystem`` of pyarrow's or fsspec's.
        """
        from spanmem.store.files.formats import parquet

        parquet.write(self, folder, overwrite, scalar_columns, filesystem)

    def to_dataset(self: FileBackedTensor) -> "Dataset":
        """Return a spillable copy, with columns ``id`` and ``values``.

        All ranks call this together.
        """
        from spanmem.store.files.formats import datasets

        return datasets.to_dataset(self)
