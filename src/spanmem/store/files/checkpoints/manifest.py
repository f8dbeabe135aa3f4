"""Reads and writes a checkpoint's manifest. docs/formats.md describes it.

The fields of these dataclasses are the manifest's JSON keys, so their names must not change.
"""

import json
import math
import os
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from xxhash import xxh3_64_hexdigest

from spanmem.errors import DamagedData
from spanmem.io.filesystems.paths import StoragePath
from spanmem.io.listing.manifest import CHECKPOINT_FORMAT, JSON_NAME, PARQUET_NAME, TABLE_FORMAT
from spanmem.store.files.types import Shape
from spanmem.store.kernels.dtypes import DType, as_dtype

_FORMAT_VERSION = 1
# The last value in the JSON is the checksum of all the bytes before that value.
_CHECKSUM_DIGITS = 16
_AFTER_CHECKSUM = b'"\n}\n'
_TRAILER_BYTES = _CHECKSUM_DIGITS + len(_AFTER_CHECKSUM)

_STORE_KINDS = ("tensor", "kv")
_CLASS_OF_KIND = {
    "tensor": "DistTensor",
    "kv": "KVStore",
    "graph": "Graph",
    "hetero": "HeteroGraph",
}


@dataclass(frozen=True)
class CheckpointColumn:
    """The name and row type of one array in a checkpoint."""

    name: str
    dtype: DType
    row_shape: Shape

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.name!r} as {self.dtype.name} with a row shape of {self.row_shape}"


@dataclass(frozen=True)
class CheckpointFile:
    """A file with a run of one column's rows."""

    name: str
    column: int
    rows: int
    checksum: str


@dataclass(frozen=True)
class CheckpointManifest:
    """What a checkpoint holds."""

    file_name: ClassVar[str] = JSON_NAME
    kind: str
    rows: int
    """The rows in each column of a store. It is 0 for a graph, whose columns differ in length."""
    columns: list[CheckpointColumn]
    notes: dict[str, Any]
    files: list[CheckpointFile]
    """Each column's files are in the order of their rows."""

    def to_bytes(self) -> bytes:
        fields = {"format": CHECKPOINT_FORMAT, "format_version": _FORMAT_VERSION} | asdict(self)
        fields["columns"] = [asdict(each) | {"dtype": each.dtype.name} for each in self.columns]
        fields["checksum"] = ""
        before_checksum = json.dumps(fields, indent=1).removesuffix('"\n}')
        return _with_checksum(before_checksum.encode())

    def length_of(self, column: int) -> int:
        return sum(file.rows for file in self.files if file.column == column)

    def fingerprint(self) -> str:
        """Describe the checkpoint, so that ranks can check that they have the same one."""
        checksum = self.to_bytes()[-_TRAILER_BYTES:].decode()
        return f"a checkpoint with checksum {checksum[:8]}"

    @classmethod
    def load(cls, folder: StoragePath, kind: str | None) -> "CheckpointManifest":
        """Read and verify a folder's manifest, which must be of ``kind`` unless that is None."""
        fields = _read_verified(folder)
        try:
            manifest = cls._from_fields(fields)
        except (ValueError, KeyError, TypeError) as error:
            raise _damaged(folder, repr(error)) from None
        if kind not in (None, manifest.kind):
            name = _CLASS_OF_KIND[manifest.kind]
            raise ValueError(f"{folder.label} holds a {name}; read it with {name}.load")
        return manifest

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> "CheckpointManifest":
        columns = [
            CheckpointColumn(
                name=column["name"],
                dtype=as_dtype(column["dtype"]),
                row_shape=tuple(column["row_shape"]),
            )
            for column in fields["columns"]
        ]
        files = [
            CheckpointFile(
                name=file["name"],
                column=file["column"],
                rows=file["rows"],
                checksum=file["checksum"],
            )
            for file in fields["files"]
        ]
        kind = fields["kind"]
        min_columns = 2 if kind == "kv" else 1
        if kind not in _CLASS_OF_KIND or len(columns) < min_columns:
            raise ValueError("its kind or columns are wrong")
        if any(os.path.basename(file.name) != file.name or file.rows < 0 for file in files):
            raise ValueError("a file's name or rows are wrong")
        manifest = cls(
            kind=kind,
            rows=fields["rows"],
            columns=columns,
            notes=dict(fields["notes"]),
            files=files,
        )
        lengths = map(manifest.length_of, range(len(columns)))
        if kind in _STORE_KINDS and any(length != manifest.rows for length in lengths):
            raise ValueError("the files' rows do not add up")
        return manifest


@dataclass(frozen=True)
class CheckpointSchema:
    """What is known of a checkpoint before its files are written."""

    kind: str
    columns: list[CheckpointColumn]
    notes: dict[str, Any]

    def with_files(self, files: list[CheckpointFile]) -> CheckpointManifest:
        rows = 0
        if self.kind in _STORE_KINDS:
            rows = sum(file.rows for file in files if file.column == 0)
        return CheckpointManifest(
            kind=self.kind, rows=rows, columns=self.columns, notes=self.notes, files=files
        )


def _with_checksum(data: bytes) -> bytes:
    return data + xxh3_64_hexdigest(data).encode() + _AFTER_CHECKSUM


def _read_verified(folder: StoragePath) -> dict[str, Any]:
    """Return the manifest's fields, once its format, version and checksum are right."""
    path = folder / JSON_NAME
    try:
        data = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        if (folder / PARQUET_NAME).exists():
            raise _is_a_table(folder) from None
        fault = f"has no {JSON_NAME}" if folder.exists() else "does not exist"
        raise FileNotFoundError(f"{folder.label} {fault}; name a folder that save wrote") from None
    try:
        fields: dict[str, Any] = json.loads(data)
        format_name = fields["format"]
        version = fields["format_version"]
        is_newer = version > _FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(folder, repr(error)) from None
    if format_name == TABLE_FORMAT:
        raise _is_a_table(folder)
    # This comes before the checksum, which a later version may compute in another way.
    if format_name == CHECKPOINT_FORMAT and is_newer:
        raise ValueError(f"{path.label} has format version {version}; upgrade spanmem to read it")
    if format_name != CHECKPOINT_FORMAT or data != _with_checksum(data[:-_TRAILER_BYTES]):
        raise _damaged(folder, "its checksum does not match")
    return fields


def _is_a_table(folder: StoragePath) -> ValueError:
    return ValueError(f"{folder.label} is Parquet, not a checkpoint; read it with from_parquet")


def _damaged(folder: StoragePath, detail: str) -> DamagedData:
    return DamagedData(
        f"{(folder / JSON_NAME).label} is damaged or not spanmem's ({detail}); copy it again, "
        "or use another checkpoint"
    )
