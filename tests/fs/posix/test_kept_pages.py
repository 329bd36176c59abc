"""The kernel keeps the pages of a quiet file across opens, and any change still shows at the next call."""

import mmap
import os
import sys
from contextlib import closing

import pytest

from harness import files, kernel_io
from harness.files import CHUNK, KIB, assert_same, meanwhile, noise, opened
from harness.host import HERE
from harness.report import report_of

DATA = noise(CHUNK + 9000)
NEW = b"new bytes"
AT = 70000
ROLES = pytest.mark.parametrize("writer, reader", [(0, 0), (0, 1), (1, 1), (1, 0), (2, 1)])


def settle(job):
    """A close does not wait for its release, but statfs does."""
    for mount in job.mounts:
        os.statvfs(mount)


def reads(job):
    return report_of(job)["total"]["io"]["read"]["daemon"]["calls"]


def calls(job):
    return sum(node["network"]["calls_sent"] for node in job.status()["nodes"])


def mapped(path):
    with opened(path, os.O_RDONLY) as fd, mmap.mmap(fd, 0, prot=mmap.PROT_READ) as view:
        return view[:]


def write(path):
    with opened(path, os.O_WRONLY) as fd:
        os.pwrite(fd, NEW, AT)


def write_anew(path):
    path.write_bytes(DATA[:AT] + NEW + DATA[AT + len(NEW):])


def write_under_exec(path):
    HERE.stagectl("exec", sys.executable, "-IS", "-c",
                  f"import os\nfd = os.open({str(path)!r}, os.O_WRONLY)\n"
                  f"for _ in range(200): os.pwrite(fd, b'x', {AT})\nos.pwrite(fd, {NEW}, {AT})",
                  env={"STAGEFS_TEST_PRELOAD_EAGER": "1"})


def store(path):
    with opened(path) as fd, mmap.mmap(fd, 0) as view:
        view[AT:AT + len(NEW)] = NEW
        view.flush()


def cut_and_extend(path):
    os.truncate(path, AT)
    os.truncate(path, len(DATA))


def punch(path):
    with opened(path) as fd:
        files.fallocate(fd, files.PUNCH_HOLE, 100, AT)


def append(path):
    with opened(path, os.O_WRONLY | os.O_APPEND) as fd:
        os.write(fd, NEW)


@pytest.fixture(params=["new", "old", "backing"])
def own_job(request, start_job, monkeypatch, home):
    if request.param == "old":
        monkeypatch.setenv("STAGEFS_TEST_OLD_KERNEL", "1")
    return start_job(2, "--no-passthrough", *(["--backing", home] if request.param == "backing" else []))


def test_reading_or_mapping_again_asks_no_daemon(own_job):
    for node, mount in enumerate(own_job.mounts):
        (mount / f"f{node}").write_bytes(DATA)
    settle(own_job)
    paths = [own_job.mounts[1] / name for name in ("f0", "f1")]

    def reads_in_a_round():
        before = reads(own_job)
        for path in paths:
            assert_same(path.read_bytes(), DATA)
            assert_same(mapped(path), DATA)
        return reads(own_job) - before

    assert reads_in_a_round()
    # A node that is slow to report an open drops its pages, and so may a kernel that is short of memory.
    assert any(not reads_in_a_round() for _ in range(3))


def test_large_files_that_are_read_once_stop_filling_the_cache(start_job):
    def reads_for(name):
        before = reads(job)
        with open(job.mounts[0] / name, "rb", buffering=0) as file:
            while file.read(CHUNK):
                pass
        return reads(job) - before

    job = start_job(1, "--no-passthrough")
    for name, chunks in ("a", 64), ("b", 8), ("c", 8):
        (job.mounts[0] / name).touch()
        os.truncate(job.mounts[0] / name, chunks * CHUNK)
    settle(job)
    assert [reads_for(name) > 0 for name in "abbbcc"] == [True, True, True, False, True, False]


def test_opening_a_quiet_file_sends_no_message(own_job):
    """Leases end, and an open that a busy machine drags out is reported, so a few messages remain."""
    names = [f"f{number}" for number in range(10)]
    for name in names:
        (own_job.mounts[0] / name).write_bytes(DATA[:5000])
    settle(own_job)
    for name in names:
        (own_job.mounts[1] / name).read_bytes()
    before = calls(own_job)
    for name in 30 * names:
        assert (own_job.mounts[1] / name).read_bytes() == DATA[:5000]
    assert calls(own_job) - before < 30 * len(names) / 2


def test_a_writer_pays_for_one_drop(start_job):
    job = start_job(2, "--no-passthrough")
    (job.mounts[0] / "f").write_bytes(DATA)
    settle(job)
    with opened(job.mounts[1] / "f", os.O_RDONLY) as reader:
        assert_same(os.pread(reader, 2 * CHUNK, 0), DATA)
        with opened(job.mounts[0] / "f") as writer:
            before = calls(job)
            for number in range(300):
                os.pwrite(writer, b"%04d" % number, 0)
            assert calls(job) - before < 50
            assert os.pread(reader, 4, 0) == b"0299"


@ROLES
def test_each_kind_of_change_shows_in_pages_that_were_kept(job, dirs, scratch, writer, reader):
    """The time is put back, since a new one would have the kernel drop the pages by itself."""
    for change in (write, write_anew, write_under_exec, store, cut_and_extend, punch, append):
        model = scratch / change.__name__
        model.write_bytes(DATA)
        change(model)
        for state in ("closed", "open"):
            name = f"{change.__name__}.{state}"
            (dirs[0] / name).write_bytes(DATA)
            os.utime(dirs[0] / name, (1, 1))
            settle(job)
            assert_same((dirs[reader] / name).read_bytes(), DATA)
            if state == "closed":
                settle(job)
                change(dirs[writer] / name)
                os.utime(dirs[writer] / name, (1, 1))
            else:
                with opened(dirs[reader] / name, os.O_RDONLY) as fd:
                    with closing(kernel_io.Mapping(fd, 2 * CHUNK, False)) as view:
                        assert view.load(9, AT) == DATA[AT:AT + 9]
                        change(dirs[writer] / name)
                        assert view.load(9, AT) == model.read_bytes()[AT:AT + 9], name
                        os.utime(dirs[writer] / name, (1, 1))
                        assert_same(os.pread(fd, 2 * CHUNK, 0), model.read_bytes(), name)
            settle(job)
            assert_same(mapped(dirs[reader] / name), model.read_bytes(), name)


@pytest.mark.parametrize("remover", range(3))
def test_a_removed_file_stays_usable_where_home_knew_of_no_open(job, dirs, remover):
    for name in "ab":
        (dirs[0] / name).write_bytes(DATA)
    settle(job)
    with opened(dirs[1] / "a", os.O_RDONLY) as removed:
        (dirs[remover] / "a").unlink()
        settle(job)
        assert_same(os.pread(removed, 2 * CHUNK, 0), DATA)
    with opened(dirs[1] / "b", os.O_RDONLY) as replaced:
        (dirs[remover] / "c").touch()
        (dirs[remover] / "c").rename(dirs[remover] / "b")
        settle(job)
        assert_same(os.pread(replaced, 2 * CHUNK, 0), DATA)


def test_a_cached_read_sees_stores_through_a_mapping_that_has_ended(start_job, data_path):
    job = start_job(2, *data_path)
    (job.mounts[0] / "f").write_bytes(DATA)
    settle(job)
    with opened(job.mounts[1] / "f", os.O_RDONLY) as reader, opened(job.mounts[0] / "f", os.O_RDONLY):
        with opened(job.mounts[0] / "f") as writer:
            views = [kernel_io.Mapping(writer, KIB, True) for _ in range(50)]
            try:
                while views:
                    mark = b"%02d" % len(views)
                    views[-1].store(mark, 0)
                    views[-1].unmap()
                    assert os.pread(reader, 2, 0) == mark
                    os.close(views.pop().fd)
            finally:
                for view in views:
                    view.close()


@pytest.mark.concurrent
def test_readers_that_come_and_go_never_see_an_older_value_than_was_written(job, dirs):
    written = 0

    def follow(directory):
        at_least = written
        with opened(directory / "f", os.O_RDONLY) as fd, mmap.mmap(fd, 0, prot=mmap.PROT_READ) as view:
            assert int(view[:8]) >= at_least
            at_least = written
            assert int(os.pread(fd, 8, 0)) >= at_least

    (dirs[0] / "f").write_bytes(b"0" * 8 * KIB)
    with meanwhile(*(lambda directory=directory: follow(directory) for directory in (*dirs, dirs[1]))):
        for number in range(1, 60):
            with opened(dirs[1 + number % 2] / "f", os.O_WRONLY) as fd:
                os.pwrite(fd, b"%08d" % number, 0)
                written = number
            settle(job)


@pytest.mark.concurrent
def test_a_cached_read_never_returns_the_padding_of_a_page(job, dirs):
    def read_the_end(fd):
        assert b"\0" not in os.pread(fd, 4 * KIB, 0)

    for name in "abcde":
        (dirs[0] / name).write_bytes(b"x" * 100)
        settle(job)
        with opened(dirs[1] / name, os.O_RDONLY) as fd, meanwhile(*3 * [lambda: read_the_end(fd)]):
            for _ in range(30):
                (dirs[0] / name).write_bytes(b"x" * 100)
