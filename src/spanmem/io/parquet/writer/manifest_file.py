"""Stores a table's manifest as a Parquet file, so that other readers of the folder accept it."""

from dataclasses import dataclass
from typing import ClassVar

import pyarrow as pa

from spanmem.io.listing.manifest import PARQUET_NAME, Manifest
from spanmem.io.parquet.writer.options import empty_file


@dataclass(frozen=True)
class ManifestFile:
    """A `WritableManifest` in the footer of a Parquet file with the parts' schema and no rows."""

    file_name: ClassVar[str] = PARQUET_NAME
    manifest: Manifest
    schema: pa.Schema

    def to_bytes(self) -> bytes:
        return empty_file(self.schema, self.manifest.to_footer_metadata())
