"""Daemons that are killed, stores that cannot be trusted, and bytes from strangers."""

import os
import random
import socket
import threading
import time

import pytest

from harness.files import CHUNK, assert_same, error_of, noise, opened, snapshot
from harness.host import run, wait_until
from harness.signals import kill


def identity_files(job):
    return [next(store.glob("*/identity")) for store in job.stores]


@pytest.mark.parametrize("seed", range(4))
def test_what_had_returned_survives_the_death_of_all_daemons(start_job, data_path, seed):
    """Each node moves a file of its own round directories that have three homes, until the daemons are killed."""
    job = start_job(3, *data_path)
    for node, mount in enumerate(job.mounts):
        (mount / f"d{node}").mkdir()
    content = noise(CHUNK + 5, seed)
    steps = [0, 0, 0]

    def place(node, step):
        return f"d{step % 3}/moved{node}-{step}"

    def work(node):
        mount = job.mounts[node]
        while not error_of(os.rename, mount / place(node, steps[node]), mount / place(node, steps[node] + 1)):
            steps[node] += 1

    for node, mount in enumerate(job.mounts):
        (mount / place(node, 0)).write_bytes(content)
    workers = [threading.Thread(target=work, args=[node]) for node in range(3)]
    with opened(job.mounts[1] / "open", os.O_WRONLY | os.O_CREAT) as first, opened(job.mounts[2] / "open") as second:
        os.pwrite(first, content, 0)
        os.pwrite(second, content, 3 * CHUNK)
        for worker in workers:
            worker.start()
        wait_until(lambda: min(steps) > 5, "all have begun")
        time.sleep(random.Random(seed).random() / 50)
        kill(*job.pids)
        for worker in workers:
            worker.join()
        for fd in (first, second):
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), fd)  # closes it without reporting that the mount is dead
    job.up("--resume")
    assert_same((job.mounts[0] / "open").read_bytes(), content.ljust(3 * CHUNK, b"\0") + content)
    for node, mount in enumerate(job.mounts):
        [found] = [name for name in (place(node, steps[node]), place(node, steps[node] + 1)) if (mount / name).exists()]
        assert_same((mount / found).read_bytes(), content)
        assert (mount / found).stat().st_nlink == 1
        (mount / found).unlink()
    for node in range(3):
        (job.mounts[0] / f"d{node}").rmdir()
    (job.mounts[0] / "open").unlink()
    wait_until(lambda: job.used_bytes() == [0, 0, 0], "all space has come back")


def test_a_dead_owners_chunks_give_an_error_and_never_zeros(start_job):
    job = start_job(2, "--no-passthrough")
    (job.mounts[0] / "f").write_bytes(b"a" * CHUNK)
    with opened(job.mounts[1] / "f") as fd:
        os.pwrite(fd, b"b" * CHUNK, CHUNK)
    os.statvfs(job.mounts[0])
    kill(*job.pids[1:])
    with opened(job.mounts[0] / "f", os.O_RDONLY) as fd:
        assert os.pread(fd, 10, 0) == b"a" * 10
        assert error_of(os.pread, fd, 10, CHUNK) == "EIO"
    (job.mounts[0] / "new").write_text("still works")
    job.destroy()


@pytest.mark.parametrize("changes, words", [
    ({"format 4": "format 5"}, "newer StageFS"),
    ({"state stopped": "state running", "boot ": "boot 0"}, "machine went down"),
    ({"job ": "job z"}, "damaged"),
])
def test_a_store_that_cannot_be_trusted_is_refused_untouched(start_job, changes, words):
    job = start_job(1)
    (job.mounts[0] / "f").write_text("kept")
    job.down("--keep")
    [identity] = identity_files(job)
    text = good = identity.read_text()
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    identity.write_text(text)
    before = snapshot(job.stores[0])
    assert words in job.stagectl("up", *job.options, "--resume", status=1).stderr
    assert snapshot(job.stores[0]) == before
    identity.write_text(good)
    job.up("--resume")
    assert (job.mounts[0] / "f").read_text() == "kept"


def test_a_caller_without_the_secret_gets_no_proof_and_no_service(start_job):
    job = start_job(2, "--transport", "tcp")
    [line] = [line for line in run("ss", "-Hltnp").stdout.splitlines() if f"pid={job.pids[0]}," in line]
    host, port = line.split()[3].rsplit(":", 1)
    assert host == "127.0.0.1"
    hello_bytes = 48
    with socket.create_connection((host, int(port)), timeout=10) as stranger, stranger.makefile("rb") as answer:
        stranger.sendall(noise(hello_bytes))
        assert len(answer.read(hello_bytes)) == hello_bytes
        stranger.sendall(noise(32, seed=1))
        assert answer.read() == b""
    (job.mounts[1] / "f").write_text("served")
    assert (job.mounts[0] / "f").read_text() == "served"
