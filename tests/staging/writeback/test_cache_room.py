"""--backing with more data than room: clean data goes, dirty data never does, and writers wait."""

import errno
import itertools
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from harness.files import MIB, assert_everywhere, assert_same, error_of, meanwhile, noise, opened, together
from harness.host import HERE, wait_until
from harness.staging import big, temps


@pytest.mark.medium
def test_ten_times_the_room_goes_through_and_reads_back(home, start_job, data_path):
    job = start_job(2, "--backing", home, "--capacity", "4M", *data_path)
    files = {f"f{number}": big(number * 600_000 + 1, number) for number in range(16)}
    for number, (name, data) in enumerate(files.items()):
        (job.mounts[number % 2] / name).write_bytes(data)
    for name, data in files.items():
        assert_everywhere(job.mounts, name, data)
    assert max(job.used_bytes()) <= 4 * MIB
    job.down()
    for name, data in files.items():
        assert_same((home / name).read_bytes(), data, name)
    assert not temps(home)


@pytest.mark.parametrize("flags, step", [(0, 64 << 10), (0, 300_001), (os.O_APPEND, 64 << 10)])
def test_small_writes_wait_when_every_node_has_part_of_a_chunk_left(home, start_job, flags, step):
    job = start_job(2, "--backing", home, "--capacity", "4864K")
    data = big(16 * MIB)
    with opened(job.mounts[0] / "f", os.O_WRONLY | os.O_CREAT | flags) as fd:
        for at in range(0, len(data), step):
            assert os.write(fd, data[at:at + step]) == len(data[at:at + step])
    job.stagectl("flush", job.mounts[0])
    assert_everywhere([home, *job.mounts], "f", data)


def test_the_least_recently_used_goes_first(home, start_job, data_path):
    for name in "abcd":
        (home / name).write_bytes(noise(3 * MIB))
    job = start_job(1, "--backing", home, "--capacity", "10M", *data_path)
    for name in "abcad":
        (job.mounts[0] / name).read_bytes()
    held = {name: job.where(job.mounts[0] / name).get(0, 0) // MIB for name in "abcd"}
    # Loads that run side by side may free a chunk more than they need.
    assert (held["b"], held["c"]) in [(1, 3), (0, 3), (0, 2)] and held["a"] == held["d"] == 3, held


WRITE_FOR_LONG = """
import os, sys
sys.path[:0] = sys.argv[2:]
from harness.staging import big
data, fd = big(40 << 20), os.open(sys.argv[1], os.O_RDWR | os.O_CREAT, 0o644)
for at in range(0, len(data), 300_000):
    assert os.write(fd, data[at:at + 300_000]) == len(data[at:at + 300_000])
    os.pwrite(fd, b"%08d" % at, 8)
assert os.pread(fd, 100, 20 << 20) == data[20 << 20:][:100]
print(at, flush=True)
sys.stdin.read()
"""


@pytest.mark.medium
@pytest.mark.parametrize("preload", [False, True], ids=["mount", "preload"])
def test_a_file_that_stays_open_drains_under_a_temporary_name(home, start_job, preload):
    (home / "history").write_bytes(b"the last good one")
    job = start_job(1, "--backing", home, "--capacity", "12M")
    before = [HERE.programs["stagectl"], "exec"] if preload else []
    with HERE.start(*before, sys.executable, "-c", WRITE_FOR_LONG, job.mounts[0] / "history", *sys.path,
                    stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        last = int(writer.stdout.readline())
        [temp] = temps(home)
        assert temp.stat().st_blocks * 512 >= 28 * MIB
        assert (home / "history").read_bytes() == b"the last good one"
    job.stagectl("flush", job.mounts[0])
    data = big(40 * MIB)
    assert_everywhere([home, *job.mounts], "history", data[:8] + b"%08d" % last + data[16:])
    assert not temps(home)


def test_an_open_file_that_shrinks_and_grows_leaves_nothing_old_in_its_draft(home, start_job):
    job = start_job(1, "--backing", home, "--capacity", "4M")
    data = big(20 * MIB)
    with opened(job.mounts[0] / "f") as fd:
        assert os.write(fd, data) == len(data)
        os.ftruncate(fd, 3 * MIB + 7)
        os.pwrite(fd, b"end", 19 * MIB)
    job.stagectl("flush", job.mounts[0])
    assert_everywhere([home, *job.mounts], "f", data[:3 * MIB + 7].ljust(19 * MIB, b"\0") + b"end")


@pytest.mark.concurrent
def test_appends_from_all_nodes_wait_for_room_and_tear_no_record(home, start_job):
    job = start_job(3, "--backing", home, "--capacity", "3M")
    size, count = 70_001, 120

    def append(node, mount):
        with opened(mount / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND) as fd:
            for number in range(count):
                assert os.write(fd, bytes([node, number]).ljust(size, bytes([node + number]))) == size

    together(append, job.mounts)
    job.stagectl("flush", job.mounts[0])
    log = (home / "log").read_bytes()
    records = [log[at:at + size] for at in range(0, len(log), size)]
    assert sorted(records) == [bytes([node, number]).ljust(size, bytes([node + number]))
                               for node in range(3) for number in range(count)]


@pytest.mark.medium
def test_writers_wait_while_the_directory_fails_for_a_moment(pfs, start_job):
    job = start_job(1, "--backing", pfs.path, "--capacity", "4M")
    pfs.set(write=errno.EIO)
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [(job.mounts[0] / name).write_bytes(big(3 * MIB)) for name in "abc"])
        wait_until(lambda: job.status(status=None)["backing"]["errors"], "write-back fails")
        time.sleep(1)
        pfs.clear()
        writing.result()
    job.stagectl("flush", job.mounts[0])
    assert_everywhere([pfs.backing], "c", big(3 * MIB))


@pytest.mark.medium
def test_writers_get_enospc_when_the_directory_fails_for_good(pfs, start_job):
    job = start_job(1, "--backing", pfs.path, "--capacity", "4M", "--timeout", "200ms")
    pfs.set(write=errno.EIO)
    assert error_of((job.mounts[0] / "f").write_bytes, big(6 * MIB)) == "ENOSPC"
    pfs.clear()


def test_enospc_comes_only_when_nothing_can_drain_and_loses_nothing(pfs, start_job):
    (pfs.backing / "input").write_bytes(big(3 * MIB, 1))
    job = start_job(1, "--backing", pfs.path, "--capacity", "4M")
    [mount] = job.mounts
    (mount / "input").read_bytes()
    pfs.set(write=errno.EDQUOT)
    (mount / "kept").write_bytes(big(3 * MIB, 2))
    assert error_of((mount / "more").write_bytes, big(3 * MIB, 3)) == "ENOSPC"
    assert_same((mount / "kept").read_bytes(), big(3 * MIB, 2))
    assert_same((mount / "input").read_bytes(), big(3 * MIB, 1), "what is read with no room at all")
    pfs.clear()
    (mount / "more").write_bytes(big(6 * MIB, 3))
    job.down()
    assert_same((pfs.backing / "kept").read_bytes(), big(3 * MIB, 2))
    assert_same((pfs.backing / "more").read_bytes(), big(6 * MIB, 3))


def test_excluded_data_is_never_evicted_and_others_take_the_rest(home, start_job):
    job = start_job(2, "--backing", home, "--capacity", "4M", "--exclude", "*.tmp")
    (job.mounts[0] / "a.tmp").write_bytes(big(4 * MIB - 8192))
    (job.mounts[0] / "result").write_bytes(big(12 * MIB, 1))
    assert_everywhere(job.mounts, "a.tmp", big(4 * MIB - 8192))
    assert error_of((job.mounts[1] / "b.tmp").write_bytes, big(6 * MIB)) == "ENOSPC"
    job.down()
    assert os.listdir(home) == ["result"]
    assert_same((home / "result").read_bytes(), big(12 * MIB, 1))


def test_writers_wait_for_a_hung_backing_directory_and_can_be_killed(pfs, start_job):
    job = start_job(1, "--backing", pfs.path, "--capacity", "4M")
    pfs.set(hang=1, log="")
    writers = [HERE.start("dd", "if=/dev/urandom", f"of={job.mounts[0] / name}", "bs=1M", "count=8",
                          "iflag=fullblock", "status=none") for name in "ab"]
    try:
        wait_until(lambda: any(entry[1] == "write" for entry in pfs.log()), "the drain hangs")
        assert [writer.poll() for writer in writers] == [None, None]
        writers[0].kill()
        assert writers[0].wait(30) == -signal.SIGKILL
    finally:
        pfs.clear()
    assert writers[1].wait() == 0
    job.stagectl("flush", job.mounts[0])
    assert_same((pfs.backing / "b").read_bytes(), (job.mounts[0] / "b").read_bytes())
    assert (pfs.backing / "b").stat().st_size == 8 * MIB


def test_what_a_resumed_store_holds_can_be_evicted(home, start_job):
    for name in "ab":
        (home / name).write_bytes(big(7 * MIB, ord(name)))
    job = start_job(1, "--backing", home, "--capacity", "8M")
    (job.mounts[0] / "a").read_bytes()
    job.down("--keep")
    job.up("--resume")
    assert_same((job.mounts[0] / "b").read_bytes(), big(7 * MIB, ord("b")))
    assert job.where(job.mounts[0] / "b") == {0: 7 * MIB}


BOTH_ENDS_FIRST = """
import os, sys
fd = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT, 0o644)
for number in [0, 31, *range(1, 31)]:
    assert os.pwrite(fd, bytes([number]) * (1 << 20), number << 20) == 1 << 20
"""


def test_what_lies_between_two_grants_can_be_evicted(home, start_job):
    job = start_job(1, "--backing", home, "--capacity", "12M", "--no-passthrough")
    job.stagectl("exec", sys.executable, "-c", BOTH_ENDS_FIRST, job.mounts[0] / "f",
                 env={"STAGEFS_TEST_PRELOAD_EAGER": "1"})
    job.down()
    assert_same((home / "f").read_bytes(), b"".join(bytes([number]) * MIB for number in range(32)))


def test_inputs_that_stay_open_leave_room_for_output(home, start_job, data_path):
    for name in "abcd":
        (home / name).write_bytes(big(2 * MIB, ord(name)))
    job = start_job(1, "--backing", home, "--capacity", "8M", *data_path)
    with ExitStack() as stack:
        inputs = {}
        for name in "abcd":
            (job.mounts[0] / name).read_bytes()
            job.stagectl("flush", job.mounts[0])
            inputs[name] = stack.enter_context(open(job.mounts[0] / name, "rb"))
        (job.mounts[0] / "out").write_bytes(big(6 * MIB))
        for name, file in inputs.items():
            assert_same(file.read(), big(2 * MIB, ord(name)), name)


def test_a_node_that_is_full_of_excluded_data_can_change_files_in_place(home, start_job):
    data = big(3 * MIB - 5)
    for name in ("written", "cut", "log"):
        (home / name).write_bytes(data)
    job = start_job(2, "--backing", home, "--capacity", "4M", "--exclude", "*.tmp")
    mount = job.mounts[0]
    (mount / "a.tmp").write_bytes(big(4 * MIB - 8192))
    with opened(mount / "written") as fd:
        os.pwrite(fd, b"x", 7)
    os.truncate(mount / "cut", MIB + 9)
    with open(mount / "log", "ab") as log:
        log.write(b"the next line")
    job.down()
    assert_same((home / "written").read_bytes(), data[:7] + b"x" + data[8:])
    assert_same((home / "cut").read_bytes(), data[:MIB + 9])
    assert_same((home / "log").read_bytes(), data + b"the next line")


def test_a_stream_of_small_files_on_another_node_keeps_no_writer_waiting(home, start_job):
    job = start_job(2, "--backing", home, "--capacity", "4M", "--layout", "local", "--exclude", "*.tmp")
    numbers = itertools.count()

    def dd(name):
        return HERE.run("timeout", "-s", "KILL", "30", "dd", "if=/dev/zero", f"of={job.mounts[0] / name}", "bs=1M",
                        "count=24", status=None)

    with meanwhile(lambda: [(job.mounts[1] / f"small{next(numbers)}").write_text("x"), time.sleep(0.005)]):
        assert dd("large").returncode == 0
        assert "No space left" in dd("large.tmp").stderr


@pytest.fixture
def small_disk(scratch, cleanup):
    """The store of the first job's node 0."""
    disk = scratch / "job0/s0"
    disk.mkdir(parents=True)
    HERE.run("mount", "-t", "tmpfs", "-o", "size=48M", "none", disk)
    cleanup.callback(HERE.run, "umount", "--lazy", disk)
    return disk


def make_links(folder):
    folder.mkdir()
    for number in range(2500):
        os.symlink("x" * 4000, folder / str(number))


@pytest.mark.medium
@pytest.mark.root("to mount a small disk")
@pytest.mark.parametrize("names", ["listed", "made"])
def test_clean_data_makes_way_for_names_on_a_full_disk(home, small_disk, start_job, names):
    (home / "input").write_bytes(noise(MIB) * 48)
    if names == "listed":
        make_links(home / "links")
    [mount] = start_job(1, "--backing", home, "--exclude", "links/").mounts
    (mount / "input").read_bytes()
    if names == "made":
        make_links(mount / "links")
    assert len(os.listdir(mount / "links")) == 2500


@pytest.mark.medium
@pytest.mark.root("to mount a small disk")
@pytest.mark.parametrize("names", ["listed", "looked-up", "made", "attributes"])
def test_names_on_a_full_disk_wait_for_the_drain(pfs, small_disk, start_job, names):
    def use_names():
        if names == "made":
            make_links(mount / "links")
        for number in range(2500):
            if names == "attributes":
                os.setxattr(mount / "links", f"user.{number}", b"x" * 4000)
            elif names == "looked-up":
                assert len(os.readlink(mount / "links" / str(number))) == 4000
        return len((os.listxattr if names == "attributes" else os.listdir)(mount / "links"))

    if names in ("listed", "looked-up"):
        make_links(pfs.backing / "links")
    job = start_job(1, "--backing", pfs.path, "--exclude", "links/")
    [mount], data = job.mounts, big(40 * MIB)
    if names == "attributes":
        (mount / "links").mkdir()
    pfs.set(hang=1)
    (mount / "result").write_bytes(data)
    with ThreadPoolExecutor(1) as pool:
        using = pool.submit(use_names)
        wait_until(lambda: using.done() or os.statvfs(small_disk).f_bavail * 4096 < MIB, "names fill the disk")
        time.sleep(0.5)
        pfs.clear()
        assert using.result() == 2500
    job.stagectl("flush", mount)
    assert_everywhere([pfs.backing, mount], "result", data)


@pytest.mark.medium
@pytest.mark.root("to mount a small disk")
def test_names_get_enospc_when_nothing_can_drain(home, small_disk, start_job):
    [mount] = start_job(1, "--backing", home, "--exclude", "*").mounts
    (mount / "scratch").write_bytes(big(40 * MIB))
    assert error_of(make_links, mount / "links") == "ENOSPC"
    (mount / "scratch").unlink()
    make_links(mount / "more")
    assert len(os.listdir(mount / "more")) == 2500
