"""``_spanmem.json``, which says how a folder is partitioned. docs/formats.md describes it."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Protocol

from spanmem.errors import DamagedData
from spanmem.files.systems import Place, locate

NAME = "_spanmem.json"
_FORMAT = "spanmem-partitions"
_FORMAT_VERSION = 1
_REMEDY = f"delete {NAME} to read the files as they are"


def part_name(partition: int) -> str:
    return f"part-{partition:05}.parquet"


class Description(Protocol):
    """A manifest of any format. Its JSON has ``files``, each with a ``name``."""

    def to_bytes(self) -> bytes: ...


def listed_names(place: Place) -> list[str]:
    """The files of a `Description`."""
    try:
        return [file["name"] for file in json.loads(place.read_bytes())["files"]]
    except (ValueError, KeyError, TypeError):
        return [part.name for part in Manifest.load(place).files]  # which says what is wrong


@dataclass(frozen=True)
class Key:
    name: str
    type: str


@dataclass(frozen=True)
class Part:
    name: str
    rows: int
    bytes: int


@dataclass(frozen=True)
class Manifest:
    """``files`` has an entry for each partition, in order. With no ``keys``, they are mere runs."""

    hash_version: int
    keys: list[Key]
    partitions: int
    rows: int
    files: list[Part]

    def to_bytes(self) -> bytes:
        fields = {"format": _FORMAT, "format_version": _FORMAT_VERSION} | asdict(self)
        return (json.dumps(fields, indent=1) + "\n").encode()

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        return cls.load(locate(folder / NAME))

    @classmethod
    def load(cls, place: Place) -> "Manifest":
        try:
            fields = json.loads(place.read_bytes())
            if fields["format"] != _FORMAT:
                raise KeyError("format")
            if (version := fields["format_version"]) <= _FORMAT_VERSION:
                keys = [Key(key["name"], key["type"]) for key in fields["keys"]]
                files = [Part(f["name"], f["rows"], f["bytes"]) for f in fields["files"]]
                return cls(
                    fields["hash_version"], keys, fields["partitions"], fields["rows"], files
                )
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedData(
                f"{place.label} is damaged or not spanmem's ({error!r}); {_REMEDY}"
            ) from None
        raise ValueError(f"{place.label} has format version {version}; upgrade spanmem to read it")

    def check(self, folder: str, sizes: Mapping[str, int]) -> None:
        """Raises unless each listed file is among ``sizes``, at the size that is listed."""
        for part in self.files:
            if (size := sizes.get(part.name)) != part.bytes:
                fault = "is missing" if size is None else f"has {size:,} bytes"
                raise DamagedData(
                    f"{os.path.join(folder, part.name)} {fault}, but {NAME} lists it with "
                    f"{part.bytes:,} bytes; restore it, or {_REMEDY}"
                )
