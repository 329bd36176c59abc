"""`down` and `--resume`: when stores are removed, when they are kept, and that what is kept comes back."""

import json
import os
import shlex
import signal
import subprocess
import time

import pytest

from harness import leftovers
from harness.host import HERE, stagectl, wait_until
from harness.signals import kill
from harness.stagectl import MIB, one_message, records, tree


def resume_words(done):
    [line] = [line for line in done.stderr.splitlines() if line.startswith("  stagectl up --resume")]
    return shlex.split(line)[1:]


def resume(job, done):
    job.stagectl(*resume_words(done))
    job.pids = [node["pid"] for node in job.status()["nodes"]]


def test_down_counts_what_was_never_staged_out(start_job):
    job = start_job(2)
    for node, name in enumerate("aba"):
        (job.mounts[node % 2] / f"{name}{node}").write_text("x")
    assert "3 written files were never staged out" in job.down("--discard").stderr
    assert tree(job.stores[0]) == tree(job.stores[1]) == []
    one_message(stagectl("down", job.mounts[0], status=1), "no job")
    one_message(stagectl("status", job.mounts[0], status=1), "no job")


def test_kept_stores_resume_with_the_printed_command(start_job):
    job = start_job(3, "--layout", "stripe")
    data = os.urandom(3 * MIB + 5)
    (job.mounts[1] / "f").write_bytes(data)
    resume(job, job.down("--keep"))
    assert (job.mounts[2] / "f").read_bytes() == data
    assert stagectl("layout", job.mounts[0]).stdout == "stripe\n"


def test_the_printed_command_names_the_default_store(scratch, store, up):
    up(scratch / "m", env={"TMPDIR": store})
    (scratch / "m/f").write_text("x")
    stagectl(*resume_words(stagectl("down", scratch / "m", "--keep")))
    assert (scratch / "m/f").read_text() == "x"


def test_resume_takes_the_newest_job_of_that_mount(scratch, store, up):
    for mount, name in [("m", "older"), ("m", "newer"), ("other", "third")]:
        up(scratch / mount, "--store", store)
        (scratch / mount / name).touch()
        stagectl("down", scratch / mount, "--keep")
    for name in ("newer", "older"):
        up(scratch / "m", "--store", store, "--resume")
        assert os.listdir(scratch / "m") == [name]
        stagectl("down", "--discard", scratch / "m")
    assert len(os.listdir(store)) == 1


def test_a_resume_that_fails_keeps_the_stores(start_job, scratch):
    job = start_job(2)
    (job.mounts[1] / "f").write_text("precious")
    job.down("--keep")
    one_message(stagectl("up", *job.options, "--resume", "--nodes", 1, status=1), "had 2 nodes")
    [folder] = job.stores[1].iterdir()
    folder.rename(scratch / "away")
    one_message(stagectl("up", *job.options, "--resume", status=1), "node 1", "missing")
    (scratch / "away").rename(folder)
    # This one gets as far as opening them. The brackets keep the pattern from matching the order that carries it.
    cut = """sh -c 'sed -u "/:.joi[n]./Q" | "$@"' {host}"""
    stagectl("up", *job.options, "--resume", "--launcher", cut, status=1)
    job.up("--resume")
    assert (job.mounts[0] / "f").read_text() == "precious"


def test_an_open_file_makes_a_mount_busy_but_a_working_directory_does_not(start_job, cleanup):
    job = start_job(2)
    sleeper = HERE.start("sleep", 100, cwd=job.mounts[0])
    cleanup.callback(lambda: (sleeper.kill(), sleeper.wait()))
    wait_until(lambda: os.readlink(f"/proc/{sleeper.pid}/cwd") == str(job.mounts[0]), "it is in the mount")
    with open(job.mounts[1] / "f", "wb", buffering=0) as file:
        one_message(stagectl("down", job.mounts[0], status=1), "node 1", "busy", "--force")
        file.write(b"still works")
        assert (job.mounts[0] / "f").read_bytes() == b"still works"
    job.down("--discard")


def test_force_detaches_a_busy_mount(start_job, data_path):
    job = start_job(2, *data_path)
    fd = os.open(job.mounts[1] / "f", os.O_CREAT | os.O_WRONLY)
    try:
        job.down("--force", "--discard")
    finally:
        with pytest.raises(OSError):
            os.close(fd) or os.fstat(fd)
    assert tree(job.stores[1]) == []


def test_a_failed_stage_out_keeps_the_stores_until_it_is_made_good(start_job, scratch):
    job = start_job(2)
    (job.mounts[1] / "result").write_text("precious")
    (scratch / "blocked").touch()
    stagectl("out", job.mounts[0] / "result", scratch / "blocked/result", status=1)
    done = job.down(status=1)
    assert "stage-out failed" in done.stderr
    resume(job, done)
    resume(job, job.down("--force", status=1))
    stagectl("out", job.mounts[0] / "result", scratch / "result")
    assert job.down().stderr == ""
    assert (scratch / "result").read_text() == "precious" and tree(job.stores[1]) == []


def slow_stage_out(job, target, rate):
    data = os.urandom(4 * MIB)
    (job.mounts[1] / "result").write_bytes(data)
    stagectl("out", "--async", "--bwlimit", rate, job.mounts[0] / "result", target)
    return data


def test_down_waits_for_transfers(start_job, scratch):
    job = start_job(2)
    data = slow_stage_out(job, scratch / "result", "4M")
    assert [transfer["direction"] for transfer in job.status()["transfers"]] == ["out"]
    stagectl("down", job.mounts[1])
    assert (scratch / "result").read_bytes() == data and tree(job.stores[1]) == []
    wait_until(lambda: not job.running(), "the daemons have ended")


@pytest.mark.slow
def test_a_down_that_is_interrupted_while_it_waits_stops_nothing(start_job, scratch):
    job = start_job(2)
    slow_stage_out(job, scratch / "result", "2M")
    terminal, far_end = os.openpty()
    with HERE.start(HERE.programs["stagectl"], "down", job.mounts[1], stderr=far_end) as process:
        os.close(far_end)
        said = b""
        while b"waiting for transfers" not in said:  # a read gives EIO if the program ends first
            said += os.read(terminal, 1000)
        process.terminate()
    os.close(terminal)
    stagectl("wait", "--mount", job.mounts[0])
    time.sleep(0.3)  # for a down that had wrongly gone on
    assert [node["state"] for node in job.status()["nodes"]] == ["up", "up"]


def test_force_cancels_a_stage_out_and_so_keeps_the_stores(start_job, scratch):
    job = start_job(2)
    data = slow_stage_out(job, scratch / "result", "100K")
    resume(job, job.down("--force", status=1))
    assert not (scratch / "result").exists() and (job.mounts[0] / "result").read_bytes() == data
    assert "discarded, though a stage-out failed" in job.down("--discard").stderr


@pytest.mark.parametrize("dead", [[0], [1], [0, 1]])
def test_dead_nodes_keep_every_store(dead, start_job):
    job = start_job(2)
    (job.mounts[1] / "f").write_text("precious")
    kill(*(job.pids[node] for node in dead))
    nodes = json.loads(stagectl("status", job.mounts[0], "--json", status=1).stdout)["nodes"]
    assert [node["node"] for node in nodes if node["state"] == "down"] == dead
    done = job.down(status=1)
    assert not records(job.directory)
    resume(job, done)
    assert (job.mounts[0] / "f").read_text() == "precious"


@pytest.mark.parametrize("dead", [[1], [0, 1]])
def test_discard_clears_up_after_dead_nodes(dead, start_job):
    job = start_job(2)
    kill(*(job.pids[node] for node in dead))
    job.down("--force", "--discard")
    assert sorted(os.listdir(job.directory)) == ["log", "s0", "s1"] and tree(job.stores[1]) == tree(job.stores[0]) == []


@pytest.mark.slow
def test_force_ends_a_hung_daemon_and_keeps_its_store(start_job):
    job = start_job(2)
    (job.mounts[1] / "f").write_text("precious")
    os.kill(job.pids[1], signal.SIGSTOP)
    resume(job, job.down("--force", status=1))
    assert (job.mounts[0] / "f").read_text() == "precious"


def test_signals(start_job):
    job = start_job(1)
    (job.mounts[0] / "f").write_text("precious")
    for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGPIPE):
        os.kill(job.pids[0], number)
    assert job.status()["nodes"][0]["state"] == "up"
    kill(job.pids[0], number=signal.SIGTERM)
    assert not job.mounted()
    job.up("--resume")
    assert (job.mounts[0] / "f").read_text() == "precious"


def test_a_node_that_was_unmounted_by_hand_still_serves(start_job):
    job = start_job(2)
    (job.mounts[1] / "f").write_text("x")
    HERE.run("fusermount3", "-u", "-z", job.mounts[1])
    wait_until(lambda: "unmounted" in stagectl("status", job.mounts[0], status=None).stdout, "status tells")
    stagectl("status", job.mounts[1], status=1)
    assert (job.mounts[0] / "f").read_text() == "x"
    job.down("--discard")


def test_downs_at_once_agree_about_the_stores(start_job):
    job = start_job(3)
    words = [[HERE.programs["stagectl"], "down", job.mounts[1], "--keep"],
             [HERE.programs["stagectl"], "down", job.mounts[2]]]
    racers = [HERE.start(*line, stderr=subprocess.DEVNULL) for line in words]
    assert 0 in [racer.wait() for racer in racers]
    wait_until(lambda: not job.running(), "the daemons have ended")
    assert len({len(os.listdir(store)) for store in job.stores}) == 1 and not leftovers.mounts(job.directory)
