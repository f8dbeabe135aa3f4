"""The manifest of an output folder, which lists its files. docs/formats.md describes it."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_64_hexdigest

from spanmem.errors import DamagedData
from spanmem.io.filesystems.paths import StoragePath, locate, reporting_damage
from spanmem.io.parquet.writer.encodings import empty_file

PARQUET_NAME = "spanmem-manifest.parquet"
"""It sorts after the parts, so that a reader that lists the folder has partition p in place p."""
JSON_NAME = "_spanmem.json"
"""Checkpoints have this manifest, and so do output folders of format version 1."""
NAMES = (PARQUET_NAME, JSON_NAME)
"""While one output replaces another both may be there, and then the first counts."""

TABLE_FORMAT = "spanmem-partitions"
CHECKPOINT_FORMAT = "spanmem-checkpoint"
_FORMAT_VERSION = 2
_TEXT_KEY, _CHECKSUM_KEY = b"spanmem.manifest", b"spanmem.manifest_checksum"


def part_name(partition: int) -> str:
    return f"part-{partition:05}.parquet"


class WritableManifest(Protocol):
    """The manifest of an output folder or of a checkpoint, ready to be written."""

    file_name: ClassVar[str]

    def to_bytes(self) -> bytes: ...


@dataclass(frozen=True)
class PartitionKey:
    name: str
    type: str


@dataclass(frozen=True)
class PartFile:
    """One file of an output. Its ``name`` is a path from the folder that holds the manifest.

    Format version 1 has no ``footer_checksum``.
    """

    name: str
    rows: int
    bytes: int
    footer_checksum: str | None


@dataclass(frozen=True)
class Manifest:
    """The files of an output, in order. If there are ``keys``, file p is hash partition p."""

    hash_version: int
    keys: list[PartitionKey]
    partitions: int
    rows: int
    files: list[PartFile]

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """Read the manifest of an output of the current format version."""
        return cls.load(locate(folder / PARQUET_NAME))

    @classmethod
    def load(cls, place: StoragePath) -> "Manifest":
        """Read a manifest file of any format version."""
        fields = read_fields(place)
        if fields["format"] != TABLE_FORMAT:
            folder = os.path.dirname(place.label)
            raise ValueError(f"{folder} is a checkpoint, not a table; open it with load")
        if (version := fields["format_version"]) > _FORMAT_VERSION:
            raise ValueError(
                f"{place.label} has format version {version}; upgrade spanmem to read it"
            )
        try:
            keys = [PartitionKey(key["name"], key["type"]) for key in fields["keys"]]
            files = _parts_of(fields["files"], version)
            return cls(fields["hash_version"], keys, fields["partitions"], fields["rows"], files)
        except (ValueError, KeyError, TypeError) as error:
            raise _damaged(place, repr(error)) from None

    def to_json(self) -> bytes:
        # A list for each field keeps a million files within the 100 MB that readers allow a string.
        files = {
            "name": [part.name for part in self.files],
            "rows": [part.rows for part in self.files],
            "bytes": [part.bytes for part in self.files],
            "footer_checksum": [part.footer_checksum for part in self.files],
        }
        fields = {
            "format": TABLE_FORMAT,
            "format_version": _FORMAT_VERSION,
            "hash_version": self.hash_version,
            "keys": [asdict(key) for key in self.keys],
            "partitions": self.partitions,
            "rows": self.rows,
            "files": files,
        }
        return json.dumps(fields, separators=(",", ":")).encode()


@dataclass(frozen=True)
class ManifestFile:
    """A manifest as it is stored: in the footer of a Parquet file with the parts' schema."""

    file_name: ClassVar[str] = PARQUET_NAME
    manifest: Manifest
    schema: pa.Schema

    def to_bytes(self) -> bytes:
        text = self.manifest.to_json()
        metadata = {_TEXT_KEY: text, _CHECKSUM_KEY: xxh3_64_hexdigest(text).encode()}
        return empty_file(self.schema, metadata)


def find_manifest(folder: str, exists: Callable[[str], bool]) -> str | None:
    """Return the path of the manifest that counts in a folder, if it has one."""
    paths = (os.path.join(folder, name) for name in NAMES)
    return next(filter(exists, paths), None)


def read_fields(place: StoragePath) -> dict[str, Any]:
    """Return the JSON of a table's or a checkpoint's manifest, whatever its format version."""
    data = place.read_bytes()
    text = _text_in_footer(place, data) if place.path.endswith(PARQUET_NAME) else data
    try:
        fields: dict[str, Any] = json.loads(text)
        is_ours = fields["format"] in (TABLE_FORMAT, CHECKPOINT_FORMAT)
        if not is_ours or not isinstance(fields["format_version"], int):
            raise ValueError("its format is unknown")
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(place, repr(error)) from None
    return fields


def listed_names(place: StoragePath) -> list[str]:
    """Return the names of the files that a table's or a checkpoint's manifest lists."""
    fields = read_fields(place)
    if fields["format"] == TABLE_FORMAT:
        return [part.name for part in Manifest.load(place).files]
    try:
        return [file["name"] for file in fields["files"]]
    except (KeyError, TypeError) as error:
        raise _damaged(place, repr(error)) from None


def manifest_mismatch_error(label: str, fault: str) -> DamagedData:
    """Return the error for a file that differs from what its manifest says."""
    return DamagedData(
        f"{label} {fault}. If the output was overwritten after it was opened, open it again. "
        f"Otherwise restore the file, or delete its output's manifest ({PARQUET_NAME} or "
        f"{JSON_NAME}) to read the files as they are"
    )


def _text_in_footer(place: StoragePath, data: bytes) -> bytes:
    try:
        with reporting_damage(place.label, "Parquet"):
            metadata: Mapping[bytes, bytes] = pq.read_metadata(pa.BufferReader(data)).metadata or {}
    except (DamagedData, UnicodeDecodeError):
        raise _damaged(place, "its footer cannot be read") from None
    text = metadata.get(_TEXT_KEY, b"")
    if metadata.get(_CHECKSUM_KEY) != xxh3_64_hexdigest(text).encode():
        raise _damaged(place, "its checksum does not match")
    return text


def _parts_of(files: Any, version: int) -> list[PartFile]:
    if version == 1:
        return [PartFile(file["name"], file["rows"], file["bytes"], None) for file in files]
    columns = files["name"], files["rows"], files["bytes"], files["footer_checksum"]
    return [PartFile(*values) for values in zip(*columns, strict=True)]


def _damaged(place: StoragePath, detail: str) -> DamagedData:
    return DamagedData(
        f"{place.label} is damaged or not spanmem's ({detail}); delete it to read the files as "
        "they are"
    )
