"""Reads the options of pyarrow's ``S3FileSystem``, which shows them only to pickle."""

from typing import Any

import pyarrow.fs as pafs


def options_of(system: pafs.S3FileSystem) -> dict[str, Any]:
    """Return the keywords that would make the same file system, less its retry strategy."""
    _, (options,) = pafs.S3FileSystem.__reduce__(system)
    return dict(options)
