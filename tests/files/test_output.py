import errno
import json
import os

import pytest

import spanmem as sm
from spanmem.device import libc
from spanmem.files.manifest import NAME, Key, Manifest, Part
from spanmem.files.output import Output


@pytest.fixture(params=["one step", "no renameat2"])
def renaming(request, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EINVAL, "as on NFS")

    if request.param == "no renameat2":
        monkeypatch.setattr(libc, "rename", refuse)


def test_the_old_version_stands_until_the_new_one_is_whole(tmp_path, renaming):
    folder = tmp_path / "deep" / "out"
    for name in ("old", "new"):
        with Output(folder, overwrite=True) as output:
            (output.draft / name).touch()
            assert not folder.parent.exists() or os.listdir(folder) == ["old"]
            output.commit()
        assert os.listdir(folder) == [name]
    assert (os.listdir(tmp_path), os.listdir(folder.parent)) == (["deep"], ["out"])


def test_a_folder_that_appears_meanwhile_is_kept(tmp_path, renaming):
    with Output(tmp_path / "out", overwrite=False) as output:
        (tmp_path / "out").mkdir()
        with pytest.raises(FileExistsError, match="exists already"):
            output.commit()
    assert os.listdir(tmp_path) == ["out"]


def test_only_the_drafts_of_dead_processes_are_swept(tmp_path):
    (tmp_path / ".spanmem-draft-dead" / "part").mkdir(parents=True)
    with Output(tmp_path / "a", False) as first:
        (first.draft / "part").touch()
        with Output(tmp_path / "b", False) as second:
            assert set(tmp_path.iterdir()) == {first.draft, second.draft}


def test_the_current_folder_is_never_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in (".", ".."):
        with pytest.raises(ValueError, match="holds the current folder"):
            Output(folder, overwrite=True)


VERSION_1 = {
    "format": "spanmem-partitions",
    "format_version": 1,
    "hash_version": 1,
    "keys": [{"name": "id", "type": "int64"}],
    "partitions": 1,
    "rows": 3,
    "files": [{"name": "part-00000.parquet", "rows": 3, "bytes": 512}],
}


def test_manifest_version_1(tmp_path):
    manifest = Manifest(1, [Key("id", "int64")], 1, 3, [Part("part-00000.parquet", 3, 512)])
    (tmp_path / NAME).write_bytes(manifest.to_bytes())
    assert json.loads((tmp_path / NAME).read_text()) == VERSION_1
    assert Manifest.read(tmp_path) == manifest
    (tmp_path / NAME).write_text(json.dumps(VERSION_1 | {"format_version": 2}))
    with pytest.raises(ValueError, match="format version 2; upgrade"):
        Manifest.read(tmp_path)
    (tmp_path / NAME).write_text(json.dumps(VERSION_1)[:50])
    with pytest.raises(sm.DamagedData, match="damaged"):
        Manifest.read(tmp_path)
