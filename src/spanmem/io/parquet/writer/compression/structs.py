"""The rows of the table that the compression kernels read and fill."""

from typing import NamedTuple

from spanmem.device.kernels.arguments import dtype_of


class PageFragment(NamedTuple):
    """A part of a page that is compressed by itself. A stored page is its fragments end to end."""

    source: int
    source_bytes: int
    page_bytes: int
    """For a page's first fragment, the page's size, with which Snappy begins. For others, 0."""
    target: int
    target_bytes: int


FRAGMENT_DTYPE = dtype_of(PageFragment)
