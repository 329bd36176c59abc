"""What `status`, `where` and `layout` tell, and what --layout and --capacity set."""

import errno
import json
import os

import pytest

from harness import leftovers
from harness.host import stagectl
from harness.stagectl import MIB, one_message


def test_status(start_job):
    job = start_job(2, "--no-passthrough")
    (job.mounts[1] / "f").write_bytes(bytes([1]) * 3 * MIB)
    status = job.status()
    assert [(node["node"], node["state"], node["data_path"]) for node in status["nodes"]] == [
        (0, "up", "direct_io"), (1, "up", "direct_io")]
    assert all("stagefsd" in leftovers.proc_file(node["pid"], "comm") for node in status["nodes"])
    assert [used // MIB for used in job.used_bytes()] == [0, 3] and status["used_bytes"] // MIB == 3
    text = stagectl("status", job.mounts[1]).stdout
    assert "2 of 2 up" in text and "3.0 MiB used" in text and "--no-passthrough" in text
    assert "Data path: through the daemon (" in text and "direct_io" not in text
    (job.mounts[0] / "f").unlink()
    assert job.status()["used_bytes"] < MIB


def test_where(start_job, scratch):
    job = start_job(2)
    top = job.mounts[0] / "d"
    (top / "sub").mkdir(parents=True)
    (top / "empty").touch()
    (top / "small").write_bytes(b"x" * 4096)
    os.link(top / "small", top / "sub/twice")
    with open(job.mounts[1] / "d/sub/sparse", "wb") as file:
        file.seek(100 * MIB)
        file.write(b"x" * MIB)
    assert job.where(top / "empty") == {}
    assert job.where(top / "sub/sparse") == {1: MIB}
    assert job.where(top) == {0: 4096, 1: MIB}
    assert f"{MIB} bytes" in stagectl("where", top / "sub/sparse").stdout
    done = stagectl("where", "--json", top / "missing", scratch, top / "small", status=1)
    assert [answer["path"] for answer in json.loads(done.stdout)] == [str(top / "small")]
    assert "missing: No such file" in done.stderr and f"{scratch} is not in the mount" in done.stderr


def test_layout_is_inherited_by_what_is_made_afterwards(start_job):
    job = start_job(2, "--layout", "local")
    top = job.mounts[0] / "d"
    (top / "before").mkdir(parents=True)
    assert stagectl("layout", job.mounts[1] / "d", "stripe").stdout == ""
    (top / "after").mkdir()
    (top / "after/f").write_bytes(b"x" * 4 * MIB)
    shown = [stagectl("layout", top / name).stdout.strip() for name in ("..", "before", ".", "after", "after/f")]
    assert shown == ["local", "local", "stripe", "stripe", "stripe"]
    assert job.where(top / "after/f") == {0: 2 * MIB, 1: 2 * MIB}
    one_message(stagectl("layout", top / "after/f", "auto", status=1), "not a directory")
    one_message(stagectl("layout", top / "missing", status=1), "No such file")


def test_capacity_in_bytes(start_job):
    job = start_job(2, "--capacity", "2.5M")
    assert job.status()["free_bytes"] == 5 * MIB
    with pytest.raises(OSError) as failure:
        (job.mounts[0] / "f").write_bytes(b"x" * 6 * MIB)
    assert failure.value.errno == errno.ENOSPC


def test_capacity_as_a_share_of_the_disk(start_job):
    job = start_job(1, "--capacity", "0.1%")
    disk = os.statvfs(job.stores[0])
    assert job.status()["free_bytes"] == pytest.approx(disk.f_blocks * disk.f_frsize / 1000, abs=65536)
