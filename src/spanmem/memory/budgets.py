"""Chooses how much memory, and how many cores, a rank gets."""

from dataclasses import dataclass

from spanmem.config import Settings, Size, format_size, size_in_bytes
from spanmem.device import host
from spanmem.device.discovery import DeviceInfo

MiB = 1 << 20
MIN_DEVICE_BYTES = 8 * MiB
MIN_HOST_BYTES = 4 * MiB
CONTEXT_BYTES = 640 * MiB  # a CUDA context, which lies outside the budget


@dataclass(frozen=True)
class Budgets:
    """A rank's budgets in bytes. ``device`` is 0 on a CPU, where tables lie in the host tier."""

    device: int
    host: int
    cores: int = 1

    @classmethod
    def choose(
        cls,
        settings: Settings,
        gpu: DeviceInfo | None,
        ranks_on_card: int = 1,
        ranks_on_host: int = 1,
        ranks_on_cpus: int | None = None,
    ) -> "Budgets":
        """Return the budgets that the settings give, or else a rank's share of the machine.

        By default the ranks share half of the host's memory, and 80% of a GPU's.
        """
        ram = host.memory_bytes()
        default = ram // 2 // ranks_on_host
        host_bytes = _budget("host", settings.host_memory, default, ram, MIN_HOST_BYTES)
        cores = max(host.core_count() // (ranks_on_cpus or ranks_on_host), 1)
        if gpu is None:
            return cls(0, host_bytes, cores)
        available = gpu.free_bytes - ranks_on_card * CONTEXT_BYTES
        default = max(0, min(gpu.total_bytes * 4 // 5, available)) // ranks_on_card
        given = settings.device_memory
        device_bytes = _budget("device", given, default, gpu.total_bytes, MIN_DEVICE_BYTES)
        return cls(device_bytes, host_bytes, cores)


def _budget(tier: str, given: Size | None, default: int, whole: int, least: int) -> int:
    nbytes = default if given is None else min(size_in_bytes(given, whole), whole)
    if nbytes < least:
        remedy = "free some, or use fewer ranks" if given is None else "raise it"
        raise ValueError(
            f"a {tier} memory budget of {format_size(nbytes)} is too small to work in; "
            f"a rank needs at least {format_size(least)}, so {remedy}"
        )
    return nbytes
