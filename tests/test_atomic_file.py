import os
import stat

import pytest

from spanmem.atomic_file import write_atomically


@pytest.fixture(params=["unnamed", "named"])
def path(request, tmp_path, monkeypatch):
    """An old file, on a file system with unnamed files or without."""
    if request.param == "named":
        monkeypatch.setattr(os, "O_TMPFILE", 0)  # Opening the folder for writing then fails.
    (tmp_path / "file").write_bytes(b"old")
    return tmp_path / "file"


def test_the_old_contents_last_until_the_new_are_whole(path):
    with write_atomically(path, 0o600) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert os.listdir(path.parent) == ["file"]


def test_an_error_leaves_only_the_old_file(path):
    with pytest.raises(KeyError), write_atomically(path) as file:
        file.write(b"new")
        raise KeyError
    assert path.read_bytes() == b"old"
    assert os.listdir(path.parent) == ["file"]
