"""The default spill folder is never one whose files lie in memory."""

import os
import tempfile

import numpy as np
import pytest
from click.testing import CliRunner
from distributed import Client

import spanmem as sm
from spanmem.cli import doctor
from spanmem.memory.pools import spill_folder

MiB = 1 << 20
BUDGETS = {"device_memory": "16MiB", "host_memory": "16MiB"}


@pytest.fixture
def in_memory(monkeypatch):
    """Make the temporary folder one on tmpfs."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.delenv("SPANMEM_SPILL_DIR", raising=False)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield folder


@pytest.fixture
def no_disk(in_memory, monkeypatch):
    monkeypatch.setattr(spill_folder, "_USUAL_FOLDERS", ("/dev/shm", "/missing"))


def spill(ctx):
    """Spill some tables, and return the path of the spill file."""
    tables = [sm.Table.from_arrow({"x": np.full(MiB // 8, i)}) for i in range(60)]
    assert [int(table["x"].values[0]) for table in tables] == list(range(60))
    return os.readlink(f"/proc/self/fd/{ctx.runtime.memory.disk._file.fileno()}")


def spill_folder_line():
    lines = CliRunner().invoke(doctor.command).output.splitlines()
    return next(line for line in lines if "spill folder" in line)


@pytest.mark.slow
def test_ranks_pass_over_a_temporary_folder_in_memory(in_memory):
    (path,) = sm.run(spill, ranks=1, device="cpu", **BUDGETS)
    assert path.startswith("/var/tmp/")


def test_a_folder_that_the_user_names_is_used(in_memory):
    with sm.init(device="cpu", spill_dir=in_memory, **BUDGETS) as ctx:
        assert spill(ctx).startswith(in_memory)


@pytest.mark.slow
@pytest.mark.parametrize("named", [False, True])
def test_dask_workers_pass_over_it_unless_it_is_named(in_memory, named):
    options = {"local_directory": in_memory} if named else {}
    with (
        sm.LocalCUDACluster(device="cpu", dashboard_address=None, **options) as cluster,
        Client(cluster) as client,
    ):
        found = client.run(lambda dask_worker: dask_worker.extensions["spanmem"].describe())
    assert [worker["spill-dir"] for worker in found.values()] == [
        in_memory if named else "/var/tmp"
    ]


def test_with_no_disk_a_job_runs_until_it_first_spills(no_disk, device):
    with sm.init(device=device, **BUDGETS) as ctx:
        table = sm.Table.from_arrow({"x": [1, 2]})
        with pytest.raises(sm.DiskFull, match=r"/dev/shm are kept in memory; set spill_dir"):
            spill(ctx)
        with pytest.raises(sm.DiskFull, match="kept in memory; set spill_dir"):
            sm.DistTensor((10, 4), "float32", location="disk")
        assert table.to_arrow().to_pydict() == {"x": [1, 2]}


def test_doctor_shows_the_choice(in_memory, monkeypatch):
    monkeypatch.setattr(doctor, "_run_trial", list)
    assert spill_folder_line().startswith("ok   spill folder /var/tmp, ")
    monkeypatch.setattr(spill_folder, "_USUAL_FOLDERS", ())
    assert "a job that spills fails" in spill_folder_line()
    monkeypatch.setenv("SPANMEM_SPILL_DIR", in_memory)
    assert "but in memory" in spill_folder_line()


def mount_line(folder, file_system):
    device = os.stat(folder).st_dev
    return f"1 2 {os.major(device)}:{os.minor(device)} / /a\\040b rw shared:1 - {file_system}\n"


@pytest.mark.parametrize(
    ("file_system", "expected"),
    [
        ("ext4 /dev/nvme0n1p2 rw", False),
        ("nfs4 server:/home rw", False),
        ("ramfs  rw", True),
        ("ext4 /dev/zram1 rw", True),
        ("ext2 /dev/ram0 rw", True),
        ("overlay overlay rw,lowerdir=/a,upperdir=/dev/shm,workdir=/b", True),
        ("overlay overlay rw,lowerdir=/a,upperdir=/on/the/host,workdir=/b", False),
    ],
)
def test_kinds_of_file_system(tmp_path, monkeypatch, file_system, expected):
    mounts = tmp_path / "mountinfo"
    mounts.write_text(mount_line("/var/tmp", file_system) + mount_line("/dev/shm", "tmpfs shm rw"))
    monkeypatch.setattr(spill_folder, "_MOUNT_TABLE", mounts)
    assert spill_folder.is_in_memory("/var/tmp") is expected


def test_an_overlay_whose_upper_layer_is_hidden_and_in_memory(tmp_path, monkeypatch):
    mounts = tmp_path / "mountinfo"
    mounts.write_text(mount_line("/dev/shm", "overlay overlay rw,upperdir=/on/the/host"))
    monkeypatch.setattr(spill_folder, "_MOUNT_TABLE", mounts)
    assert spill_folder.is_in_memory("/dev/shm")
