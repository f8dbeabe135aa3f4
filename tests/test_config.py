import numpy as np
import pytest

from spanmem.config import Settings, format_size, parse_size


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("10GB", 10**10),
        ("10GiB", 10 << 30),
        (" 1.5 mib ", 3 << 19),
        ("2g", 2 * 10**9),
        ("512", 512),
        ("1e9", 10**9),
        (1, 1),
        (np.int64(7), 7),
        (2e9, 2 * 10**9),
        (0.8, 0.8),
        ("0.8", 0.8),
        (1.0, 1.0),
    ],
)
def test_sizes(given, wanted):
    assert (parse_size(given), type(parse_size(given))) == (wanted, type(wanted))


@pytest.mark.parametrize(
    "given", ["", "lots", "-1GiB", "1,5GB", "0", "0.0GiB", "1XB", "1iB", 0, -3, 1.5, np.nan, np.inf]
)
def test_senseless_sizes(given):
    with pytest.raises(ValueError, match="is not a size"):
        parse_size(given)


def test_sizes_are_printed_short():
    assert [format_size(n) for n in (5, 1536, 1 << 30)] == ["5 bytes", "1.5 KiB", "1 GiB"]


def test_an_argument_beats_the_environment_which_beats_the_default(monkeypatch):
    monkeypatch.setenv("SPANMEM_HOST_MEMORY", "1GiB")
    monkeypatch.setenv("SPANMEM_RANKS", "3")
    settings = Settings.resolve(ranks=2, host_memory=None)
    assert (settings.ranks, settings.host_memory, settings.heartbeat_timeout) == (2, 1 << 30, 30)


def test_errors_name_where_the_value_came_from(monkeypatch):
    with pytest.raises(TypeError, match="no setting 'rank'; there are ranks, "):
        Settings.resolve(rank=1)
    with pytest.raises(TypeError, match="host_memory: True is not a size"):
        Settings.resolve(host_memory=True)
    monkeypatch.setenv("SPANMEM_DEVICE", "gpu")
    with pytest.raises(ValueError, match="SPANMEM_DEVICE: 'gpu' is not a device"):
        Settings.resolve()
