"""Pages that a kernel has kept, and opens that home has not heard of, when their node is stopped or cut off."""

import fcntl
import os
import signal
import time
from contextlib import ExitStack, closing

import pytest

from harness import leftovers
from harness.faults import in_the_kernel, once_back, refusal, resume
from harness.files import CHUNK, assert_same, error_of, noise, opened
from harness.host import wait_until
from harness.kernel_io import Mapping, splice_read
from harness.signals import kill, stopped

TIMEOUT = 1
OPTIONS = ("--timeout", f"{TIMEOUT}s", "--no-passthrough")
OPEN = "(fd := os.open(path, os.O_RDONLY))"
# Beyond the end that it knows, the kernel would ask in any case.
READS = "os.pread(fd, 3, 0), os.pread(fd, 9, 0)"


def make(path, data):
    path.write_bytes(data)
    os.utime(path, (1, 1))
    os.statvfs(path)


def overwrite(path, data):
    """The time is put back, since a new one would have the kernel drop the pages by itself."""
    with opened(path) as fd:
        os.pwrite(fd, data, 0)
    os.utime(path, (1, 1))


@pytest.mark.medium
@pytest.mark.parametrize("is_reported", [False, True])
def test_a_stopped_daemons_kernel_reads_no_old_page(start_job, start_agent, scratch, is_reported):
    job = start_job(2, *OPTIONS)
    make(job.mounts[0] / "f", b"old")
    reader = start_agent(scratch / "unused")
    reader.do(OPEN + "\nos.pread(fd, 9, 0)", path=str(job.mounts[1] / "f"))
    if is_reported:
        reader.do("flock(fd, LOCK_SH)\nflock(fd, LOCK_UN)")
    with stopped(job.pids[1]):
        overwrite(job.mounts[0] / "f", b"newer")
        reader.begin(READS)
        wait_until(lambda: in_the_kernel(reader.process.pid) or not reader.is_waiting(), "the read has begun")
    try:
        assert reader.finish() == (b"new", b"newer")
    except OSError:
        assert once_back(reader.do, READS) == (b"new", b"newer")


@pytest.mark.medium
def test_the_kernel_of_a_stopped_or_dead_daemon_splices_no_old_page(start_job):
    """Mappings, splice and sendfile take whatever page is there. One of them waits for the daemon, and stays locked."""
    job = start_job(2, *OPTIONS)
    for name in ("leased", "reported", "own"):
        make(job.mounts[name == "own"] / name, noise(4 * CHUNK))
    with ExitStack() as stack:
        def view_of(name):
            fd = stack.enter_context(opened(job.mounts[1] / name, os.O_RDONLY))
            view = stack.enter_context(closing(Mapping(fd, 4 * CHUNK, False)))
            assert once_back(splice_read, fd, 3, 3 * CHUNK) == noise(4 * CHUNK)[3 * CHUNK:][:3]
            return view

        views = {name: view_of(name) for name in ("own", "reported")}
        once_back(fcntl.flock, views["reported"].fd, fcntl.LOCK_UN)
        views["leased"] = view_of("leased")
        with stopped(job.pids[1]):
            os.posix_fadvise(views["reported"].fd, 0, 1, os.POSIX_FADV_WILLNEED)
            for name in ("leased", "reported"):
                with opened(job.mounts[0] / name) as fd:
                    os.pwrite(fd, b"new", 3 * CHUNK)
                wait_until(lambda: not views[name].has_page(3 * CHUNK), "the old page has gone")
        for name in ("leased", "reported"):
            assert once_back(splice_read, views[name].fd, 3, 3 * CHUNK) == b"new"
        kill(job.pids[1])
        wait_until(lambda: not views["own"].has_page(3 * CHUNK), "the dead mount has no page")
        error_of(stack.close)


@pytest.mark.medium
def test_changes_to_a_mapping_outlast_a_pause_of_all_daemons(start_job):
    """Their helpers run on, and drop what they can."""
    job = start_job(2, "--timeout", "3s", "--no-passthrough")
    make(job.mounts[0] / "f", bytes(2 * CHUNK))
    with opened(job.mounts[1] / "f") as fd, closing(Mapping(fd, 2 * CHUNK, True)) as view:
        view.store(b"before", 0)
        assert view.load(1, CHUNK) == b"\0"
        with stopped(*job.pids):
            wait_until(lambda: not view.has_page(CHUNK), "the clean page has gone")
        view.store(b"after", 6)
        assert view.load(1, CHUNK) == b"\0"
        view.sync()
    assert_same((job.mounts[0] / "f").read_bytes(), b"beforeafter".ljust(2 * CHUNK, b"\0"))


@pytest.mark.medium
@pytest.mark.parametrize("pause", [0, TIMEOUT / 2])
def test_a_file_that_is_removed_while_its_reader_is_stopped_stays_usable(start_job, pause):
    """After the pause the lease has run out, and home recalls nothing."""
    job = start_job(2, *OPTIONS)
    for name in ("f", "only seen"):
        make(job.mounts[0] / name, noise(CHUNK))
    (job.mounts[1] / "only seen").stat()
    with opened(job.mounts[1] / "f", os.O_RDONLY) as fd, stopped(job.pids[1]):
        time.sleep(pause)
        for name in ("f", "only seen"):
            (job.mounts[0] / name).unlink()
        os.statvfs(job.mounts[0])
        os.kill(job.pids[1], signal.SIGCONT)
        assert_same(once_back(os.pread, fd, CHUNK, 0), noise(CHUNK))
    wait_until(lambda: job.status(None)["nodes"][0]["used_bytes"] == 0, "the removed files have gone")


@pytest.mark.medium
def test_a_node_that_is_cut_off_keeps_no_old_page(make_cluster, start_job, start_agent, scratch):
    cluster = make_cluster(2)
    job = start_job(cluster, *OPTIONS)
    here, there = (node.path(job.mounts[0]) for node in cluster.nodes)
    for name in ("open", "closed"):
        make(here / name, b"old")
    assert (there / "closed").read_bytes() == b"old"
    reader, victim = start_agent(scratch / "unused"), start_agent(scratch / "unused")
    reader.do(OPEN + "\nos.pread(fd, 9, 0)", path=str(there / "open"))
    victim.do(OPEN + "\nview = mmap.mmap(fd, 0, prot=mmap.PROT_READ)\nview[:]", path=str(there / "open"))
    cluster.set_link("n2", False)
    for name in ("open", "closed"):
        overwrite(here / name, b"new")
    assert refusal(reader, READS) == "EIO"
    assert refusal(reader, "open(path).read()", path=str(there / "closed")) == "EIO"
    with pytest.raises(EOFError):
        pytest.fail(f"the mapping shows {victim.do('view[:]')}")
    assert victim.process.wait() == -signal.SIGBUS
    cluster.set_link("n2", True)
    assert once_back(reader.do, "os.pread(fd, 9, 0)") == once_back((there / "closed").read_bytes) == b"new"


@pytest.mark.medium
def test_a_cached_descriptor_that_has_lost_its_lock_reads_nothing(start_job, start_agent, scratch):
    job = start_job(2, *OPTIONS)
    make(job.mounts[0] / "f", b"old")
    holder = start_agent(scratch / "unused")
    holder.do(OPEN + "\nflock(fd, LOCK_SH)\nos.pread(fd, 9, 0)", path=str(job.mounts[1] / "f"))
    with stopped(job.pids[1]):
        start_agent(job.mounts[0] / "f").do("flock(fd, LOCK_EX)\nos.close(fd)")
    os.statvfs(job.mounts[0])
    for _ in range(2):
        assert once_back((job.mounts[1] / "f").read_bytes) == b"old"
        assert refusal(holder, "os.pread(fd, 3, 0)") == "EIO"


@pytest.mark.medium
def test_a_page_that_waits_for_a_stopped_node_keeps_no_other_page_old(start_job):
    job = start_job(3, "--timeout", "30s", "--no-passthrough")
    (job.mounts[0] / "f").touch()
    for node, offset, length in (2, CHUNK, 3), (0, 2 * CHUNK, 8 * CHUNK):
        with opened(job.mounts[node] / "f") as fd:
            os.pwrite(fd, b"o" * length, offset)
        os.statvfs(job.mounts[node])
    with opened(job.mounts[1] / "f", os.O_RDONLY) as fd, closing(Mapping(fd, 10 * CHUNK, False)) as view:
        assert view.load(3, 6 * CHUNK) == b"ooo"
        with opened(job.mounts[0] / "f") as writer, stopped(job.pids[2]):
            os.posix_fadvise(fd, CHUNK, 3, os.POSIX_FADV_WILLNEED)
            os.pwrite(writer, b"new", 6 * CHUNK)
            assert not view.has_page(6 * CHUNK)
        assert view.load(3, 6 * CHUNK) == b"new"


@pytest.mark.medium
def test_a_dead_mount_reads_no_old_page_once_its_job_is_resumed(start_job):
    job = start_job(2, "--no-passthrough")
    make(job.mounts[0] / "f", b"old")
    fd = os.open(job.mounts[1] / "f", os.O_RDONLY)
    assert os.pread(fd, 3, 0) == os.pread(fd, 3, 0) == b"old"
    kill(*job.pids)
    resume(job)
    overwrite(job.mounts[0] / "f", b"new")
    errors = error_of(os.pread, fd, 3, 0), error_of(os.fstat, fd)
    error_of(os.close, fd)
    assert errors == ("ENOTCONN", "ENOTCONN")


def writes_of(pid):
    return int(leftovers.proc_file(pid, "io").split("syscw:")[1].split()[0])


def helper_of(daemon):
    children = (pid for thread in os.listdir(f"/proc/{daemon}/task")
                for pid in leftovers.proc_file(daemon, f"task/{thread}/children").split())
    return next((int(pid) for pid in children if leftovers.proc_file(pid, "comm") == "stagefs-notify\n"), None)


@pytest.mark.medium
def test_a_daemon_leaves_even_the_size_of_a_file_without_pages_to_its_helper(start_job, start_agent, scratch):
    """Raising it waits for the last page's lock, which a read may take at any time. No kill ends that wait."""
    job = start_job(2, "--no-passthrough")
    make(job.mounts[0] / "read", b"old")
    with opened(job.mounts[1] / "read", os.O_RDONLY) as fd:
        os.pread(fd, 3, 0)
        overwrite(job.mounts[0] / "read", b"new")
    helper = wait_until(lambda: helper_of(job.pids[1]), "the helper runs")
    writer = start_agent(scratch / "unused")
    with opened(job.mounts[1] / "f") as fd:
        writer.do("(fd := os.open(path, os.O_WRONLY))", path=str(job.mounts[0] / "f"))
        writer.do("os.write(fd, b'a')")
        writes = writes_of(helper)
        writer.do("os.write(fd, b'b')")
        assert writes_of(helper) > writes
        assert splice_read(fd, 9, 0) == b"ab"


@pytest.mark.medium
def test_a_helper_that_has_slept_through_the_end_of_a_session_still_drops_its_pages(start_job):
    """The daemon's own drop, of the whole file, then sticks at the first page."""
    job = start_job(2, *OPTIONS)
    make(job.mounts[0] / "f", noise(4 * CHUNK))
    with opened(job.mounts[1] / "f", os.O_RDONLY) as fd, closing(Mapping(fd, 4 * CHUNK, False)) as view:
        once_back(splice_read, fd, 3, 3 * CHUNK)
        helper = wait_until(lambda: helper_of(job.pids[1]), "the helper runs")
        with ExitStack() as asleep:
            asleep.enter_context(stopped(helper))
            with stopped(job.pids[1]):
                time.sleep(TIMEOUT)
            once_back(os.statvfs, job.mounts[1])
            with stopped(job.pids[1]):
                os.posix_fadvise(fd, 0, 1, os.POSIX_FADV_WILLNEED)
                asleep.close()
                wait_until(lambda: not view.has_page(3 * CHUNK), "the page has gone")
        once_back(os.fstat, fd)
