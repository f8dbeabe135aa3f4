"""Committing a folder on a disk by renaming it, and removing what dead jobs have left."""

import errno
import fcntl
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from spanmem.comm import hosts
from spanmem.device import libc
from spanmem.io.commit.disk import DiskWriteAttempt
from spanmem.io.commit.overwrite import OverwritePolicy
from spanmem.io.listing.manifest import TABLE_FORMAT

REPLACE, KEEP = OverwritePolicy(TABLE_FORMAT, True), OverwritePolicy(TABLE_FORMAT, False)


@pytest.fixture(params=["one step", "no renameat2"])
def renaming(request, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EINVAL, "as on NFS")

    if request.param == "no renameat2":
        monkeypatch.setattr(libc, "rename", refuse)


def test_the_old_version_stands_until_the_new_one_is_whole(tmp_path, renaming):
    folder = tmp_path / "deep" / "out"
    for name in ("old", "new"):
        with DiskWriteAttempt(folder, REPLACE) as output:
            pq.write_table(pa.table({"k": [1]}), output.staging.path / name)
            assert not folder.parent.exists() or os.listdir(folder) == ["old"]
            output.commit()
        assert os.listdir(folder) == [name]
    assert (os.listdir(tmp_path), os.listdir(folder.parent)) == (["deep"], ["out"])


def test_a_folder_that_appears_meanwhile_is_kept(tmp_path, renaming):
    with DiskWriteAttempt(tmp_path / "out", KEEP) as output:
        (tmp_path / "out").mkdir()
        with pytest.raises(FileExistsError, match="exists already"):
            output.commit()
    assert os.listdir(tmp_path) == ["out"]


def test_only_the_staging_folders_of_dead_processes_are_swept(tmp_path):
    (tmp_path / f".spanmem-draft-{hosts.boot_id()}-dead" / "part").mkdir(parents=True)
    with DiskWriteAttempt(tmp_path / "a", KEEP) as first:
        (first.staging.path / "part").touch()
        with DiskWriteAttempt(tmp_path / "b", KEEP) as second:
            assert set(tmp_path.iterdir()) == {first.staging.path, second.staging.path}


def test_another_hosts_staging_folder_is_swept_only_once_it_is_old(tmp_path, monkeypatch):
    with DiskWriteAttempt(tmp_path / "a", KEEP) as first:
        (first.staging.path / "part").touch()
        monkeypatch.setattr(hosts, "boot_id", lambda: "another-host")
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)  # NFS shows it no lock on a folder
        with DiskWriteAttempt(tmp_path / "b", KEEP):
            assert (first.staging.path / "part").exists()
        os.utime(first.staging.path, (0, 0))
        with DiskWriteAttempt(tmp_path / "b", KEEP):
            assert not first.staging.path.exists()


def test_the_current_folder_is_never_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in (".", ".."):
        with pytest.raises(ValueError, match="holds the current folder"):
            DiskWriteAttempt(folder, REPLACE)
