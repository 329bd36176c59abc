"""Locks, open files and cached pages, when their holder or their home is lost and comes back."""

import os
import signal
import time

import pytest

from harness import leftovers
from harness.faults import ENDLESS, SHORT, TIMEOUT, once_back, refusal, resume
from harness.files import CHUNK, opened
from harness.host import wait_until
from harness.signals import kill, stopped

LOCKS = {"flock": "flock(fd, LOCK_EX | how)", "fcntl": "lockf(fd, LOCK_EX | how, 10, 5)"}
LOCK_NB = 4


@pytest.mark.medium
def test_a_dead_nodes_locks_and_removed_files_go(start_job, start_agent):
    job = start_job(2, "--timeout", "1s")
    (job.mounts[0] / "removed").write_bytes(b"x" * CHUNK)
    start_agent(job.mounts[1] / "removed")
    (job.mounts[0] / "removed").unlink()
    waiter, holder = (start_agent(mount / "f") for mount in job.mounts)
    holder.do("flock(fd, LOCK_EX)")
    waiter.begin("flock(fd, LOCK_EX)")
    assert waiter.is_waiting()
    kill(job.pids[1])
    waiter.finish()
    wait_until(lambda: job.status(status=1)["nodes"][0]["used_bytes"] == 0, "the removed file has gone")
    job.destroy()


@pytest.mark.slow
@pytest.mark.parametrize("kind", LOCKS)
def test_a_stopped_node_loses_its_locks_and_nothing_else(start_job, start_agent, kind):
    job = start_job(2, *SHORT, "--no-passthrough")
    (job.mounts[0] / "removed").write_text("still here")
    waiter, holder, queued = (start_agent(job.mounts[node] / "f") for node in (0, 1, 1))
    reader = start_agent(job.mounts[1] / "removed")
    (job.mounts[0] / "removed").unlink()
    holder.do(f"{LOCKS[kind]}\nos.pwrite(fd, b'1', 0)", how=0)
    queued.begin(LOCKS[kind], how=0)
    assert queued.is_waiting()
    with stopped(job.pids[1]):
        waiter.do(LOCKS[kind], how=0)
        os.statvfs(job.mounts[0])
    for code in ("os.pwrite(fd, b'2', 0)", "os.pread(fd, 1, 0)", "os.fsync(fd)", "os.ftruncate(fd, 0)", LOCKS[kind]):
        assert refusal(holder, code) == "EIO", code
    assert once_back(reader.do, "os.pread(fd, 20, 0)") == b"still here"
    assert queued.is_waiting()
    waiter.kill()
    queued.finish()
    assert queued.do("os.pread(fd, 1, 0)") == b"1"
    assert refusal(holder, "os.close(fd)") == "EIO"


@pytest.mark.slow
def test_locks_outlast_the_timeout_and_a_stopped_home(start_job, start_agent):
    job = start_job(2, *SHORT, "--no-passthrough")
    rival, holder = (start_agent(mount / "f") for mount in job.mounts)
    holder.do("flock(fd, LOCK_EX)")
    time.sleep(1.5 * TIMEOUT)
    with stopped(job.pids[0]):
        wait_until(lambda: refusal(holder, "os.pread(fd, 1, 0)") == "EIO", "the lock is in doubt")
    assert once_back(holder.do, "os.pwrite(fd, b'x', 0)") == 1
    assert refusal(rival, "flock(fd, LOCK_EX | LOCK_NB)") == "EAGAIN"


@pytest.mark.medium
def test_descriptors_outlive_their_homes_daemon(start_job, start_agent, data_path):
    job = start_job(3, *data_path, *ENDLESS)
    for name in ("f", "removed"):
        (job.mounts[1] / name).write_text("old")
    (job.mounts[1] / "pinned").touch()
    (job.mounts[2] / "pinned").write_text("pin")
    os.statvfs(job.mounts[1])
    writer, reader = start_agent(job.mounts[2] / "f"), start_agent(job.mounts[2] / "removed")
    reader.do("(pinned := os.open(name, os.O_RDONLY))", name=str(job.mounts[2] / "pinned"))
    writer.do("flock(fd, LOCK_EX)\nlockf(fd, LOCK_EX, 10, 5)\nos.pwrite(fd, b'a', offset)", offset=CHUNK)
    viewer = start_agent(job.mounts[0] / "f")
    assert viewer.do("view = mmap.mmap(fd, 0)\nview[-1:]") == b"a"
    (job.mounts[0] / "removed").unlink()
    kill(job.pids[1])
    resume(job)
    assert (job.mounts[0] / "f").stat().st_size == CHUNK + 1
    writer.do("os.pwrite(fd, b'bc', offset)")
    assert [(mount / "f").stat().st_size for mount in job.mounts] == [CHUNK + 2] * 3
    assert viewer.do("view[-1:]") == b"b"
    assert [refusal(viewer, code, how=LOCK_NB) for code in LOCKS.values()] == ["EAGAIN"] * 2
    with opened(job.mounts[0] / "pinned") as fd:
        os.pwrite(fd, b"far", 2 * CHUNK)
    os.statvfs(job.mounts[0])
    assert reader.do("os.pread(fd, 9, 0), os.pread(pinned, 9, offset)", offset=2 * CHUNK) == (b"old", b"far")
    writer.kill()
    assert [refusal(viewer, code) for code in LOCKS.values()] == [None] * 2


@pytest.mark.slow
def test_a_restarted_nodes_locks_go_at_once(start_job, start_agent):
    job = start_job(2, *ENDLESS)
    waiter, holder = (start_agent(mount / "f") for mount in job.mounts)
    holder.do("flock(fd, LOCK_EX)")
    waiter.begin("flock(fd, LOCK_EX)")
    assert waiter.is_waiting()
    kill(job.pids[1])
    resume(job)
    waiter.finish()


@pytest.mark.slow
def test_a_restarted_home_outwaits_the_leases_of_its_predecessor(start_job):
    job = start_job(2)
    (job.mounts[1] / "f").touch()
    (job.mounts[0] / "f").stat()
    kill(job.pids[1])
    resume(job)
    (job.mounts[1] / "f").chmod(0o600)
    assert (job.mounts[0] / "f").stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
def test_a_node_that_is_cut_off_serves_nothing_stale(make_cluster, start_job, start_agent):
    cluster = make_cluster(2)
    job = start_job(cluster, *SHORT)
    here, there = (node.path(job.mounts[0] / "f") for node in cluster.nodes)
    here.write_text("old")
    victim, viewer, holder = (start_agent(there) for _ in range(3))
    for agent in (victim, viewer):
        assert agent.do("view = mmap.mmap(fd, 0)\nview[:]") == b"old"
    holder.do("flock(fd, LOCK_EX)\nos.pwrite(fd, b'own', offset)", offset=CHUNK)
    writer = start_agent(here)
    cluster.set_link("n2", False)
    writer.do("os.pwrite(fd, b'new', 0)")
    victim.begin("view[:]")
    assert victim.process.wait() == -signal.SIGBUS
    writer.do("flock(fd, LOCK_EX)")
    assert refusal(holder, "os.pwrite(fd, b'bad', offset)") == refusal(viewer, "os.fstat(fd)") == "EIO"
    cluster.set_link("n2", True)
    assert once_back(viewer.do, f"os.pread(fd, 3, {CHUNK})") == b"own"
    assert viewer.do("view[:]") == b"new"
    assert refusal(holder, "os.pwrite(fd, b'bad', offset)") == "EIO"
    once_back(writer.do, "os.fsync(fd)")


@pytest.mark.slow
def test_nothing_wakes_a_daemon_once_nothing_is_held(start_job, start_agent):
    job = start_job(2, "--timeout", "1s")
    (job.mounts[0] / "f").touch()
    holder = start_agent(job.mounts[1] / "f")
    holder.do("flock(fd, LOCK_EX)")
    time.sleep(0.5)
    holder.kill()

    def switches():
        return [line for pid in job.pids for task in sorted(os.listdir(f"/proc/{pid}/task"))
                for line in leftovers.proc_file(pid, f"task/{task}/status").splitlines() if "ctxt" in line]

    def is_asleep():
        before = switches()
        time.sleep(1.2)
        return switches() == before

    wait_until(is_asleep, "the daemons sleep")


@pytest.mark.medium
@pytest.mark.parametrize("fault", ["stop", "kill"])
def test_changes_to_a_mapping_are_kept_or_their_loss_is_an_error(start_job, start_agent, fault):
    job = start_job(2, "--timeout", "1s", "--no-passthrough")
    (job.mounts[1] / "f").write_bytes(b"old")
    writer = start_agent(job.mounts[0] / "f")
    writer.do("view = mmap.mmap(fd, 0)\nview.write(b'new')")
    with stopped(job.pids[1]):
        if fault == "kill":
            kill(job.pids[1])
        wait_until(lambda: "changes to a mapping" in job.log_tails(), "the pages are dropped")
    if fault == "kill":
        resume(job)
    assert once_back((job.mounts[0] / "f").read_bytes) == b"old"
    for call in ("os.pread(fd, 3, 0)", "os.pwrite(fd, b'x', 0)", "os.close(os.dup(fd))", *["os.fsync(fd)"] * 2):
        assert refusal(writer, call) == "EIO", call
    with opened(job.mounts[0] / "f") as fd:
        assert os.pwrite(fd, b"new", 0) == 3
        os.fsync(fd)


@pytest.mark.medium
def test_a_restarted_home_removes_no_source_that_a_silent_node_may_be_writing(start_job, start_agent, scratch):
    job = start_job(3, "--timeout", "1s", "--no-passthrough")
    (job.mounts[0] / "f").write_bytes(b"old")
    writer = start_agent(job.mounts[1] / "f")
    with stopped(job.pids[1]):
        kill(job.pids[0])
        job.stagectl("up", *job.options, "--log", job.logs, "--resume", status=None)
        assert "not removed" in job.stagectl("out", "--remove", job.mounts[0] / "f", scratch / "f").stderr
    once_back(lambda: writer.do("os.pwrite(fd, b'new', 0)"))
    assert (job.mounts[0] / "f").read_bytes() == b"new"
