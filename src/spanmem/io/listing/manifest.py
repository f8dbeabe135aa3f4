"""Reads and encodes the manifest that lists an output's files. docs/formats.md describes it."""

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

PARQUET_NAME = "spanmem-manifest.parquet"
"""The name of a table's manifest.

It sorts after the parts, so that a reader that lists the folder has partition p in place p.
"""
JSON_NAME = "_spanmem.json"
"""The name of a checkpoint's manifest, and of a table's in format version 1."""
NAMES = (PARQUET_NAME, JSON_NAME)
"""While one output replaces another both may be there, and then the first counts."""

TABLE_FORMAT = "spanmem-partitions"
CHECKPOINT_FORMAT = "spanmem-checkpoint"
_FORMAT_VERSION = 2
# A table's manifest is stored under these keys of a Parquet footer.
_JSON_KEY = b"spanmem.manifest"
_CHECKSUM_KEY = b"spanmem.manifest_checksum"


def part_name(partition: int) -> str:
    """Return the name of the file that holds a hash partition."""
    return f"part-{partition:05}.parquet"


class WritableManifest(Protocol):
    """The manifest of an output folder or of a checkpoint, ready to be written."""

    file_name: ClassVar[str]

    def to_bytes(self) -> bytes:
        """Return the contents of the manifest's file."""


@dataclass(frozen=True)
class PartitionKey:
    """A column by whose hash an output is partitioned. ``type`` is its Arrow type, as text."""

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
        version = fields["format_version"]
        if version > _FORMAT_VERSION:
            raise ValueError(
                f"{place.label} has format version {version}; upgrade spanmem to read it"
            )
        try:
            keys = [PartitionKey(key["name"], key["type"]) for key in fields["keys"]]
            files = _decode_parts(fields["files"], version)
            return cls(
                hash_version=fields["hash_version"],
                keys=keys,
                partitions=fields["partitions"],
                rows=fields["rows"],
                files=files,
            )
        except (ValueError, KeyError, TypeError) as error:
            raise _damaged_error(place, repr(error)) from None

    def to_json(self) -> bytes:
        """Return the manifest as JSON, in the current format version."""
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

    def to_footer_metadata(self) -> dict[bytes, bytes]:
        """Return the entries that store this manifest in the footer of a Parquet file."""
        text = self.to_json()
        return {_JSON_KEY: text, _CHECKSUM_KEY: xxh3_64_hexdigest(text).encode()}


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
        raise _damaged_error(place, repr(error)) from None
    return fields


def listed_names(place: StoragePath) -> list[str]:
    """Return the names of the files that a table's or a checkpoint's manifest lists."""
    fields = read_fields(place)
    if fields["format"] == TABLE_FORMAT:
        return [part.name for part in Manifest.load(place).files]
    try:
        return [file["name"] for file in fields["files"]]
    except (KeyError, TypeError) as error:
        raise _damaged_error(place, repr(error)) from None


def manifest_mismatch_error(label: str, difference: str) -> DamagedData:
    """Return the error for a file that differs from what its manifest says."""
    return DamagedData(
        f"{label} {difference}. If the output was overwritten after it was opened, open it again. "
        f"Otherwise restore the file, or delete its output's manifest ({PARQUET_NAME} or "
        f"{JSON_NAME}) to read the files as they are"
    )


def _text_in_footer(place: StoragePath, data: bytes) -> bytes:
    """Return the JSON in the footer of a manifest's Parquet file, once its checksum is checked."""
    try:
        with reporting_damage(place.label, "Parquet"):
            metadata: Mapping[bytes, bytes] = pq.read_metadata(pa.BufferReader(data)).metadata or {}
    except (DamagedData, UnicodeDecodeError):
        raise _damaged_error(place, "its footer cannot be read") from None
    text = metadata.get(_JSON_KEY, b"")
    if metadata.get(_CHECKSUM_KEY) != xxh3_64_hexdigest(text).encode():
        raise _damaged_error(place, "its checksum does not match")
    return text


def _decode_parts(files: Any, version: int) -> list[PartFile]:
    if version == 1:
        return [PartFile(file["name"], file["rows"], file["bytes"], None) for file in files]
    columns = files["name"], files["rows"], files["bytes"], files["footer_checksum"]
    return [PartFile(*values) for values in zip(*columns, strict=True)]


def _damaged_error(place: StoragePath, detail: str) -> DamagedData:
    return DamagedData(
        f"{place.label} is damaged or not spanmem's ({detail}); delete it to read the files as "
        "they are"
    )
