"""Someone shortens, replaces or rewrites data files in the store of a running job."""

import os

import pytest

from harness import signals
from harness.files import CHUNK, assert_everywhere, assert_same, error_of, noise, opened
from harness.host import wait_until
from harness.staging import causes, stage

DATA = noise(2 * CHUNK + 100)


def replace(part):
    part.with_name("new").write_bytes(bytes(len(DATA)))
    part.with_name("new").rename(part)


def make_anew(part):
    part.unlink()
    part.write_bytes(bytes(len(DATA)))


def refill(part):
    """The kernel's clock for files may be coarse, and a change within one tick cannot be seen."""
    before = part.stat()
    wait_until(lambda: part.write_bytes(bytes(len(DATA))) and
               part.stat().st_mtime_ns not in (before.st_mtime_ns, before.st_atime_ns), "the time has changed")


HARMS = {"shortened": lambda part: os.truncate(part, CHUNK + 7), "emptied": lambda part: os.truncate(part, 0),
         "replaced": replace, "made anew": make_anew, "refilled": refill}


def part_of(job, node, name):
    [part] = job.stores[node].glob(f"*/data/*/{(job.mounts[node] / name).stat().st_ino:x}")
    return part


def settle(job):
    """A close does not wait for its release, but statfs does."""
    for mount in job.mounts:
        os.statvfs(mount)


def await_log(job, part):
    wait_until(lambda: any(f"{part} has been" in log.read_text() for log in job.logs.iterdir()), "it is noticed")


def close_idle_parts(job, node):
    for number in range(300):
        (job.mounts[node] / f"other{number}").write_text("x")


@pytest.mark.parametrize("state", ["open", "closed", "found"])
def test_a_changed_data_file_is_an_error_everywhere(start_job, scratch, data_path, state):
    job = start_job(2, *data_path)
    for name in (*HARMS, "touched"):
        (job.mounts[1] / name).write_bytes(DATA)
    parts = {name: part_of(job, 1, name) for name in (*HARMS, "touched")}
    settle(job)
    if state == "found":
        job.down("--keep")
        job.up("--resume")
    elif state == "closed":
        close_idle_parts(job, 1)
    for name, harm in HARMS.items():
        harm(parts[name])
    parts["touched"].touch()

    for name in HARMS:
        for mount in reversed(job.mounts):
            assert error_of((mount / name).read_bytes) == "EIO", name
            assert (mount / name).stat().st_size == len(DATA)
    result = stage("out", "--verify", "--exclude", "other*", job.mounts[0], scratch / "out", status=1)
    assert sorted(causes(result)) == sorted(HARMS) and os.listdir(scratch / "out") == ["touched"]
    assert_everywhere(job.mounts, "touched", DATA)
    (job.mounts[0] / "shortened").write_bytes(b"new")
    assert_everywhere(job.mounts, "shortened", b"new")


@pytest.mark.parametrize("call", ["write", "fallocate", "stat", "seek", "fsync"])
def test_what_is_cut_off_a_file_that_is_being_written_never_becomes_a_hole(start_job, call):
    job = start_job(2, "--no-passthrough")
    with opened(job.mounts[1] / "f") as fd:
        os.write(fd, DATA)
        [part] = job.stores[1].glob("*/data/*/*")
        os.truncate(part, 0)
        if call == "write":
            assert error_of(os.write, fd, b"more") == "EIO"
        elif call == "fallocate":
            error_of(os.posix_fallocate, fd, len(DATA), 5)
        elif call == "stat":
            assert (job.mounts[0] / "f").stat().st_size == len(DATA)
        elif call == "seek":
            assert os.lseek(fd, 0, os.SEEK_DATA) == 0
        else:
            assert error_of(os.fsync, fd) == "EIO"
        assert error_of(os.pread, fd, 10, 0) == "EIO"
    settle(job)
    job.down("--keep")
    part.write_bytes(bytes(len(DATA) + 5))
    job.up("--resume")
    assert error_of((job.mounts[0] / "f").read_bytes) == "EIO"


@pytest.mark.root("for FUSE passthrough")
def test_a_passthrough_reader_is_told_when_it_closes(start_job):
    job = start_job(1)
    (job.mounts[0] / "f").write_bytes(DATA)
    settle(job)
    fd = os.open(job.mounts[0] / "f", os.O_RDONLY)
    os.truncate(part_of(job, 0, "f"), 5)
    errors = error_of((job.mounts[0] / "f").read_bytes), error_of(os.close, fd)
    assert errors == ("EIO", "EIO")


@pytest.fixture
def start_preloaded(start_agent, monkeypatch):
    def start(job, path):
        with monkeypatch.context() as patch:
            patch.setenv("LD_PRELOAD", job.stagectl("exec", "printenv", "LD_PRELOAD").stdout.strip())
            patch.setenv("STAGEFS_TEST_PRELOAD_EAGER", "1")
            return start_agent(path)

    return start


def test_the_preload_library_writes_no_hole_over_what_was_cut_off(start_job, start_preloaded):
    job = start_job(1, "--no-passthrough")
    writer = start_preloaded(job, job.mounts[0] / "f")
    writer.do("[os.write(fd, b'x' * 4096) for _ in range(20)]")
    [part] = job.stores[0].glob("*/data/*/*")
    os.truncate(part, 5)
    assert error_of(writer.do, "os.write(fd, b'more')") == "EIO"
    assert error_of((job.mounts[0] / "f").read_bytes) == "EIO"


@pytest.mark.parametrize("harm", ["shortened", pytest.param("refilled", marks=pytest.mark.medium)])
def test_the_preload_library_gives_the_error_too(start_job, start_preloaded, harm):
    job = start_job(1, "--no-passthrough")
    (job.mounts[0] / "f").write_bytes(DATA)
    part = part_of(job, 0, "f")
    reader = start_preloaded(job, job.mounts[0] / "other")
    reader.do("(fd := os.open(path, os.O_RDONLY))", path=str(job.mounts[0] / "f"))
    settle(job)
    assert reader.do(f"os.pread(fd, 9, {2 * CHUNK})") == DATA[2 * CHUNK:][:9]
    HARMS[harm](part)
    if harm == "refilled":
        await_log(job, part)
    assert error_of(reader.do, f"os.pread(fd, 9, {2 * CHUNK})") == "EIO"


def test_a_cache_neither_serves_nor_writes_back_what_was_shortened(start_job, home):
    (home / "loaded").write_bytes(DATA)
    job = start_job(2, "--backing", home, "--exclude", "*.tmp", "--no-passthrough")
    assert_same((job.mounts[1] / "loaded").read_bytes(), DATA)
    (job.mounts[1] / "written.tmp").write_bytes(DATA)
    settle(job)
    for name in ("loaded", "written.tmp"):
        os.truncate(part_of(job, 1, name), 5)
    (job.mounts[1] / "written.tmp").rename(job.mounts[1] / "written")
    assert "written" in job.stagectl("flush", job.mounts[0], status=1).stderr
    assert error_of((job.mounts[0] / "loaded").read_bytes) == "EIO"
    assert not (home / "written").exists() and (home / "loaded").read_bytes() == DATA


@pytest.mark.parametrize("harm", ["shortened", "replaced", "refilled"])
def test_a_changed_copy_gives_way_to_its_original(start_job, scratch, harm):
    job = start_job(2, "--no-passthrough")
    (scratch / "f").write_bytes(DATA[:CHUNK])
    stage("in", "--replicate", scratch / "f", job.mounts[0] / "f")
    [copy] = job.directory.glob("s*/*/copies/*/*")
    HARMS[harm](copy) if harm != "shortened" else os.truncate(copy, 5)
    assert_everywhere(job.mounts, "f", DATA[:CHUNK])


@pytest.mark.medium
@pytest.mark.parametrize("harm", ["shortened", "deleted"])
def test_damage_is_found_when_a_home_that_missed_the_resume_returns(start_job, scratch, harm):
    job = start_job(3, "--no-passthrough", "--timeout", "1s")
    for name in ("harmed", "also", "whole"):
        (job.mounts[1] / name).write_bytes(DATA[:CHUNK])
        with open(job.mounts[2] / name, "r+b") as file:
            os.pwrite(file.fileno(), DATA[CHUNK:], CHUNK)
    parts = [part_of(job, 2, name) for name in ("harmed", "also")]
    settle(job)
    signals.kill(*job.pids[1:])
    for part in parts:
        HARMS[harm](part) if harm in HARMS else part.unlink()
    [folder] = job.stores[1].iterdir()
    folder.rename(scratch / "away")
    assert "restarted node 2" in job.stagectl("up", *job.options, "--resume", status=1).stderr
    (scratch / "away").rename(folder)
    job.up("--resume")
    for mount in job.mounts:
        wait_until(lambda: not error_of((mount / "whole").read_bytes), "the home has been taken back")
        assert [error_of((mount / name).read_bytes) for name in ("harmed", "also")] == ["EIO"] * 2
    assert_everywhere(job.mounts, "whole", DATA)
