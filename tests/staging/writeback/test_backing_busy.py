"""However a file is kept busy, a recent whole version arrives, or `status` says why not."""

import itertools
import os
import time

import pytest

from harness import files
from harness.backing import backing, flush
from harness.files import MIB
from harness.host import wait_until
from harness.staging import big, temps

pytestmark = [pytest.mark.slow, pytest.mark.concurrent]
HEAD = big(3 * MIB)


def record(number):
    return b"%015d\n" % number


def append(path, number):
    with open(path, "ab") as file:
        file.write(record(number))


def overwrite(path, number):
    """Mostly open, and then not whole."""
    with open(path, "r+b", buffering=0) as file:
        file.write(record(number))
        time.sleep(0.02)
        os.pwrite(file.fileno(), record(number), len(HEAD))


def rewrite(path, number):
    path.write_bytes(HEAD + record(number))


def replace(path, number):
    path.with_name(f"new{number}").write_bytes(record(number))
    path.with_name(f"new{number}").rename(path)


def whole_version(change, number):
    if change is append:
        return HEAD + b"".join(map(record, range(number + 1)))
    if change is rewrite:
        return HEAD + record(number)
    return record(number) + (HEAD[16:] + record(number) if change is overwrite else b"")


@pytest.mark.parametrize("change", [append, overwrite, rewrite, replace])
def test_a_file_that_never_rests_arrives_whole(start_on_pfs, pfs, change):
    job = start_on_pfs(2)
    pfs.set(delay=20000)
    path, numbers, latest = job.mounts[1] / "f", itertools.count(), [0]
    path.write_bytes(HEAD)

    def go_on():
        number = next(numbers)
        change(path, number)
        latest[0] = number
        time.sleep(0.002)

    def arrived():
        data = (pfs.backing / "f").read_bytes() if (pfs.backing / "f").exists() else HEAD
        number = -1 if data == HEAD else int(data[-16:])
        assert number < 0 or hash(data) == hash(whole_version(change, number))
        return number

    with files.meanwhile(go_on):
        wait_until(lambda: arrived() > 0, "a version arrives", seconds=40)
    flush(job)
    assert arrived() == latest[0] and os.listdir(pfs.backing) == ["f"]


def test_status_names_a_file_that_changes_faster_than_it_is_copied(start_on_pfs, pfs):
    job = start_on_pfs(1)
    pfs.set(rate=600)
    numbers = itertools.count()

    def change_all():
        with open(job.mounts[0] / "f", "r+b") as file:
            file.write(record(next(numbers)) * (MIB // 16 + 40000))
        time.sleep(0.02)

    (job.mounts[0] / "f").touch()
    with files.meanwhile(change_all):
        wait_until(lambda: "faster than it can be copied" in str(backing(job)["errors"]), "it is named", seconds=60)
        pfs.clear()
    flush(job)
    assert backing(job)["errors"] == [] and not temps(pfs.backing)


def test_status_names_a_file_that_stays_open(start_job, home):
    job = start_job(1, "--backing", home)
    with open(job.mounts[0] / "log", "wb", buffering=0) as log:
        log.write(b"line")
        wait_until(lambda: "log is being written" in job.stagectl("status", job.mounts[0]).stdout, "it is named")
    flush(job)
    assert backing(job)["waiting"] == []
