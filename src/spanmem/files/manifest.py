"""``_spanmem.json``, which says how a folder is partitioned. docs/formats.md describes it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from spanmem.errors import DamagedData
from spanmem.files.output import naming_the_folder, sync

NAME = "_spanmem.json"
_FORMAT = "spanmem-partitions"
_FORMAT_VERSION = 1


def part_name(partition: int) -> str:
    return f"part-{partition:05}.parquet"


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
    """``files`` has an entry for each partition, in order."""

    hash_version: int
    keys: list[Key]
    partitions: int
    rows: int
    files: list[Part]

    def write(self, folder: Path) -> None:
        fields = {"format": _FORMAT, "format_version": _FORMAT_VERSION} | asdict(self)
        with naming_the_folder(folder.parent):
            (folder / NAME).write_text(json.dumps(fields, indent=1) + "\n", "utf-8")
            sync(folder / NAME)

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / NAME
        try:
            fields = json.loads(path.read_bytes())
            if fields["format"] != _FORMAT:
                raise KeyError("format")
            if (version := fields["format_version"]) <= _FORMAT_VERSION:
                keys = [Key(key["name"], key["type"]) for key in fields["keys"]]
                files = [Part(f["name"], f["rows"], f["bytes"]) for f in fields["files"]]
                return cls(
                    fields["hash_version"], keys, fields["partitions"], fields["rows"], files
                )
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedData(f"{path} is damaged or not spanmem's ({error!r})") from None
        raise ValueError(f"{path} has format version {version}; upgrade spanmem to read it")
