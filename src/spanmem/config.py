"""Parses the settings. Each comes from an argument, ``SPANMEM_<NAME>``, or its default."""

import math
import numbers
import operator
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from fractions import Fraction
from typing import Any

Size = int | float
"""Bytes as an int, or a share of the whole as a float."""

MEMORY_SETTINGS = ("device", "device_memory", "host_memory", "spill_dir")
MAX_RANKS = 1024
LANES = ("mapped", "direct", "ring", "nccl")

_SIZE = re.compile(r"(\d+\.?\d*(?:e\d{1,2})?|\.\d+)\s*(?:([kmgtp])(i?))?(b?)", re.IGNORECASE)


def parse_size(value: object) -> Size:
    """Read "10GB" (decimal), "10GiB" (binary), a count of bytes, or a share such as 0.8."""
    if isinstance(value, str):
        amount = _size_from_text(value)
    elif isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{value!r} is not a size; give bytes, a share (0.8) or text ('8GiB')")
    else:
        amount = int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(amount, float) and amount > 1:
        amount = int(amount) if amount.is_integer() else 0
    if not amount > 0:
        raise ValueError(f"{value!r} is not a size; write it like 512MiB, 8GB, or 0.8 for a share")
    return amount


def _size_from_text(text: str) -> Size:
    """Return the size that some text spells, or 0 if it spells none."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        return 0
    number, prefix, binary, unit = match.groups()
    if not (prefix or unit or number.isdigit()):
        return float(number)
    base = 1024 if binary else 1000
    power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
    return int(Fraction(number) * base**power)


def size_in_bytes(size: Size, whole: int) -> int:
    """Return a size in bytes, given what a share would be a share of."""
    return int(size * whole) if isinstance(size, float) else size


def format_size(nbytes: float) -> str:
    """Return a size as people read it, such as "1.5 GiB"."""
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if abs(nbytes) < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.4g} TiB"


def whole_number(name: str, value: Any, least: int, most: int | None = None) -> int:
    """Check an integer argument, naming it in the error."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    number = operator.index(value)
    if number < least or (most is not None and number > most):
        span = f"at least {least:,}" if most is None else f"from {least:,} to {most:,}"
        raise ValueError(f"{name} must be {span}, not {number:,}")
    return number


def _ranks(value: Any) -> int:
    return whole_number("the count", int(value) if isinstance(value, str) else value, 1, MAX_RANKS)


def _device(value: Any) -> str:
    if value not in ("auto", "cuda", "cpu"):
        raise ValueError(f"{value!r} is not a device; choose 'auto', 'cuda' or 'cpu'")
    return str(value)


def _path(value: Any) -> str:
    return os.path.abspath(os.path.expanduser(os.fsdecode(value)))


def _seconds(value: Any) -> float:
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{value!r} is not a time; give a positive number of seconds")
    return float(value)


def _flag(value: Any) -> bool:
    word = str(value).lower()
    if word not in ("1", "true", "on", "0", "false", "off"):
        raise ValueError(f"{value!r} is neither true nor false")
    return word in ("1", "true", "on")


def _transport(value: Any) -> str:
    if value not in ("auto", "tcp", "mpi", "ucx"):
        raise ValueError(f"{value!r} is not a transport; choose 'auto', 'tcp', 'mpi' or 'ucx'")
    return str(value)


def _lanes(value: Any) -> tuple[str, ...]:
    names = [name.strip() for name in value.split(",")] if isinstance(value, str) else list(value)
    if names == ["none"]:
        return ()
    if unknown := [name for name in names if name not in LANES]:
        raise ValueError(f"{unknown[0]!r} is not a lane; choose from {', '.join(LANES)}, or none")
    return tuple(names)


def _secret(value: Any) -> str:
    if not isinstance(value, str) or len(value) < 16:
        raise ValueError("give text of 16 characters or more, as `openssl rand -hex 32` prints")
    return value


def _user_cache() -> str:
    return _path(os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "spanmem"))


def _setting(parse: Callable[[Any], Any], **default: Any) -> Any:
    """Declare a field of `Settings`, and the function that parses and checks its value."""
    return field(metadata={"parse": parse}, **default)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Every setting. None leaves the choice to what the machine has."""

    ranks: int | None = _setting(_ranks, default=None)
    device: str = _setting(_device, default="auto")
    device_memory: Size | None = _setting(parse_size, default=None)
    host_memory: Size | None = _setting(parse_size, default=None)
    spill_dir: str | None = _setting(_path, default=None)
    cache_dir: str = _setting(_path, default_factory=_user_cache)
    heartbeat_timeout: float = _setting(_seconds, default=30.0)
    startup_timeout: float = _setting(_seconds, default=120.0)
    map_device_memory: bool = _setting(_flag, default=True)
    rmm: bool = _setting(_flag, default=False)
    compress: bool = _setting(_flag, default=True)
    host_decompression: bool = _setting(_flag, default=False)
    profile: str | None = _setting(_path, default=None)
    lanes: tuple[str, ...] = _setting(_lanes, default=LANES)
    transport: str = _setting(_transport, default="auto")
    interface: str | None = _setting(str, default=None)
    meeting_dir: str | None = _setting(_path, default=None)
    secret: str | None = _setting(_secret, default=None, repr=False)
    tls_ca_file: str | None = _setting(_path, default=None)
    tls_cert: str | None = _setting(_path, default=None)
    tls_key: str | None = _setting(_path, default=None)

    @classmethod
    def resolve(cls, **given: object) -> "Settings":
        """Parse the arguments, and fill those that are absent or None from the environment."""
        return cls(**cls.explicit(**given))

    @classmethod
    def explicit(cls, **given: object) -> dict[str, Any]:
        """Return only the settings that were given, since the defaults may be another host's."""
        parsers = {f.name: f.metadata["parse"] for f in fields(cls)}
        if unknown := sorted(given.keys() - parsers.keys()):
            raise TypeError(f"no setting {unknown[0]!r}; there are {', '.join(parsers)}")
        values = {}
        for name, parse in parsers.items():
            source, value = name, given.get(name)
            if value is None:
                source = f"SPANMEM_{name.upper()}"
                value = os.environ.get(source) or None
            if value is not None:
                try:
                    values[name] = parse(value)
                except (TypeError, ValueError) as error:
                    raise type(error)(f"{source}: {error}") from None
        return values
