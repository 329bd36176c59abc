"""What a site's file system brings with it: ACLs, and mounts that come and go."""

import os
import struct
import tempfile
import threading
from pathlib import Path

import pytest

from harness import files
from harness.backing import flush, shell
from harness.host import HERE
from harness.namespaces import Namespace
from harness.staging import texts, write

ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"


def acl(guest, mask=6):
    """The owner and `guest` may read and write, and the file's group nothing."""
    rows = [(1, 6, -1), (2, 6, guest), (4, 0, -1), (16, mask, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *row) for row in rows)


def acls(top):
    return {path.name: os.getxattr(path, ACCESS) if ACCESS in os.listxattr(path) else None for path in top.iterdir()}


def test_a_changed_file_keeps_its_acl_and_another_file_does_not_take_it(start_job, home):
    write(home, dict.fromkeys(["small", "large", "mode", "moved", "replaced"], "old\n"))
    for path in home.iterdir():
        os.setxattr(path, ACCESS, acl(4242))
    job = start_job(2, "--backing", home)
    shell(job, "echo more >> small; head -c 3M /dev/zero >> large; echo new > mode; chmod 640 mode;"
               "echo more >> moved; mv moved renamed; echo new > new; mv new replaced", node=1)
    assert flush(job) == ""
    shell(job, "echo again >> small")
    job.down()
    assert (home / "small").read_text() == "old\nmore\nagain\n"
    assert acls(home) == {"small": acl(4242), "large": acl(4242), "mode": acl(4242, mask=4), "renamed": acl(4242),
                          "replaced": None}


def test_only_a_new_file_gets_the_directorys_default_acl(start_job, home):
    write(home, {"plain": "old"})
    (home / "plain").chmod(0o660)
    os.setxattr(home, DEFAULT, acl(4242))
    job = start_job(1, "--backing", home)
    shell(job, "echo more >> plain; umask 007; echo new > new")
    job.down()
    assert acls(home) == {"plain": None, "new": acl(4242)} and (home / "plain").stat().st_mode & 0o777 == 0o660


class Server:
    """A file system at `point`, which can be taken away and brought back."""

    def __init__(self, scratch):
        self.host = Namespace()
        self.export, self.point = HERE.mkdir(scratch / "export"), HERE.mkdir(scratch / "point")
        self.host.run("mount", "-t", "tmpfs", "none", self.export)
        self.files = self.host.path(self.export)
        self.mount()

    def mount(self):
        self.host.run("mount", "--bind", self.export, self.point)

    def unmount(self):
        self.host.run("umount", "--lazy", self.point)


@pytest.fixture
def server(scratch, cleanup):
    made = Server(scratch)
    cleanup.callback(made.host.close)
    return made


@pytest.mark.root("to mount")
@pytest.mark.parametrize("below", [".", "case"])
@pytest.mark.parametrize("restart", [False, True], ids=["running", "resumed"])
def test_what_lies_beneath_a_mount_does_not_pass_for_it(server, start_job, below, restart):
    real, beneath = write(server.files / below, {"d/f": "f", "gone": "x"}), server.point / below
    beneath.mkdir(exist_ok=True)
    job = start_job(1, "--backing", beneath, "--timeout", "2s", host=server.host)
    mount = job.host.path(job.mounts[0])
    shell(job, "ls -d d; cat gone")
    if restart:
        job.down("--keep")
    server.unmount()
    if restart:
        job.up("--resume")
    try:
        assert [files.error_of(os.listdir, path) for path in (mount, mount / "d")] == ["EIO", "EIO"]
        shell(job, "echo result > gone")
        assert "is not mounted" in flush(job, status=1) and not os.listdir(beneath)
    finally:
        server.mount()
    assert flush(job) == "" and sorted(os.listdir(mount)) == ["d", "gone"]
    assert texts(real) == {"d/f": "f", "gone": "result\n"}


@pytest.mark.root("to mount")
def test_the_same_directory_is_taken_wherever_its_mount_begins(server, start_job):
    """A container has a mount of just that directory, and the job is resumed outside."""
    real, case = write(server.files / "case", {"f": "f"}), server.point / "case"
    server.unmount()
    case.mkdir()
    server.host.run("mount", "--bind", server.export / "case", case)
    job = start_job(1, "--backing", case, host=server.host)
    job.down("--keep")
    server.host.run("umount", case)
    server.mount()
    job.up("--resume")
    shell(job, "cp f g")
    job.down()
    assert texts(real) == {"f": "f", "g": "f"}


@pytest.fixture
def start_on_share(make_cluster, start_job, scratch, cleanup):
    """start_on_share(parent, *options): two nodes, each with its own mount of a new directory in `parent`."""
    def start(parent, *options):
        real, point = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=parent))), HERE.mkdir(scratch / "pfs")
        cluster = make_cluster(2)
        for node in cluster.nodes:
            node.run("mount", "--bind", real, point)
        return start_job(cluster, "--backing", point, *options), cluster.nodes[1], real, point

    return start


def test_another_node_writes_nothing_beneath_its_mount(start_on_share):
    job, node, real, point = start_on_share("/dev/shm", "--timeout", "2s")
    node.run("umount", point)
    (node.path(job.mounts[1]) / "f").write_text("result")
    assert "is not mounted" in flush(job, status=1) and not os.listdir(point)
    node.run("mount", "--bind", real, point)
    assert flush(job) == "" and texts(real) == {"f": "result"}


def test_a_writer_without_room_waits_until_its_node_has_mounted_it_again(start_on_share, cleanup):
    job, node, real, point = start_on_share("/dev/shm", "--timeout", "2s", "--capacity", "8M", "--no-passthrough")
    data, remount = os.urandom(20 << 20), threading.Timer(2, node.run, ["mount", "--bind", real, point])
    with open(node.path(job.mounts[1]) / "f", "wb") as file:
        file.write(data)
        node.run("umount", "--lazy", point)
        remount.start()
        cleanup.callback(remount.join)
        file.write(data)
    assert flush(job) == "" and os.listdir(real) == ["f"] and hash((real / "f").read_bytes()) == hash(data * 2)


def test_flush_gives_up_on_a_file_that_never_arrives_at_node_0(start_on_share, scratch):
    """A mount from the same file system cannot be told from what lies beneath it."""
    job, node, real, point = start_on_share(scratch)
    node.run("umount", point)
    (node.path(job.mounts[1]) / "f").write_text("result")
    assert f"cannot write back {point}/f" in flush(job, status=1)
    node.run("mount", "--bind", real, point)
    flush(job)
    assert texts(real) == {"f": "result"}
