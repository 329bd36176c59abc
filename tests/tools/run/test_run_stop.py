"""How `stagectl run` stops its command: signals, the time limit, and ranks behind launchers and on other hosts."""

import os
import shutil
import signal
import subprocess
import time

import pytest
from harness.runs import Place, await_ranks, checkpoints, finish, write_script

from harness import leftovers, mpi
from harness.host import wait_until


@pytest.fixture
def place(scratch):
    return Place(scratch)


@pytest.mark.parametrize("name", ["TERM", "INT", "USR1"])
def test_a_signal_brings_the_checkpoint_out(place, name):
    process = place.start(*place.whole, "--signal", "sigusr2", "--", *place.rank, "USR2", "0.05")
    await_ranks(place.directory, 1)
    process.send_signal(signal.Signals[f"SIG{name}"])
    finish(process, 0)
    assert checkpoints(place.case) == {0: 1}
    place.assert_stopped()


@pytest.mark.slow
def test_the_reserve_stops_the_command_before_the_limit(place):
    started = time.monotonic()
    done = place.run(*place.whole, "--time-limit", "1:00:03", "--reserve", "1h", "--", *place.rank)
    assert time.monotonic() - started >= 3
    assert "time limit is near" in done.stderr
    assert checkpoints(place.case) == {0: 1}


def test_the_default_reserve_is_a_twentieth_of_the_limit(place):
    def run(left, status):
        now = int(time.time())
        times = {"SLURM_JOB_START_TIME": now + left - 2000, "SLURM_JOB_END_TIME": now + left}
        return place.run("--nodes", 1, "--", "/bin/true", status=status,
                         env={"SLURM_JOB_ID": 1, "PATH": place.directory, **times})

    assert "no more than the reserve is left" in run(99, 125).stderr
    (place.directory / "fusermount3").symlink_to(shutil.which("fusermount3"))
    run(130, 0)


def test_a_command_that_will_not_stop_is_killed_and_a_bystander_is_not(place, cleanup):
    bystander = subprocess.Popen(["sleep", "60"], env={**os.environ, "STAGEFS_RUN": "0" * 32})
    cleanup.callback(bystander.wait)
    cleanup.callback(bystander.kill)
    script = f"trap '' TERM; printf torn >input; env -i sleep 60 & echo $! >pid; echo >{place.directory}/ready.0; wait"
    process = place.start(*place.whole, "--grace", "200ms", "--", "sh", "-c", script)
    await_ranks(place.directory, 1)
    process.terminate()
    assert "grace time" in finish(process, 137)
    assert (place.case / "input.prev").read_text() == "old"
    assert not leftovers.alive(int((place.case / "pid").read_text()))
    assert bystander.poll() is None


@pytest.mark.medium
def test_what_the_command_leaves_running_is_stopped_before_the_stage_out(place):
    script = 'setsid "$@" & until [ -e "$2/ready.0" ]; do sleep 0.02; done'
    done = place.run(*place.whole, "--", "sh", "-c", script, "sh", *place.rank)
    assert "left processes running" in done.stderr
    assert checkpoints(place.case) == {0: 1}


def test_a_signal_during_the_stage_in_gives_up(place):
    (place.case / "large").write_bytes(os.urandom(8 << 20))
    process = place.start("--in", "case", "bb/in", "--bwlimit", "100K", "--", "touch", "ran")
    wait_until((place.mount / "in").exists, "the stage-in has begun")
    process.terminate()
    assert "was not started" in finish(process, 143)
    assert not (place.directory / "ran").exists()
    place.assert_stopped()


@pytest.mark.medium
def test_the_stage_out_outlasts_sigterm_to_every_process(place):
    process = place.start("--out", "bb", "results", "--bwlimit", "4M", "--", "sh", "-c",
                          "head -c 6M /dev/urandom | tee copy >bb/large")
    wait_until((place.directory / "results").exists, "the stage-out has begun")
    for pid in [process.pid, *leftovers.proc_file(process.pid, f"task/{process.pid}/children").split()]:
        os.kill(int(pid), signal.SIGTERM)
    finish(process, 0)
    assert (place.directory / "results/large").read_bytes() == (place.directory / "copy").read_bytes()


def test_two_interrupts_give_the_stage_out_up_and_keep_the_stores(place):
    process = place.start("--out", "bb", "results", "--bwlimit", "100K", "--", "sh", "-c",
                          "head -c 8M /dev/urandom >bb/large")
    wait_until((place.directory / "results").exists, "the stage-out has begun")
    os.killpg(process.pid, signal.SIGINT)
    wait_until(lambda: "interrupt again" in process.stderr.readline(), "it explains")
    os.killpg(process.pid, signal.SIGINT)
    finish(process, 125)
    place.assert_stopped(kept=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [mpi.MPICH, mpi.OPENMPI], ids=lambda kind: kind.name)
def test_ranks_in_wrappers_get_their_time_whatever_mpiexec_would_do(place, kind):
    wrapper = write_script(place.directory / "wrapper", '#!/bin/sh\n"$@"\nexit\n')
    process = place.start(*place.whole, "--", *kind.mpiexec(), "-n", 2, wrapper, *place.rank, "TERM", "1.3")
    await_ranks(place.directory, 2)
    process.terminate()
    finish(process, 0)
    assert checkpoints(place.case) == {0: 1, 1: 1}
