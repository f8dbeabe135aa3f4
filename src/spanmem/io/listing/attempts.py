"""Tells the files of an output on an object store from those of unfinished attempts to write it.

A store cannot rename, so an attempt writes into the final folder. It has a token, which is in the
names of its files and of an empty marker. docs/formats.md has the steps.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection

from spanmem.errors import DamagedData
from spanmem.io.filesystems.paths import StoragePath
from spanmem.io.listing.manifest import JSON_NAME, PARQUET_NAME, find_manifest, listed_names

STAGING_MARKER = "_spanmem-draft-"
"""With a token, this names the marker of an attempt that has not finished."""
COMMIT_MARKER = "_spanmem-commit-"
"""With a token, this names the marker that an attempt holds as the commit lock."""
_PART_NAME = re.compile(r"part-[0-9-]+\.([0-9a-f]{12})\.(?:parquet|bin)")


def token_of(name: str) -> str | None:
    """Return the token of the attempt that wrote a part, given the part's name."""
    found = _PART_NAME.fullmatch(name)
    return found[1] if found else None


def is_marker(name: str) -> bool:
    """Return whether a name is that of an attempt's marker, or of the commit lock."""
    return name.startswith((STAGING_MARKER, COMMIT_MARKER))


def staging_tokens(names: Collection[str]) -> set[str]:
    """Return the tokens of the attempts whose markers are among a folder's names."""
    return {name.removeprefix(STAGING_MARKER) for name in names if name.startswith(STAGING_MARKER)}


def published(root: StoragePath, paths: Collection[str]) -> list[str]:
    """Return the paths that no attempt is still writing, has given up, or has replaced."""
    by_folder: dict[str, set[str]] = defaultdict(set)
    for path in paths:
        folder, name = os.path.split(path)
        by_folder[folder].add(name)
    hidden: set[str] = set()
    for folder, names in by_folder.items():
        if any(token_of(name) or is_marker(name) for name in names):
            prefix = os.path.join(folder, "")
            inside = {path.removeprefix(prefix) for path in paths if path.startswith(prefix)}
            place = root / folder if folder else root
            hidden |= {prefix + name for name in _unpublished(place, inside)}
    return [path for path in paths if path not in hidden]


def _unpublished(folder: StoragePath, names: set[str]) -> set[str]:
    """Return the names in one folder that a reader passes over."""
    unfinished_tokens = staging_tokens(names)
    markers = set(filter(is_marker, names))
    staged = {name for name in names if token_of(name) in unfinished_tokens}
    manifest = find_manifest("", names.__contains__)
    if manifest is None:
        return markers | staged
    listed = set(listed_names(folder / manifest))
    unlisted = names - listed - {manifest}
    if listed & staged:  # The writer has not yet deleted all that it replaced.
        return unlisted
    strays = set(filter(token_of, unlisted)) - staged
    if strays and manifest != JSON_NAME:
        raise DamagedData(
            f"{(folder / min(strays)).label} is not a part of that output. Delete it if a job that "
            f"failed left it; if you added it, delete {PARQUET_NAME} to read all the files"
        )
    return markers | staged | strays
