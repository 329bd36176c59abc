"""Random changes to a tree that came from the backing directory, with flushes and a full quota in between."""

import errno
import os
import random
import shutil

import pytest

from harness import files
from harness.backing import describe, flush
from harness.files import MIB, noise
from harness.staging import temps, write

REFUSALS = {errno.ENOENT, errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENOTEMPTY, errno.EINVAL, errno.EPERM}


def append(path):
    with open(path, "ab") as file:
        file.write(b"x")


def contents(top):
    return {name: [facts.get(key) for key in ("mode", "content", "target")] for name, facts in describe(top).items()}


def play(job, pfs, top, choose):
    def path(mount):
        return mount.joinpath(top, *choose.choices("abc", k=choose.choice([1, 1, 2, 2, 3])))

    def flush_in_vain(one, _):
        pfs.set(**{choose.choice(["write", "rename", "create", "link"]): errno.EDQUOT})
        job.stagectl("flush", job.mounts[0], status=None)
        pfs.clear()

    changes = [
        os.rename, os.rename, os.rename,
        lambda one, other: files.renameat2(one, other, files.RENAME_EXCHANGE),
        lambda one, other: os.link(one, other, follow_symlinks=False),
        lambda one, _: one.unlink(),
        lambda one, _: one.mkdir(),
        lambda one, _: one.write_bytes(choose.randbytes(choose.choice([0, 5, 300_000]))),
        lambda one, _: append(one),
        lambda one, _: one.chmod(choose.choice([0o700, 0o755])),
    ]
    rare = [
        lambda one, _: one.is_symlink() or shutil.rmtree(one),
        lambda one, _: one.symlink_to("/nonexistent/target"),
        lambda one, _: job.stagectl("flush", one, status=None),
        flush_in_vain,
    ]
    for action in choose.choices(3 * changes + rare, k=80):
        mount = choose.choice(job.mounts)
        try:
            action(path(mount), path(mount))
        except OSError as error:
            assert error.errno in REFUSALS


@pytest.mark.slow
def test_the_backing_directory_ends_like_the_mount(start_on_pfs, pfs):
    job = start_on_pfs(3, "--capacity", "6M")
    for seed in range(20):
        top = f"seed{seed}"
        there = write(pfs.backing / top, {"a/a": "1", "a/b/c": noise(MIB + 9), "b": "2"})
        os.link(there / "b", there / "a/c")
        os.link(there / "b", there / "c")
        play(job, pfs, top, random.Random(seed))
        on_mount = contents(job.mounts[0] / top)
        assert flush(job) == "", top
        assert contents(there) == on_mount and not temps(there), top
