"""A daemon that runs short of descriptors, threads or memory goes on serving; inherited limits give clear errors."""

import errno
import fcntl
import mmap
import os
import random
import re
import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness import signals
from harness.host import HERE, wait_until
from harness.security import limited

pytestmark = pytest.mark.medium

MIB = 1 << 20
CONTENT = random.Random(1).randbytes(MIB)


@contextmanager
def lowered(pid, kind, value):
    before = resource.prlimit(pid, kind)
    resource.prlimit(pid, kind, (value, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, kind, before)


def without_descriptors(pid):
    return lowered(pid, resource.RLIMIT_NOFILE, len(os.listdir(f"/proc/{pid}/fd")))


def with_memory_for(pid, mebibytes):
    mapped = int(re.search(r"VmSize:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10
    return lowered(pid, resource.RLIMIT_AS, mapped + mebibytes * MIB)


def side_by_side(action, count):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(action, range(count)))


@pytest.mark.parametrize("short", [0, 1], ids=["server", "reader"])
def test_files_are_served_with_no_descriptor_free(short, start_job):
    job = start_job(2, "--no-passthrough", "--transport", "tcp")
    with without_descriptors(job.pids[short]):
        for number in range(60):
            (job.mounts[short] / str(number)).write_bytes(CONTENT[number:])
        assert all(side_by_side(lambda n: (job.mounts[1 - short] / str(n)).read_bytes() == CONTENT[n:], 60))
        (job.mounts[1 - short] / "back").write_bytes(CONTENT)
        assert (job.mounts[short] / "back").read_bytes() == CONTENT
        assert [node["state"] for node in job.status()["nodes"]] == ["up", "up"]


def test_fsync_works_with_no_descriptor_free(start_job):
    job = start_job(2, "--no-passthrough", "--transport", "tcp")
    with open(job.mounts[1] / "f", "wb", buffering=0) as file:
        file.write(CONTENT)
        with without_descriptors(job.pids[0]), without_descriptors(job.pids[1]):
            os.fsync(file.fileno())


def test_a_read_ends_even_if_no_descriptor_can_be_freed(start_job):
    job = start_job(2, "--no-passthrough", "--transport", "tcp", "--timeout", "1s")
    (job.mounts[0] / "f").write_bytes(CONTENT)
    with open(job.mounts[1] / "f", "rb", buffering=0) as file:
        with lowered(job.pids[0], resource.RLIMIT_NOFILE, 3), pytest.raises(OSError) as raised:
            file.read(100)
        assert raised.value.errno == errno.EIO
    wait_until(lambda: HERE.run("cat", job.mounts[1] / "f", status=None).returncode == 0, "it is served again")
    assert (job.mounts[1] / "f").read_bytes() == CONTENT


def test_a_daemon_needs_no_more_threads_than_it_starts_with(plain_user, start_job, scratch):
    job = start_job(2, "--layout", "stripe", host=plain_user)
    (scratch / "f").write_bytes(CONTENT * 2)
    for pid in job.pids:
        plain_user.run("prlimit", "--pid", pid, "--nproc=1:")
    threads = [len(signals.threads(pid)) for pid in job.pids]
    copy = 'dd if="$0" of="$1/$3" bs=1M conv=fsync status=none && cmp "$0" "$2/$3"'
    plain_user.run("xargs", "-P", 16, "-n", 1, "sh", "-c", copy, scratch / "f", *job.mounts,
                   input=" ".join(map(str, range(16))))
    assert [len(signals.threads(pid)) for pid in job.pids] == threads
    assert "cannot reach" not in job.log_tails()
    assert sum(path.read_text().count("cannot start a thread") for path in job.logs.iterdir()) in (1, 2)


# The flush holds the directory's lock, which the daemon must have to drop a name.
FLUSH_BESIDE_RENAMES = """
import os, sys, threading
here, there = sys.argv[1:]
open(f"{there}/0", "w").close()
def rename():
    for number in range(100):
        os.stat(f"{here}/{number}")
        os.rename(f"{there}/{number}", f"{there}/{number + 1}")
renames = threading.Thread(target=rename)
renames.start()
while renames.is_alive():
    fd = os.open(here, os.O_RDONLY)
    os.fsync(fd)
    os.close(fd)
print(*os.listdir(here))
"""


def test_dropping_a_name_takes_no_thread_that_its_directory_needs(plain_user, start_job):
    job = start_job(2, host=plain_user)
    plain_user.run("prlimit", "--pid", job.pids[0], "--nproc=1:")
    assert plain_user.run("/usr/bin/python3", "-c", FLUSH_BESIDE_RENAMES, *job.mounts).stdout == "100\n"


@pytest.mark.root("for FUSE passthrough")
def test_a_mapping_is_written_back_with_no_descriptor_free(start_job):
    job = start_job(2, "--transport", "tcp", "--layout", "local")
    with open(job.mounts[0] / "f", "w+b", buffering=0) as near:
        near.write(b"old text")
        with open(job.mounts[1] / "f", "r+b") as far, mmap.mmap(far.fileno(), 8) as mapping:
            mapping[:3] = b"new"
            with without_descriptors(job.pids[0]):
                mapping.flush()
        assert os.pread(near.fileno(), 9, 0) == b"new text"


@pytest.mark.parametrize("short", [0, 1], ids=["home", "other"])
def test_requests_take_turns_when_memory_is_short(short, start_job):
    job = start_job(2, "--no-passthrough", "--layout", "local", "--transport", "tcp")
    (job.mounts[0] / "f").write_bytes(CONTENT)
    outcomes = []

    def work(number):
        with open(job.mounts[1] / "f", "r+b", buffering=0) as file:
            assert os.pwrite(file.fileno(), CONTENT, 0) == MIB and file.read(MIB) == CONTENT
            try:
                fcntl.flock(file, fcntl.LOCK_SH)
                outcomes.append(0)
            except OSError as error:
                outcomes.append(error.errno)

    with with_memory_for(job.pids[short], 60), ThreadPoolExecutor(200) as pool:
        with open(job.mounts[0] / "f") as holder:
            fcntl.flock(holder, fcntl.LOCK_EX)
            done = pool.map(work, range(200))
            wait_until(lambda: len(outcomes) > 100, "those who find no room to wait are told", seconds=60)
        list(done)
    assert set(outcomes) <= {0, errno.ENOLCK}


def test_requests_do_not_pile_up_behind_a_slow_read_of_another(start_job, monkeypatch):
    """While one thread takes a large write from the kernel, others take reads, which would all start at once."""
    monkeypatch.setenv("STAGEFS_TEST_CORES", "8")
    job = start_job(2, "--no-passthrough", "--layout", "local", "--transport", "tcp")
    (job.mounts[0] / "f").write_bytes(CONTENT)

    def work(number):
        with open(job.mounts[1] / "f", "r+b", buffering=0) as file:
            for _ in range(3):
                os.pwrite(file.fileno(), CONTENT[:1 if number % 8 else MIB], 0)
                assert os.pread(file.fileno(), MIB, 0) == CONTENT

    with with_memory_for(job.pids[1], 60):
        side_by_side(work, 200)


def test_leases_stop_growing_before_memory_runs_out(start_job):
    job = start_job(1, "--no-passthrough")
    with with_memory_for(job.pids[0], 30):
        for number in range(80_000):
            with pytest.raises(FileNotFoundError):
                os.lstat(f"{job.mounts[0]}/{number:0255}")


@pytest.mark.parametrize("most", [4 * MIB, 50 * MIB])
def test_files_below_the_size_limit_are_staged_and_larger_ones_refused(most, start_job, scratch):
    job = start_job(2, "--no-passthrough", host=limited(HERE, fsize=most))
    (scratch / "small").write_bytes(CONTENT * 3)
    job.stagectl("in", scratch / "small", job.mounts[1] / "small")
    job.stagectl("out", job.mounts[0] / "small", scratch / "back")
    assert (scratch / "back").read_bytes() == CONTENT * 3

    with open(scratch / "large", "wb") as large, open(job.mounts[1] / "sparse", "wb", buffering=0) as sparse:
        os.pwrite(large.fileno(), b"end", most)
        with pytest.raises(OSError, match="too large"):
            os.pwrite(sparse.fileno(), b"end", most)
    said = job.stagectl("in", scratch / "large", job.mounts[0] / "large", status=1).stderr
    assert "File too large" in said and "ulimit -f" in said and not (job.mounts[0] / "large").exists()


def test_a_backing_file_above_the_size_limit_can_be_read(start_job, home):
    (home / "large").write_bytes(CONTENT * 6)
    job = start_job(2, "--backing", home, host=limited(HERE, fsize=4 * MIB))
    assert (job.mounts[1] / "large").read_bytes() == CONTENT * 6


def test_run_saves_the_results_when_its_own_output_has_reached_the_size_limit(scratch):
    with open(scratch / "output", "ab") as output:
        output.truncate(4 * MIB)
        run = limited(HERE, fsize=4 * MIB).start(
            HERE.programs["stagectl"], "run", "--mount", scratch / "m", "--store", scratch, "--out", scratch / "m",
            scratch / "saved", "--", "sh", "-c", 'echo done >"$STAGEFS_MOUNT/f"', stdout=output, stderr=output)
        assert run.wait() == 125, "that it could not write is a failure"
    assert (scratch / "saved/f").read_text() == "done\n"


@pytest.mark.parametrize("limit, value, advice", [
    ("fsize", MIB, "ulimit -f"), ("nofile", 64, "ulimit -Hn"), ("as", 100 * MIB, "ulimit -v"),
    ("data", 50 * MIB, "ulimit -d"),
])
def test_up_refuses_limits_under_which_nothing_could_be_saved(limit, value, advice, scratch):
    done = limited(HERE, **{limit: value}).stagectl("up", "--mount", scratch / "m", "--store", scratch, status=1)
    assert advice in done.stderr and not list(scratch.iterdir())
