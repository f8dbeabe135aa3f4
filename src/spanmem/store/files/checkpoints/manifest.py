"""A checkpoint's manifest. docs/formats.md describes it."""

import json
import math
import os
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np
from xxhash import xxh3_64_hexdigest

from spanmem.errors import DamagedData
from spanmem.io.filesystems.paths import StoragePath
from spanmem.io.listing.manifest import CHECKPOINT_FORMAT, JSON_NAME, PARQUET_NAME, TABLE_FORMAT
from spanmem.store.files.types import Shape
from spanmem.store.kernels.dtypes import as_dtype

_FORMAT_VERSION = 1
_DIGITS = 16
_END = b'"\n}\n'
_STORES = {"tensor": "DistTensor", "kv": "KVStore"}
_CLASSES = _STORES | {"graph": "Graph", "hetero": "HeteroGraph"}


@dataclass(frozen=True)
class CheckpointColumn:
    name: str
    dtype: np.dtype[Any]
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
    """Each column's ``files`` are in the order of their rows. ``rows`` is a store's alone."""

    file_name: ClassVar[str] = JSON_NAME
    kind: str
    rows: int
    columns: list[CheckpointColumn]
    notes: dict[str, Any]
    files: list[CheckpointFile]

    def to_bytes(self) -> bytes:
        fields = {"format": CHECKPOINT_FORMAT, "format_version": _FORMAT_VERSION} | asdict(self)
        fields["columns"] = [asdict(c) | {"dtype": c.dtype.name} for c in self.columns]
        body = json.dumps(fields | {"checksum": ""}, indent=1).removesuffix('"\n}').encode()
        return _sealed(body)

    def length_of(self, column: int) -> int:
        return sum(file.rows for file in self.files if file.column == column)

    def fingerprint(self) -> str:
        return f"a checkpoint with checksum {self.to_bytes()[-_DIGITS - len(_END) :].decode()[:8]}"

    @classmethod
    def load(cls, folder: StoragePath, kind: str | None) -> "CheckpointManifest":
        fields = _verified(folder)
        try:
            found = cls._of(fields)
        except (ValueError, KeyError, TypeError) as error:
            raise _damaged(folder, repr(error)) from None
        if kind not in (None, found.kind):
            name = _CLASSES[found.kind]
            raise ValueError(f"{folder.label} holds a {name}; read it with {name}.load")
        return found

    @classmethod
    def _of(cls, fields: dict[str, Any]) -> "CheckpointManifest":
        columns = [
            CheckpointColumn(c["name"], as_dtype(c["dtype"]), tuple(c["row_shape"]))
            for c in fields["columns"]
        ]
        files = [
            CheckpointFile(f["name"], f["column"], f["rows"], f["checksum"])
            for f in fields["files"]
        ]
        if fields["kind"] not in _CLASSES or len(columns) < 1 + (fields["kind"] == "kv"):
            raise ValueError("its kind or columns are wrong")
        if any(os.path.basename(file.name) != file.name or file.rows < 0 for file in files):
            raise ValueError("a file's name or rows are wrong")
        found = cls(fields["kind"], fields["rows"], columns, dict(fields["notes"]), files)
        lengths = map(found.length_of, range(len(columns)))
        if found.kind in _STORES and any(length != found.rows for length in lengths):
            raise ValueError("the files' rows do not add up")
        return found


@dataclass(frozen=True)
class CheckpointSchema:
    """What is known of a checkpoint before its files are written."""

    kind: str
    columns: list[CheckpointColumn]
    notes: dict[str, Any]

    def with_files(self, files: list[CheckpointFile]) -> CheckpointManifest:
        rows = sum(file.rows for file in files if file.column == 0) if self.kind in _STORES else 0
        return CheckpointManifest(self.kind, rows, self.columns, self.notes, files)


def _sealed(body: bytes) -> bytes:
    return body + xxh3_64_hexdigest(body).encode() + _END


def _verified(folder: StoragePath) -> dict[str, Any]:
    try:
        data = (folder / JSON_NAME).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        if (folder / PARQUET_NAME).exists():
            raise _is_a_table(folder) from None
        fault = f"has no {JSON_NAME}" if folder.exists() else "does not exist"
        raise FileNotFoundError(f"{folder.label} {fault}; name a folder that save wrote") from None
    try:
        fields: dict[str, Any] = json.loads(data)
        format, version = fields["format"], fields["format_version"]
        is_newer = version > _FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(folder, repr(error)) from None
    if format == TABLE_FORMAT:
        raise _is_a_table(folder)
    # Before the checksum, which a later version may compute in another way.
    if format == CHECKPOINT_FORMAT and is_newer:
        raise ValueError(
            f"{(folder / JSON_NAME).label} has format version {version}; upgrade spanmem to read it"
        )
    if format != CHECKPOINT_FORMAT or data != _sealed(data[: -_DIGITS - len(_END)]):
        raise _damaged(folder, "its checksum does not match")
    return fields


def _is_a_table(folder: StoragePath) -> ValueError:
    return ValueError(f"{folder.label} is Parquet, not a checkpoint; read it with from_parquet")


def _damaged(folder: StoragePath, detail: str) -> DamagedData:
    return DamagedData(
        f"{(folder / JSON_NAME).label} is damaged or not spanmem's ({detail}); copy it again, "
        "or use another checkpoint"
    )
