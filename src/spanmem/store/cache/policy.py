"""The public description of a tensor's cache. A pickled `Cache` names this module: keep it here."""

from dataclasses import KW_ONLY, dataclass

from spanmem.config import parse_size

SCOPES = ("device", "host", "all")


@dataclass(frozen=True)
class Cache:
    """Keeps the rows that are asked for most often where kernels run: on the GPU, if there is one.

    ``size`` is a share of the rows, such as 0.2, which the ranks of a ``scope`` hold between them;
    or the bytes that each rank gives. With the scope "device" a rank caches whatever it reads, with
    "host" the ranks of a host cache a row once, and with "all" only a row's owner does. Writes go
    through to the tensor, or with ``write_back`` stay in the cache until their rows leave it.
    """

    size: float | int | str
    _: KW_ONLY
    scope: str = "device"
    write_back: bool = False

    def __post_init__(self) -> None:
        parse_size(self.size)
        if self.scope not in SCOPES:
            raise ValueError(f"{self.scope!r} is not a scope; choose 'device', 'host' or 'all'")
