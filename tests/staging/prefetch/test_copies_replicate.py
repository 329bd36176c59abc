"""`stagectl in --replicate`, and what becomes of the copies."""

import os
import random
import signal
import sys

import pytest
from harness.files import KIB, MIB, PUNCH_HOLE, assert_everywhere, assert_same, fallocate, noise, opened
from harness.host import HERE, run, wait_until
from harness.leftovers import alive
from harness.prefetch import await_no_copies, bytes_read, copy_bytes, copy_files, everywhere, read_counts, remote_reads
from harness.staging import big, stage, start, temps, write


def replicate(job, source, *options, name="in", node=0, status=0):
    return stage("in", "--replicate", *options, source, job.mounts[node] / name, status=status)


def replicate_one(job, scratch, content, *options):
    """Leaves the original on node 0, as `f`."""
    write(scratch, {"f": content})
    assert not replicate(job, scratch / "f", "--place", "node:0", *options, name="f")["warnings"]
    assert job.where(job.mounts[0] / "f") == everywhere(job, len(content))


@pytest.mark.medium
def test_the_source_is_read_once_and_every_node_reads_locally(start_job, pfs):
    job = start_job(4)
    files = {"large": big(35 * MIB + 5), "middle": big(3 * MIB + 1, 1), "chunk": noise(MIB), "empty": b"",
             **{f"lib/{number % 3}/m{number}.py": noise(1 + 97 * number, number) for number in range(300)}}
    total = sum(map(len, files.values()))
    write(pfs.backing, files)
    os.link(pfs.backing / "middle", pfs.backing / "twin")
    (pfs.backing / "link").symlink_to("large")
    pfs.start_log()
    assert not replicate(job, pfs.path, node=1)["warnings"]
    assert total <= bytes_read(pfs) < total + MIB
    assert sum(read_counts(job, "staging", "bytes")) == total, "each byte is sent on its way once"
    assert job.where(job.mounts[2] / "in") == everywhere(job, total)
    assert min(job.used_bytes()) >= total
    for name, content in files.items():
        assert_everywhere(job.mounts, f"in/{name}", content)
    assert remote_reads(job) == 0
    assert "a copy" in job.stagectl("where", job.mounts[0] / "in/chunk").stdout
    run("rm", "-r", job.mounts[3] / "in")
    await_no_copies(job)


CHANGES = {
    "write": (lambda fd: os.pwrite(fd, b"new", MIB), lambda old: old[:MIB] + b"new" + old[MIB + 3:]),
    "append": (lambda fd: os.pwrite(fd, b"new", 2 * MIB), lambda old: old + b"new"),
    "truncate": (lambda fd: (os.ftruncate(fd, 5), os.ftruncate(fd, MIB)), lambda old: old[:5].ljust(MIB, b"\0")),
    "punch": (lambda fd: fallocate(fd, PUNCH_HOLE, 0, MIB), lambda old: bytes(MIB) + old[MIB:]),
}


def test_a_write_withdraws_the_copies_and_an_open_does_not(start_job, scratch, data_path):
    job = start_job(3, *data_path)
    content = noise(2 * MIB)
    for number, (change, expected) in enumerate(CHANGES.values()):
        replicate_one(job, scratch, content)
        with opened(job.mounts[number % 3] / "f") as fd, opened(job.mounts[2] / "f", os.O_RDONLY) as reader:
            os.chmod(fd, 0o600)
            before = remote_reads(job)
            assert_everywhere(job.mounts, "f", content)
            assert remote_reads(job) == before
            change(fd)
            assert_same(os.pread(reader, 3 * MIB, 0), expected(content))
        await_no_copies(job)
        assert_everywhere(job.mounts, "f", expected(content))
        (job.mounts[0] / "f").unlink()


@pytest.mark.slow
def test_space_comes_back_long_after_the_leases_have_ended(start_job, scratch):
    job = start_job(3)
    replicate_one(job, scratch, noise(MIB))
    run("sleep", "3.2")
    assert job.where(job.mounts[0] / "f") == everywhere(job, MIB)
    with opened(job.mounts[0] / "f") as fd:
        os.write(fd, b"x")
        await_no_copies(job)


READER = """
import os, sys
fd = os.open(sys.argv[1], os.O_RDONLY)
for line in sys.stdin:
    print(set(os.pread(fd, 1 << 16, at << 16)[7] for at in range(32)), flush=True)
"""


@pytest.mark.parametrize("pause", [0, pytest.param(3.2, marks=pytest.mark.slow)], ids=["leased", "lease ended"])
def test_the_preload_library_reads_copies_and_never_stale_ones(start_job, scratch, cleanup, pause):
    job = start_job(2)
    replicate_one(job, scratch, b"\1" * 2 * MIB)
    reader = cleanup.enter_context(HERE.start(HERE.programs["stagectl"], "exec", sys.executable, "-c", READER,
                                              job.mounts[1] / "f", stdin=-1, stdout=-1, text=True, bufsize=1))

    def seen():
        reader.stdin.write("\n")
        return reader.stdout.readline().strip()

    assert seen() == "{1}"
    assert read_counts(job, "daemon", "bytes")[1] < MIB < read_counts(job, "preload", "granted_bytes")[1]
    run("sleep", str(pause))
    with opened(job.mounts[0] / "f") as fd:
        # A node that holds no lease is not called: its processes must know by themselves that the loan is over.
        if pause:
            os.kill(job.pids[1], signal.SIGSTOP)
            cleanup.callback(os.kill, job.pids[1], signal.SIGCONT)
        os.write(fd, b"\2" * 2 * MIB)
        if pause:
            reader.stdin.write("\n")
            run("sleep", "0.2")
            os.kill(job.pids[1], signal.SIGCONT)
        assert (reader.stdout.readline().strip() if pause else seen()) == "{2}"


@pytest.mark.parametrize("layout", ["auto", "local"])
def test_copies_give_way_to_writes(start_job, scratch, layout):
    job = start_job(2, "--capacity", "16M", "--layout", layout)
    content = big(12 * MIB)
    replicate_one(job, scratch, content)
    assert os.statvfs(job.mounts[0]).f_bavail * os.statvfs(job.mounts[0]).f_frsize >= 19 * MIB
    (job.mounts[1] / "result").write_bytes(big(10 * MIB, 1))
    assert job.where(job.mounts[1] / "result") == {1: 10 * MIB}, "it spilled"
    assert 0 < copy_bytes(job)[1] <= 6 * MIB and max(job.used_bytes()) <= 16 * MIB
    assert sum(path.stat().st_blocks * 512 for path in copy_files(job)) <= 6 * MIB + 64 * KIB
    assert_everywhere(job.mounts, "f", content)
    # The other node's overflow needs the rest.
    if layout == "auto":
        (job.mounts[0] / "more").write_bytes(big(9 * MIB, 2))
        assert copy_bytes(job)[1] <= MIB
        assert_everywhere(job.mounts, "f", content)


@pytest.mark.root("to mount a tmpfs")
def test_copies_give_way_on_a_full_disk(start_job, scratch, cleanup, data_path):
    disk = scratch / "job0/s1"
    disk.mkdir(parents=True)
    run("mount", "-t", "tmpfs", "-o", "size=48M", "none", disk)
    cleanup.callback(run, "umount", "--lazy", disk)
    job = start_job(2, "--layout", "local", *data_path)
    replicate_one(job, scratch, big(15 * MIB))
    with opened(job.mounts[1] / "result") as fd:
        for _ in range(34):
            assert os.write(fd, noise(MIB)) == MIB
    assert_everywhere(job.mounts, "f", big(15 * MIB))


def test_a_copy_that_does_not_fit_is_a_warning(start_job, scratch):
    job = start_job(3, "--capacity", "8M")
    files = {f"f{number}": noise(MIB + number, number) for number in range(12)}
    [warning] = replicate(job, write(scratch / "set", files))["warnings"]
    assert "no room" in warning
    assert max(job.used_bytes()) <= 8 * MIB and sum(copy_bytes(job)) > 0
    for name, content in files.items():
        assert_everywhere(job.mounts, f"in/{name}", content)


def test_a_repeat_sends_only_what_is_missing(start_job, pfs):
    job = start_job(3)
    files = {"large": big(17 * MIB), "small": noise(5000)}
    write(pfs.backing, files)
    stage("in", pfs.path, job.mounts[0] / "in")
    pfs.start_log()
    for _ in range(2):
        result = replicate(job, pfs.path)
        assert (result["unchanged"], result["files"], bytes_read(pfs)) == (2, 0, 0)
        assert job.where(job.mounts[0] / "in") == everywhere(job, 17 * MIB + 5000)
        assert sum(read_counts(job, "staging", "bytes")) == 17 * MIB + 5000
    write(pfs.backing, {"small": b"changed"})
    replicate(job, pfs.path, "--atomic", "--verify")
    assert_everywhere(job.mounts, "in/small", b"changed")
    assert_everywhere(job.mounts, "in/large", files["large"])
    assert remote_reads(job) == 0


def test_holes_stay_holes(start_job, scratch):
    job = start_job(3)
    places = [0, 5 * MIB + 8 * KIB, 1 << 39]
    with opened(scratch / "sparse") as fd:
        os.ftruncate(fd, 1 << 40)
        for offset in places:
            os.pwrite(fd, noise(4 * KIB, offset), offset)
    assert not replicate(job, scratch / "sparse")["warnings"]
    held = job.where(job.mounts[0] / "in")
    assert len(held) == 3 and min(held.values()) >= 12 * KIB and max(job.used_bytes()) < MIB
    for mount in job.mounts:
        with opened(mount / "in", os.O_RDONLY) as fd:
            for offset in places:
                assert_same(os.pread(fd, 2 * MIB, offset), noise(4 * KIB, offset).ljust(2 * MIB, b"\0"))
    assert remote_reads(job) == 0


@pytest.mark.slow
def test_a_cancelled_transfer_leaves_no_copies(start_job, scratch):
    job = start_job(3)
    write(scratch, {"f": big(40 * MIB)})
    number = start("in", "--replicate", "--bwlimit", "4M", scratch / "f", job.mounts[0] / "f")
    wait_until(lambda: any(copy_bytes(job)), "copies are made while the file is still being read")
    job.stagectl("cancel", "--mount", job.mounts[0], number)
    assert not temps(job.mounts[0])
    await_no_copies(job)


def test_a_lost_node_is_passed_over(start_job, scratch):
    job = start_job(5, "--timeout", "3s")
    write(scratch, {"f": big(6 * MIB)})
    stage("in", "--place", "node:0", scratch / "f", job.mounts[0] / "f")
    os.kill(job.pids[2], signal.SIGKILL)
    done = job.stagectl("in", "--replicate", "--place", "node:0", scratch / "f", job.mounts[0] / "f", status=None)
    assert "node 2" in done.stderr and "lacks copies" in done.stderr
    assert job.where(job.mounts[0] / "f") == dict.fromkeys([0, 1, 3, 4], 6 * MIB)
    job.destroy()


@pytest.mark.slow
def test_a_restarted_home_learns_of_the_copies_again(start_job, scratch):
    job = start_job(3)
    write(scratch, {"f": noise(MIB)})
    replicate(job, scratch / "f", "--place", "node:1", name="f")
    os.kill(job.pids[1], signal.SIGKILL)
    wait_until(lambda: not alive(job.pids[1]), "the daemon has ended")
    job.up("--resume")
    wait_until(lambda: job.where(job.mounts[0] / "f") == everywhere(job, MIB), "the copies are known")
    (job.mounts[0] / "f").unlink()
    await_no_copies(job)


def test_a_damaged_copy_is_dropped_and_none_outlives_the_job(start_job, scratch):
    job = start_job(3)
    content = noise(2 * MIB)
    replicate_one(job, scratch, content)
    os.truncate(copy_files(job)[0], MIB + 5)
    assert_everywhere(job.mounts, "f", content)
    wait_until(lambda: len(copy_files(job)) == 1, "the damaged copy is gone")
    [left] = copy_files(job)
    job.down("--keep")
    assert not copy_files(job)
    left.parent.mkdir(parents=True)
    left.write_bytes(b"as after a crash")
    job.up("--resume")
    assert not copy_files(job)
    assert_everywhere(job.mounts, "f", content)


@pytest.mark.slow
def test_the_chain_forks_in_a_large_job(start_job, scratch):
    job = start_job(37)
    files = {"large": big(2 * MIB + 1), **{f"s{number}": noise(999, number) for number in range(40)}}
    assert not replicate(job, write(scratch / "set", files), node=20)["warnings"]
    assert job.where(job.mounts[0] / "in") == everywhere(job, sum(map(len, files.values())))
    assert_everywhere(job.mounts, "in/large", files["large"])


@pytest.mark.slow
@pytest.mark.concurrent
def test_writes_that_race_replication_are_never_hidden(start_job, scratch):
    job = start_job(3, "--capacity", "12M")
    chance = random.Random(1)
    for turn in range(25):
        content = bytearray(big(3 * MIB, turn))
        write(scratch, {f"f{turn}": bytes(content)})
        stage("in", scratch / f"f{turn}", job.mounts[0] / "f")
        with opened(chance.choice(job.mounts) / "f") as fd:
            prefetches = [HERE.start(HERE.programs["stagectl"], "prefetch", mount / "f", stderr=-3)
                          for mount in job.mounts]
            for _ in range(chance.randrange(30)):
                offset = chance.randrange(len(content))
                assert os.pread(fd, 1, offset) == content[offset:offset + 1]
                run("true")
            for _ in range(3):
                offset = chance.randrange(len(content))
                content[offset] ^= 1
                os.pwrite(fd, content[offset:offset + 1], offset)
        assert [prefetch.wait() for prefetch in prefetches] == [0] * 3
        assert_everywhere(job.mounts, "f", bytes(content))
        (job.mounts[0] / "f").unlink()
    await_no_copies(job)


def test_run_replicates_and_out_does_not(scratch):
    write(scratch, {"f": noise(MIB)})
    done = HERE.stagectl("run", "--nodes", 2, "--mount", scratch / "m{node}", "--store", scratch, "--in", scratch / "f",
                         scratch / "m0/f", "--replicate", "--", HERE.programs["stagectl"], "where", scratch / "m0/f")
    assert done.stdout.count(f"{MIB} bytes") == 2
    assert "goes with 'in'" in HERE.stagectl("out", "--replicate", "a", "b", status=2).stderr
